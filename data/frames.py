"""How a record is stored if eos cannot divide it: as a frame of int32, the length of each field and then the fields."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from .manifest import FRAME_DTYPE
from .tokens import Tokens

_WINDOW = 2**14  # Read at once when only the lengths are wanted.


def frame(fields: Sequence[Sequence[int] | np.ndarray]) -> bytes:
    return b"".join(np.asarray(part, FRAME_DTYPE).tobytes() for part in [list(map(len, fields)), *fields])


def unframe(numbers: np.ndarray, fields: int) -> list[list[np.ndarray]]:
    """The fields of each of the frames that lie end to end."""
    records, at = [], 0
    while at < len(numbers):
        bounds = list(accumulate(numbers[at : at + fields].tolist(), initial=at + fields))
        records.append([numbers[start:stop] for start, stop in pairwise(bounds)])
        at = bounds[-1]
    return records


def walk(numbers: Tokens, fields: int) -> Iterator[list[int]]:
    """For each frame, its start, its size, and the lengths of its fields."""
    at, first, window = 0, 0, np.empty(0)
    while at < len(numbers):
        if at + fields > first + len(window):
            first, window = at, numbers.read([(at, min(_WINDOW, len(numbers) - at))])
        lengths = window[at - first : at - first + fields].tolist()
        yield [at, size := fields + sum(lengths), *lengths]
        at += size


def marked(ids: list[int], scored: Sequence[range]) -> np.ndarray:
    """In a conversation, a token that is not to be learned is stored as its complement, which is negative."""
    numbers = ~np.array(ids, np.int64)
    for span in scored:
        numbers[span.start : span.stop] = ids[span.start : span.stop]
    return numbers


def unmarked(numbers: np.ndarray) -> np.ndarray:
    return np.where(numbers < 0, ~numbers, numbers)
