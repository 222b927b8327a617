"""A series of shards, read as one long sequence."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .manifest import Shard
from .store import Store

_READ_AT_ONCE = 2**22


class Tokens:
    """The tokens of a series of shards, numbered from 0."""

    def __init__(self, store: Store, shards: Sequence[Shard], dtype: str) -> None:
        self._store, self._shards, self._dtype = store, shards, np.dtype(dtype)
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, ranges: Iterable[tuple[int, int]]) -> np.ndarray:
        """The ranges, each a start and a length, end to end. The last token is followed by the first."""
        spans, total = [], len(self)
        for start, length in ranges:
            while length:
                start %= total
                number = bisect_right(self._starts, start) - 1
                shard, first = self._shards[number], start - self._starts[number]
                taken = min(length, shard.tokens - first)
                spans.append((shard, first, first + taken))
                start, length = start + taken, length - taken
        return np.frombuffer(b"".join(self._store.read_spans(spans, self._dtype.itemsize)), self._dtype)

    def scan(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = len(self) if stop is None else stop
        for at in range(start, stop, _READ_AT_ONCE):
            yield self.read([(at, min(_READ_AT_ONCE, stop - at))])
