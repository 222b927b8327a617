"""Adaptive embeddings (Baevski and Auli, 2019) and softmax (Grave et al., 2017), over clusters of rarer and rarer ids.

A later cluster may have narrower embeddings, with a projection between them and the model's width.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.arithmetic import VOCAB_MULTIPLE
from . import loss


class _Clusters(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.width, self.clusters = config.width, [ids for ids, _ in config.clusters]
        self.tables = nn.ParameterList(torch.empty(len(ids), size) for ids, size in config.clusters)
        projected = config.clusters if config.adaptive_shrink > 1 else []
        self.projections = nn.ParameterList(torch.empty(config.width, size) for _, size in projected)

    def members(self, cluster: int, ids_N: Tensor) -> tuple[Tensor, Tensor]:
        """Where this cluster's ids are, and their rows in its table. Even if none, its weights get a gradient."""
        ids = self.clusters[cluster]
        places = ((ids_N >= ids.start) & (ids_N < ids.stop)).nonzero()[:, 0]
        return places, ids_N[places] - ids.start


class AdaptiveEmbedding(_Clusters):
    def forward(self, ids_BT: Tensor) -> Tensor:
        x_ND = self.tables[0].new_zeros(ids_BT.numel(), self.width)
        for cluster, table in enumerate(self.tables):
            places, rows = self.members(cluster, ids_BT.flatten())
            x = F.embedding(rows, table)
            x_ND.index_copy_(0, places, F.linear(x, self.projections[cluster]) if self.projections else x)
        return x_ND.unflatten(0, ids_BT.shape)


class AdaptiveSoftmax(_Clusters):
    """The first softmax is over the first cluster's ids and one gate for each other cluster, which has its own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.biases = nn.ParameterList(torch.empty(len(ids)) for ids in self.clusters)
        self.gates = nn.Parameter(torch.empty(len(self.clusters) - 1, config.width))
        self.gate_bias = nn.Parameter(torch.empty(len(self.clusters) - 1))
        self._choices = range(len(self.clusters[0]) + len(self.clusters) - 1)

    def summed_loss(self, x_ND: Tensor, targets_N: Tensor) -> Tensor:
        first_N, losses = targets_N.clone(), []
        for cluster in range(1, len(self.clusters)):
            places, rows = self.members(cluster, targets_N)
            first_N[places] = len(self.clusters[0]) + cluster - 1
            x = self._narrow(cluster, x_ND[places])
            score = partial(loss.score, vocabulary=range(len(self.clusters[cluster])))
            losses.append(loss.summed_loss(x, self.tables[cluster], rows, score, self.biases[cluster]))
        weight, bias = self._first_layer()
        return sum(losses, loss.summed_loss(self._narrow(0, x_ND), weight, first_N, self.score, bias))

    def score(self, logits_NV: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        return loss.score(logits_NV, targets_N, self._choices)

    def log_probabilities(self, x_BTD: Tensor) -> Tensor:
        first = F.linear(self._narrow(0, x_BTD), *self._first_layer())[..., : len(self._choices)]
        parts = list(first.float().log_softmax(-1).split([len(self.clusters[0]), *[1] * len(self.gates)], -1))
        for cluster in range(1, len(parts)):
            logits = F.linear(self._narrow(cluster, x_BTD), self.tables[cluster], self.biases[cluster])
            parts[cluster] = parts[cluster] + logits.float().log_softmax(-1)
        return torch.cat(parts, -1)

    def _narrow(self, cluster: int, x: Tensor) -> Tensor:
        return x @ self.projections[cluster] if self.projections else x

    def _first_layer(self) -> tuple[Tensor, Tensor]:
        padding = -len(self._choices) % VOCAB_MULTIPLE
        weight = torch.cat([self.tables[0], F.pad(self.gates, (0, 0, 0, padding))])
        return weight, torch.cat([self.biases[0], F.pad(self.gate_bias, (0, padding))])


def tied_weights(config: ModelConfig) -> dict[str, str]:
    """As published: all the tables, and all projections but the first."""
    clusters = range(len(config.clusters))
    names = [f"tables.{i}" for i in clusters] + [f"projections.{i}" for i in clusters[1:] if config.adaptive_shrink > 1]
    return {f"head.adaptive.{name}": f"embedding.tokens.{name}" for name in names}
