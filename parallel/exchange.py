"""Bring matrices that are scattered over data and tensor ranks together, each on one rank, and send them back."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from ..configs.arithmetic import slice_size
from .mesh import Mesh
from .partition import Partition


class Exchange:
    """For a run of weights of one shape and split, which are shared out evenly among the ranks that hold them."""

    def __init__(self, partition: Partition, weights: range, mesh: Mesh) -> None:
        self._partition, self._shard = partition, partition.shards[weights.start]
        # Tensor ranks hold the same replicated matrix, so each of them works on it alone.
        self._axis = mesh.data if self._shard.dim is None else mesh.stage
        self._slices = self._axis.size // mesh.data.size
        firsts = [weights.start + rank * len(weights) // self._axis.size for rank in range(self._axis.size + 1)]
        first, last = firsts[self._axis.rank : self._axis.rank + 2]
        self._mine = last - first
        self._sent = [partition.offset(b) - partition.offset(a) for a, b in pairwise(firsts)]
        self._held = [partition.offset(last, d) - partition.offset(first, d) for d in range(partition.ranks)]
        self._received = [size for size in self._held for _ in range(self._slices)]

    def apply(self, function: Callable[[Tensor], Tensor], span: Tensor) -> Tensor:
        """Map `function` over the stack of whole matrices. `span` is this rank's part of them, and is reused."""
        size, ranks = self._shard.shape.numel(), self._partition.ranks
        if self._axis.size == 1:
            return function(span.view(-1, *self._shard.shape)).flatten()

        wire = span.new_empty(sum(self._received))
        dist.all_to_all_single(wire, span, self._received, self._sent, self._axis.group)
        if self._mine:
            padded = slice_size(size, ranks) * ranks if self._partition.per_weight else size
            slices = span.new_empty(self._slices, self._mine, padded)
            places = self._places(slices)
            parts = [part.view(place.shape) for part, place in zip(wire.split(self._received), places, strict=True)]
            torch._foreach_copy_(places, parts)
            matrices = slices[..., :size].unflatten(-1, self._shard.shape)
            dim = 1 + (self._shard.dim or 0)
            results = function(torch.cat(matrices.unbind(), dim))
            torch._foreach_copy_(matrices.unbind(), results.chunk(self._slices, dim))
            torch._foreach_copy_(parts, places)
        dist.all_to_all_single(span, wire, self._sent, self._received, self._axis.group)
        return span

    def _places(self, slices: Tensor) -> list[Tensor]:
        """Where each sender's elements go, in the order of the senders' ranks."""
        if self._partition.per_weight:
            return [place for chunk in slices.chunk(self._partition.ranks, -1) for place in chunk]
        spans = pairwise([0, *accumulate(self._held)])
        return [flat[start:stop] for start, stop in spans for flat in slices.flatten(1)]
