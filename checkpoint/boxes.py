"""Cut what a rank holds of a tensor into boxes of the whole tensor, which is all that a checkpoint knows."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..parallel.splits import Shard


class Box(NamedTuple):
    name: str
    whole: tuple[int, ...]
    corner: tuple[int, ...]
    values: Tensor

    @property
    def place(self) -> tuple[slice, ...]:
        """Where it lies in the whole tensor."""
        return tuple(slice(at, at + size) for at, size in zip(self.corner, self.values.shape, strict=True))


# Boxes by what they hold: "weights", one of the optimizer's moments, or "memory".
Boxes = dict[str, list[Box]]


def boxes_of(shard: Shard, flat: Tensor, start: int = 0) -> Iterator[Box]:
    """Views of `flat`, which holds the flattened shard from element `start` on. Padding is left out."""
    offset = 0
    for corner, shape in _rectangles(shard.shape, start, start + len(flat)):
        values = flat[offset : offset + math.prod(shape)].view(shape)
        offset += values.numel()
        values = values[tuple(slice(0, max(0, valid.stop - at)) for valid, at in zip(shard.valid, corner, strict=True))]
        if values.numel():
            corner = tuple(a + b for a, b in zip(shard.corner, corner, strict=True))
            yield Box(shard.name, tuple(shard.whole), corner, values)


def _rectangles(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corners and shapes that tile elements [start, stop) of a row-major tensor, in order."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for corner, inner in _rectangles(shape[1:], within, end):
                yield (index, *corner), (1, *inner)
            start += end - within
