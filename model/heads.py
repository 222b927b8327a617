"""The last layer. Given targets, a head takes a reading there, and hands it to the task's `objective` for a loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from . import loss
from .adaptive import AdaptiveSoftmax
from .context import Batch, Context
from .parts import ACTIVATIONS, State, final_norm, norm

# A head's reading of a batch to the loss, summed over it.
Objective = Callable[[Any, Batch], Tensor]
# As published, CLIP's temperature stays above 1 / 100.
MAX_LOGIT_SCALE = 4.61


class Reader(nn.Module):
    """Without an objective, a head gives its reading."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = final_norm(config.at(config.blocks))
        self.objective: Objective | None = None
        # What every tensor rank computes in full goes through this, which then shares out its gradient.
        self.replicated = nn.Identity()

    def conclude(self, reading: Any, batch: Batch) -> Any:
        return self.objective(reading, batch) if self.objective else reading


class Head(Reader):
    """Over the vocabulary. It reads (B, T, 1) the log-probability of each target, and with a value head that too."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        size, self.vocab_size = config.embedding_width or config.width, config.vocab_size
        self.scale = config.width**-0.5 if config.scale_logits else 1
        self.adaptive = AdaptiveSoftmax(config) if config.clusters else None
        if not self.adaptive:
            self.weight = nn.Parameter(torch.empty(config.vocab_size, size))
        self.bias = self.transform = self.transform_norm = None
        self.value: nn.Module | None = None
        if not config.causal:
            self.transform, self.transform_norm = nn.Linear(config.at(0).width, size), norm(config, size)
            self.activation = ACTIVATIONS.get(config.ffn, F.gelu)
            self.bias = nn.Parameter(torch.empty(config.vocab_size))
        # Which ids the weight's rows stand for, and if not all, how to reach the others.
        self.vocabulary = range(config.vocab_size)
        self.combine: loss.Combine | None = None
        self.widen = nn.Identity()
        self.label_smoothing = 0.0
        self.sparse = False
        """Whether so many targets are unscored that it pays to pick out the others."""

    def forward(self, state: State, context: Context) -> Tensor:
        """Without targets, the logits. Without an objective, the cross-entropy, which needs no reading."""
        if (targets_BT := context.batch.targets_BT) is None:
            return self.logits(state.hidden_BTD)
        if not self.objective:
            return self.cross_entropy(self.norm(state.hidden_BTD), targets_BT)
        places_N, targets_N = loss.scored_places(targets_BT)
        x_ND = self.norm(state.hidden_BTD.flatten(0, 1)[places_N])
        columns = [loss.log_probabilities(self._features(x_ND), self.matrix(), targets_N, self.score)]
        columns += [self.replicated(self.value(x_ND))[:, 0].float() * (targets_N >= 0)] if self.value else []
        reading = x_ND.new_zeros(targets_BT.numel(), len(columns), dtype=torch.float32)
        reading = reading.index_add(0, places_N, torch.stack(columns, 1)).unflatten(0, targets_BT.shape)
        return self.objective(reading, context.batch)

    def matrix(self) -> Tensor:
        return self.weight

    def cross_entropy(self, x_BTD: Tensor, targets_BT: Tensor) -> Tensor:
        x_ND, targets_N = x_BTD.flatten(0, -2), targets_BT.flatten()
        if self.sparse:
            places_N, targets_N = loss.scored_places(targets_BT)
            x_ND = x_ND[places_N]
        if self.adaptive:
            return self.adaptive.summed_loss(x_ND, targets_N)
        return loss.summed_loss(self._features(x_ND), self.matrix(), targets_N, self.score, self.bias)

    def logits(self, hidden: Tensor) -> Tensor:
        x = self.norm(hidden)
        return self.adaptive.log_probabilities(x) if self.adaptive else self._logits(x)[..., : self.vocab_size]

    def score(self, logits_NV: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        smoothing = self.label_smoothing if self.training else 0, self.vocab_size
        return loss.score(logits_NV, targets_N, self.vocabulary, self.combine, smoothing)

    def _logits(self, x: Tensor) -> Tensor:
        return self.widen(F.linear(self._features(x), self.matrix(), self.bias))

    def _features(self, x: Tensor) -> Tensor:
        if self.transform and self.transform_norm:
            x = self.transform_norm(self.activation(self.transform(x)))
        return x if self.scale == 1 else x * self.scale


class _Classes(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.at(config.blocks).width
        activation = config.ffn if config.head == "replaced" else config.head != "tags" and config.pooler
        self.dense = nn.Linear(width, width) if activation else None
        self.activation = ACTIVATIONS.get(activation or "", F.gelu)
        self.out = nn.Linear(width, config.classes, bias=not config.causal or config.head == "tags")

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.dense(x)) if self.dense else x).float()


class LabelHead(Reader):
    """It reads (N, classes) the logits of the tokens that have a target, in order; without targets, of all.

    An image stands for one token: its class token, or else the mean of its patches.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classes, self.images, self.averages = _Classes(config), bool(config.image_size), bool(config.patch_window)

    def forward(self, state: State, context: Context) -> Tensor:
        x, targets_BT = state.hidden_BTD, context.batch.targets_BT
        if self.averages:
            x = self.norm(x).mean(1, keepdim=True)
        elif self.images:
            x = x[:, :1]
        x = x if targets_BT is None else x[targets_BT >= 0]
        return self.conclude(self.replicated(self.classes(x if self.averages else self.norm(x))), context.batch)


class ReplacedHead(Head):
    """ELECTRA's. The vocabulary is the generator's, which restores the source; the other stack tells what it wrote.

    Until a batch has notes on what was replaced, it reads (N, V) the generator's logits at the targets. Then it reads
    the generator's summed loss, and (B, T) the discriminator's logits.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classes = _Classes(config)

    def forward(self, state: State, context: Context) -> Any:
        batch, (hidden_BTD, source_BSD) = context.batch, state
        if batch.targets_BT is None or source_BSD is None:
            return self.classes(self.norm(hidden_BTD))
        if batch.notes_BTK is None:
            return self.conclude(self._logits(source_BSD[batch.targets_BT >= 0])[:, : self.vocab_size], batch)
        verdicts_BT = self.replicated(self.classes(self.norm(hidden_BTD)))[..., 0]
        return self.conclude((self.cross_entropy(source_BSD, batch.targets_BT), verdicts_BT), batch)


class ContrastHead(Reader):
    """CLIP's. It reads (B, 2, P) each image as a unit vector, and each caption as one over the temperature.

    A caption is read at the position that its target gives.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.image = nn.Linear(config.at(0).width, config.joint_width or config.width, bias=False)
        self.text = nn.Linear(config.width, config.joint_width or config.width, bias=False)
        self.logit_scale = nn.Parameter(torch.full((1,), -math.log(0.07), device="cpu"))

    def forward(self, state: State, context: Context) -> Tensor:
        (hidden_BTD, source_BSD), ends_B1 = state, context.batch.targets_BT
        assert source_BSD is not None and ends_B1 is not None
        text_BD = self.norm(hidden_BTD.take_along_dim(ends_B1.clamp_min(0)[..., None], 1)[:, 0])
        image_BP, text_BP = (F.normalize(x.float(), dim=-1) for x in (self.image(source_BSD[:, 0]), self.text(text_BD)))
        scale = self.logit_scale.float().clamp_max(MAX_LOGIT_SCALE).exp()
        return self.conclude(self.replicated(torch.stack([image_BP, text_BP * scale], 1)), context.batch)


def build_head(config: ModelConfig) -> Reader:
    if config.head == "contrast":
        return ContrastHead(config)
    if config.predicts_tokens:
        return (Head if config.head == "tokens" else ReplacedHead)(config)
    return LabelHead(config)
