"""Encoding text by looking up its fragments, which are mostly the same few thousand words.

A tokenizer spends its time merging those words again and again. `cuts[a, b]` says that it never merges
across the bytes a and b, so text is cut there, and only fragments not met before are encoded. Cutting,
finding the distinct fragments and joining their ids are array operations, with no Python for each word.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow

_CACHED = 1_000_000  # Fragments; about 200 MB.
_LONGEST_CACHED = 48


def count_fragments(texts: Sequence[bytes], cuts: np.ndarray) -> Counter[bytes]:
    distinct, numbers, _ = _cut(texts, cuts)
    counts = np.bincount(np.frombuffer(numbers.buffers()[1], np.int32, len(numbers)))
    return Counter(dict(zip(distinct, counts.tolist(), strict=True)))


class FragmentCache(dict[bytes, bytes]):
    def __init__(self, cuts: np.ndarray, encode: Callable[[str], list[int]], dtype: np.dtype) -> None:
        self._cuts, self._encode, self._dtype = cuts, encode, dtype

    def __missing__(self, fragment: bytes) -> bytes:
        packed = np.array(self._encode(fragment.decode()), self._dtype).tobytes()
        if len(fragment) <= _LONGEST_CACHED:
            if len(self) >= _CACHED:
                self.clear()
            self[fragment] = packed
        return packed

    def pack(self, texts: Sequence[bytes]) -> list[bytes]:
        """The ids of each text, as they are stored."""
        distinct, numbers, firsts = _cut(texts, self._cuts)
        packs = list(map(self.__getitem__, distinct))
        _, offsets, data = _binary(b"".join(packs), _bounds(packs)).take(numbers).buffers()
        bounds, ids = np.frombuffer(offsets, np.int32)[firsts].tolist(), data.to_pybytes()
        return [ids[start:stop] for start, stop in pairwise(bounds)]


def _cut(texts: Sequence[bytes], cuts: np.ndarray) -> tuple[list[bytes], Any, np.ndarray]:
    """The distinct fragments; which of them each fragment is; and the fragment at which each text starts."""
    joined, bounds = b"".join(texts), _bounds(texts)
    pairs = np.ndarray(max(len(joined) - 1, 0), ">u2", joined, strides=(1,))
    starts = np.ones(len(joined) + 1, bool)
    starts[1:-1] = cuts.take(pairs)
    starts[bounds] = True
    offsets = np.flatnonzero(starts)
    encoded = _binary(joined, offsets).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices, np.searchsorted(offsets, bounds)


def _bounds(items: Sequence[bytes]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)])


def _binary(data: bytes, offsets: np.ndarray) -> Any:
    buffers = [None, pyarrow.py_buffer(offsets.astype(np.int32)), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.binary(), len(offsets) - 1, buffers)
