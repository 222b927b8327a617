"""Which dimension of which weight is split over the tensor ranks, declared once for each kind of module.

Initialisation, checkpoints, the gradient norm and Muon all read the `Shard`s made from this.
"""

from typing import NamedTuple

import torch
from torch import nn

from ..configs import ModelConfig, UserError
from ..configs.arithmetic import VOCAB_MULTIPLE, slice_size
from ..model import Attention, Block, Embedding, FeedForward, Head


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
    if kind is Embedding:
        return {"tokens.weight": 0}
    if kind is Head:
        return {"weight": 0}
    if kind is FeedForward:
        return {"gate.weight": 0, "gate.bias": 0, "up.weight": 0, "up.bias": 0, "down.weight": 1}
    if kind is Attention:
        projections = ["q"] if config.kv_heads % ranks else ["q", "k", "v", "r"]
        projections += [f"{name}_norm" for name in projections if config.qk_norm == "wide"]
        split = {f"{name}.{part}": 0 for name in projections for part in ("weight", "bias")}
        return split | {"content_bias": 0, "position_bias": 0, "out.weight": 1}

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
    shards = {}
    for name, weight in layer.named_parameters():
        shape, corner, dim = list(weight.shape), [0] * weight.ndim, dims.get(name)
        if dim is not None:
            shape[dim] = slice_size(shape[dim], ranks, VOCAB_MULTIPLE if vocabulary else 1)
            corner[dim] = rank * shape[dim]
        shards[name] = Shard(f"{prefix}.{name}", weight.shape, dim, torch.Size(shape), tuple(corner))
    return shards
