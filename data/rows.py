"""Rows of a fixed shape, and how they are filled from a split's tokens."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .catalog import Catalog
from .packing import Packed
from .tokens import Tokens

UNSCORED = -100


class Rows(NamedTuple):
    """Arrays of int64. Each input is the token that comes before its target. Only pairs have the last three.

    The nth pair of a row is segment n on both sides. Padding is segment 0, and its tokens are eos.
    """

    inputs: np.ndarray  # (rows, seq_len), like `targets` and `segments`.
    targets: np.ndarray
    segments: np.ndarray | None = None
    sources: np.ndarray | None = None  # (rows, source_len), like `source_segments`.
    source_segments: np.ndarray | None = None

    @staticmethod
    def blank(rows: int, eos_id: int, seq_len: int, source_len: int | None = None) -> "Rows":
        """Nothing but padding."""
        fills = [(seq_len, eos_id), (seq_len, UNSCORED)]
        if source_len is not None:
            fills += [(seq_len, 0), (source_len, eos_id), (source_len, 0)]
        return Rows(*(np.full((rows, width), fill, np.int64) for width, fill in fills))


def fill_text(rows: Rows, tokens: Tokens, ranges: dict[int, Sequence[tuple[int, int]]]) -> None:
    """`ranges` gives a row's targets, as starts and lengths, by its place in `rows`."""
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)  # Rows of equal lengths are copied at once.
    for place, row in ranges.items():
        alike[tuple([length for _, length in row])].append(place)
    for lengths, places in alike.items():
        reads = [(start - 1, length + 1) for place in places for start, length in ranges[place]]
        read, column = tokens.read(reads).reshape(len(places), -1), 0
        for number, length in enumerate(lengths):
            piece = read[:, column + number : column + number + length + 1]
            rows.inputs[places, column : column + length] = piece[:, :-1]
            rows.targets[places, column : column + length] = piece[:, 1:]
            column += length


def fill_pairs(rows: Rows, tokens: Tokens, catalog: Catalog, places: list[int], pairs: Packed) -> None:
    """`places`, which must rise, says where in `rows` each of the packed rows goes."""
    assert rows.segments is not None and rows.sources is not None and rows.source_segments is not None
    read = tokens.read(zip(catalog.starts(pairs.number).tolist(), pairs.lengths.sum(axis=1).tolist(), strict=True))
    side_of_token = np.repeat(np.tile([0, 1], len(pairs.row)), pairs.lengths.ravel())
    for side, (ids, segments) in enumerate([(rows.sources, rows.source_segments), (rows.targets, rows.segments)]):
        used = np.bincount(np.array(places, np.int64)[pairs.row], pairs.lengths[:, side], len(ids))
        filled, chosen = np.arange(ids.shape[1]) < used[:, None], np.flatnonzero(side_of_token == side)
        ids[filled], segments[filled] = read[chosen], np.repeat(pairs.segment, pairs.lengths[:, side])
        if side:
            rows.inputs[filled] = read[chosen - 1]  # A target comes after its source's eos.
