"""A network is a flat sequence of layers: an embedding, blocks and a head. It can be cut between any two."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.fields import is_plugin
from . import loss
from .attention import Attention
from .context import Batch, Cache, Context, make_context
from .feed_forward import FeedForward
from .plugins import build_plugin
from .positions import sinusoids


class State(NamedTuple):
    """What one layer hands to the next."""

    hidden_BTD: Tensor


def _norm(config: ModelConfig) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.width, config.norm_eps)


def _table(rows: int, width: int) -> nn.Module:
    # Given a weight, nn.Embedding skips its own initialisation, which is slow on the meta device.
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.tokens = _table(config.vocab_size, config.width)
        self.positions = _table(config.max_positions, config.width) if config.position == "learned" else None
        self.sinusoidal = config.position == "sinusoidal"
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, _: None, context: Context) -> State:
        x_BTD = self.tokens(context.batch.inputs_BT)
        if self.positions is not None:
            x_BTD = x_BTD + self.positions(context.positions_T)
        if self.sinusoidal:
            width = x_BTD.shape[-1]
            x_BTD = (x_BTD * width**0.5 + sinusoids(context.positions_T, width)).to(x_BTD.dtype)
        return State(self.dropout(x_BTD))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.post_norm = config.norm_place == "post"
        self.mixer_norm, self.mixer = _norm(config), build_branch(config, "mixer", layer)
        self.ffn_norm, self.ffn = _norm(config), build_branch(config, "ffn", layer)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, state: State, context: Context) -> State:
        x_BTD = state.hidden_BTD
        for norm, branch in (self.mixer_norm, self.mixer), (self.ffn_norm, self.ffn):
            if self.post_norm:
                x_BTD = norm(x_BTD + self.dropout(branch(x_BTD, context)))
            else:
                x_BTD = x_BTD + self.dropout(branch(norm(x_BTD), context))
        return State(x_BTD)


def build_branch(config: ModelConfig, part: str, layer: int) -> nn.Module:
    """A block's "mixer" or "ffn"."""
    name = getattr(config, part)
    if is_plugin(name):
        return build_plugin(f"model.{part}", name, getattr(config, f"{part}_options"), config, layer)
    return (Attention if part == "mixer" else FeedForward)(config, layer)


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = _norm(config) if config.norm_place == "pre" else nn.Identity()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.width))
        # Which ids the weight's rows stand for, and if not all, how to reach the others.
        self.vocabulary = range(config.vocab_size)
        self.combine: loss.Combine | None = None

    def forward(self, state: State, context: Context) -> Tensor:
        """The loss summed over the scored tokens; without targets, the logits."""
        x_BTD, targets_BT = self.norm(state.hidden_BTD), context.batch.targets_BT
        if targets_BT is None:
            return x_BTD @ self.weight[: len(self.vocabulary)].T
        return loss.summed_loss(x_BTD.flatten(0, 1), self.weight, targets_BT.flatten(), self.score)

    def score(self, logits_NV: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        return loss.score(logits_NV, targets_N, self.vocabulary, self.combine)


class Network(nn.Module):
    """Some or all of a model's layers, on the meta device: 0 is the embedding, and the head is last."""

    def __init__(self, config: ModelConfig, layers: Iterable[int] | None = None) -> None:
        super().__init__()
        self.config = config
        self.compiled = False
        # A weight that is another weight, by their names. The one on the right owns it.
        self.shared = {"head.weight": "embedding.tokens.weight"} if config.tie_embeddings else {}
        self.layers: dict[int, nn.Module] = {}
        self.blocks = nn.ModuleDict()
        with torch.device("meta"):
            for index in range(config.layers + 2) if layers is None else layers:
                if index == 0:
                    self.layers[index] = self.embedding = Embedding(config)
                elif index <= config.layers:
                    self.layers[index] = self.blocks[str(index - 1)] = Block(config, index - 1)
                else:
                    self.layers[index] = self.head = Head(config)

    def layer_name(self, index: int) -> str:
        return "embedding" if index == 0 else "head" if index > self.config.layers else f"blocks.{index - 1}"

    def parameter_count(self) -> int:
        """A shared weight counts once. Call this before the weights are sliced or padded."""
        return sum(weight.numel() for name, weight in self.named_parameters() if name not in self.shared)

    def forward(
        self,
        batch: Batch,
        layers: Iterable[int] | None = None,
        state: State | None = None,
        cache: Cache | None = None,
    ) -> State | Tensor:
        """Run these layers, by default all, on the `state` that the layer before them gave."""
        # FlexAttention is fused only when compiled, has no backward pass on a CPU, and needs heads of 16.
        flex = self.compiled and batch.inputs_BT.is_cuda and self.config.head_size >= 16
        context = make_context(self.config, batch, cache, flex)
        output = state
        for index in self.layers if layers is None else layers:
            output = self.layers[index](output, context)
        if cache:
            cache.length += batch.inputs_BT.shape[1]
        assert output is not None
        return output
