"""Where each weight lies in the flat partitions that ZeRO gives the data ranks.

Stages 1 and 2 lay the weights end to end and cut the whole into equal parts. Stage 3 cuts each weight.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ..configs.arithmetic import slice_size
from .splits import Shard


class Fragment(NamedTuple):
    """Elements [start, stop) of a flattened shard, found at `offset` in this rank's partition."""

    shard: Shard
    start: int
    stop: int
    offset: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Partition:
    def __init__(self, shards: Sequence[Shard], stage: int, rank: int, ranks: int) -> None:
        self.shards, self.rank, self.ranks = shards, rank, ranks
        self.per_weight = stage == 3
        sizes = [shard.shape.numel() for shard in shards]
        if self.per_weight:
            self._starts = [0, *accumulate(slice_size(size, ranks) for size in sizes)]
            self.size = self._starts[-1]
        else:
            self._starts = [0, *accumulate(sizes)]
            self.size = slice_size(self._starts[-1], ranks, multiple=2)

    def offset(self, weight: int, rank: int | None = None) -> int:
        """How much of a rank's partition, by default ours, comes before weight number `weight`."""
        if self.per_weight:
            return self._starts[weight]
        rank = self.rank if rank is None else rank
        return min(max(self._starts[weight] - rank * self.size, 0), self.size)

    def span(self, weights: range) -> slice:
        return slice(self.offset(weights.start), self.offset(weights.stop))

    def fragment(self, weight: int) -> Fragment:
        """What this rank holds of a weight, without padding. It may be empty."""
        shard, offset = self.shards[weight], self.offset(weight)
        held = self.offset(weight + 1) - offset
        start = self.rank * held if self.per_weight else max(0, self.rank * self.size - self._starts[weight])
        return Fragment(shard, start, max(start, min(start + held, shard.shape.numel())), offset)
