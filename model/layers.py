"""The three kinds of layer: an embedding, a block and a head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.derive import has_scaled_embeddings
from ..configs.fields import is_plugin
from . import loss
from .adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from .attention import Attention
from .context import Context
from .dropout import Dropout
from .feed_forward import FeedForward
from .plugins import build_plugin
from .positions import restarting_positions, sinusoids


class State(NamedTuple):
    """What one layer hands to the next."""

    hidden_BTD: Tensor
    source_BSD: Tensor | None = None
    """The encoder's blocks work on this and pass the other on; the decoder's do the opposite."""


def _norm(config: ModelConfig) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.width, config.norm_eps)


def _final_norm(config: ModelConfig) -> nn.Module:
    return nn.Identity() if config.norm_place == "post" else _norm(config)


def _table(rows: int, width: int) -> nn.Module:
    # Given a weight, nn.Embedding skips its own initialisation, which is slow on the meta device.
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.tokens = AdaptiveEmbedding(config) if config.clusters else _table(config.vocab_size, config.width)
        self.positions = _table(config.max_positions, config.width) if config.position == "learned" else None
        self.sinusoidal, self.scaled = config.position == "sinusoidal", has_scaled_embeddings(config)
        self.dropout = Dropout(config.dropout)

    def forward(self, _: None, context: Context) -> State:
        return State(self._embed(context), self._embed(context.encoder) if context.encoder else None)

    def _embed(self, context: Context) -> Tensor:
        x_BTD, segments_BT = self.tokens(context.batch.inputs_BT), context.batch.segments_BT
        dtype, width = x_BTD.dtype, x_BTD.shape[-1]
        if self.scaled:
            x_BTD = x_BTD * width**0.5
        if self.sinusoidal or self.positions is not None:
            table_TD = self.positions(context.positions_T) if self.positions else sinusoids(context.positions_T, width)
            x_BTD = x_BTD + (table_TD if segments_BT is None else table_TD[restarting_positions(segments_BT)])
        return self.dropout(x_BTD.to(dtype))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.norm_place, self.parallel = config.norm_place, config.parallel_branches
        self.encodes = layer < config.encoder_blocks
        self.mixer_norm, self.mixer = _norm(config), build_branch(config, "mixer", layer)
        self.cross = self.cross_norm = None
        if config.encoder_blocks and not self.encodes:
            self.cross_norm, self.cross = _norm(config), Attention(config, layer)
        self.ffn_norm, self.ffn = _norm(config), build_branch(config, "ffn", layer)
        self.final_norm = _final_norm(config) if layer == config.encoder_blocks - 1 else nn.Identity()
        self.dropout = Dropout(config.dropout)

    def forward(self, state: State, context: Context) -> State:
        if self.encodes:
            assert state.source_BSD is not None and context.encoder
            return State(state.hidden_BTD, self.final_norm(self._branches(state.source_BSD, context.encoder, None)))
        return State(self._branches(state.hidden_BTD, context, state.source_BSD), state.source_BSD)

    def _branches(self, first_BTD: Tensor, context: Context, source_BSD: Tensor | None) -> Tensor:
        if context.memory_BMD is not None and self.norm_place == "pre":
            context = context._replace(memory_BMD=self.mixer_norm(context.memory_BMD))
        branches = [(self.mixer_norm, self.mixer, (context,)), (self.ffn_norm, self.ffn, (context,))]
        if self.cross and self.cross_norm:
            branches.insert(1, (self.cross_norm, self.cross, (context.cross, source_BSD)))  # pyright: ignore[reportArgumentType]
        x_BTD = first_BTD
        for norm, branch, arguments in branches:
            if self.norm_place == "pre":
                x_BTD = x_BTD + self.dropout(branch(norm(first_BTD if self.parallel else x_BTD), *arguments))
            elif self.norm_place == "post":
                x_BTD = norm(x_BTD + self.dropout(branch(x_BTD, *arguments)))
            else:
                x_BTD = x_BTD + self.dropout(norm(branch(x_BTD, *arguments)))
        return x_BTD

    def branches(self) -> dict[str, nn.Module]:
        return {name: branch for name in ("mixer", "cross", "ffn") if (branch := getattr(self, name)) is not None}


def build_branch(config: ModelConfig, part: str, layer: int) -> nn.Module:
    """A block's "mixer" or "ffn"."""
    name = getattr(config, part)
    if is_plugin(name):
        return build_plugin(f"model.{part}", name, getattr(config, f"{part}_options"), config, layer)
    return (Attention if part == "mixer" else FeedForward)(config, layer)


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm, self.vocab_size = _final_norm(config), config.vocab_size
        self.adaptive = AdaptiveSoftmax(config) if config.clusters else None
        if not self.adaptive:
            self.weight = nn.Parameter(torch.empty(config.vocab_size, config.width))
        # Which ids the weight's rows stand for, and if not all, how to reach the others.
        self.vocabulary = range(config.vocab_size)
        self.combine: loss.Combine | None = None
        self.label_smoothing = 0.0

    def forward(self, state: State, context: Context) -> Tensor:
        """The loss summed over the scored tokens; without targets, the logits."""
        if (targets_BT := context.batch.targets_BT) is None:
            return self.logits(state.hidden_BTD)
        x_ND, targets_N = self.norm(state.hidden_BTD).flatten(0, -2), targets_BT.flatten()
        if self.adaptive:
            return self.adaptive.summed_loss(x_ND, targets_N)
        return loss.summed_loss(x_ND, self.weight, targets_N, self.score)

    def logits(self, hidden: Tensor) -> Tensor:
        x = self.norm(hidden)
        return self.adaptive.log_probabilities(x) if self.adaptive else x @ self.weight[: len(self.vocabulary)].T

    def score(self, logits_NV: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        smoothing = self.label_smoothing if self.training else 0, self.vocab_size
        return loss.score(logits_NV, targets_N, self.vocabulary, self.combine, smoothing)
