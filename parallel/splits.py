"""Which dimension of which weight is split over the tensor ranks, declared once for each kind of module.

Initialisation, checkpoints, the gradient norm and Muon all read the `Shard`s made from this.
"""

from typing import NamedTuple

import torch
from torch import nn

from ..configs import ModelConfig, UserError
from ..configs.arithmetic import VOCAB_MULTIPLE, slice_size
from ..model import Attention, Block, Embedding, FeedForward, Head
from ..model.experts import Experts
from ..model.heads import ReplacedHead
from ..model.linear import LinearAttention
from ..model.mamba import Mamba
from ..model.rwkv import ChannelMix, TimeMix
from ..model.windows import WindowAttention

ATTENTIONS = Attention, LinearAttention, WindowAttention


def _rows(*names: str) -> dict[str, int]:
    """Linear layers whose outputs are split."""
    return {f"{name}.{part}": 0 for name in names for part in ("weight", "bias")}


_SPLITS: dict[type, dict[str, int]] = {
    Embedding: {"tokens.weight": 0},
    Head: {"weight": 0, "bias": 0},
    ReplacedHead: {"weight": 0, "bias": 0},
    FeedForward: _rows("gate", "up") | {"down.weight": 1},
    Experts: {"gate": 1, "up": 1, "down": 2},
    Mamba: _rows("up", "gate", "step")
    | dict.fromkeys(["taps", "taps_bias", "decay", "skip"], 0)
    | {"select.weight": 1, "out.weight": 1},
    TimeMix: _rows("k", "v", "r") | {"decay": 0, "bonus": 0, "out.weight": 1},
    ChannelMix: _rows("up") | {"down.weight": 1},
}


class Shard(NamedTuple):
    """A tensor rank's slice of a weight. All ranks' slices have one shape; what is past the end stays zero."""

    name: str
    whole: torch.Size
    dim: int | None
    """None if every tensor rank holds the whole weight."""
    shape: torch.Size
    corner: tuple[int, ...]
    """Where the slice starts in the whole weight."""

    @property
    def valid(self) -> tuple[slice, ...]:
        """The index of the slice without its padding."""
        sizes = zip(self.shape, self.corner, self.whole, strict=True)
        return tuple(slice(0, max(0, min(size, end - start))) for size, start, end in sizes)


def declared_split(module: nn.Module, config: ModelConfig, ranks: int) -> dict[str, int]:
    """The split dimension by weight name. Weights that are not named are replicated.

    Kinds match exactly: a plug-in that subclasses one of ours may use its weights in other ways.
    """
    kind = type(module)
    if kind in _SPLITS:
        return _SPLITS[kind]
    if kind in ATTENTIONS:
        projections = ["q"] if config.kv_heads % ranks else ["q", "k", "v", "r"]
        projections += [f"{name}_norm" for name in projections if config.qk_norm == "wide"]
        return _rows(*projections) | {"content_bias": 0, "position_bias": 0, "distance_bias": 1, "out.weight": 1}

    split, weights = getattr(module, "tensor_split", {}), dict(module.named_parameters())
    for name, dim in split.items():
        if name not in weights or not 0 <= dim < weights[name].ndim:
            raise UserError(f"{kind.__name__}.tensor_split names dimension {dim} of {name}, which it does not have")
        if (size := weights[name].shape[dim]) % ranks:
            raise UserError(f"{kind.__name__}'s {name} of size {size} cannot be split over parallel.tensor={ranks}")
    return split


def layer_shards(layer: nn.Module, prefix: str, config: ModelConfig, rank: int, ranks: int) -> dict[str, Shard]:
    """The shard of each of a layer's weights, by its name within the layer."""
    vocabulary = not isinstance(layer, Block)
    parts = {"": layer} if vocabulary else {f"{name}.": branch for name, branch in layer.branches().items()}
    dims = {
        part + name: dim
        for part, module in parts.items()
        for name, dim in declared_split(module, config, ranks).items()
    }
    # Of an adapter's two factors, the one that has the split dimension is split.
    dims |= {name.removesuffix("weight") + ("lora_a" if dim else "lora_b"): dim for name, dim in dims.items()}
    shards = {}
    for name, weight in layer.named_parameters():
        shape, corner, dim = list(weight.shape), [0] * weight.ndim, dims.get(name)
        if dim is not None:
            shape[dim] = slice_size(shape[dim], ranks, VOCAB_MULTIPLE if vocabulary else 1)
            corner[dim] = rank * shape[dim]
        shards[name] = Shard(f"{prefix}.{name}", weight.shape, dim, torch.Size(shape), tuple(corner))
    return shards
