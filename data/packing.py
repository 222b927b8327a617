"""Which records share row number n of an epoch. This is arithmetic only: nothing here reads a file.

Records of about equal lengths form a group, and it is the groups' counts that are packed, so the work does not
grow with the dataset. That gives a few thousand patterns, each a list of groups with the number of rows that
repeat it. A keyed permutation orders the rows, and another for each group says which record takes which slot.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .order import permute, scramble

_LENGTH_BITS = 5  # Longer lengths are rounded up, by 2% on average, so that there are few groups.


class Packed(NamedTuple):
    """An entry for each record of some rows, in the order of the rows."""

    row: np.ndarray  # An index into the rows that were asked for.
    segment: np.ndarray
    number: np.ndarray  # In the catalog.
    lengths: np.ndarray  # What it takes of each side.


class Packing:
    """From the room that records take of each side of a row, how many take that, and the sides' widths."""

    def __init__(self, lengths: np.ndarray, counts: np.ndarray, widths: tuple[int, ...]) -> None:
        kept = np.flatnonzero(fits(lengths, widths))
        shift = np.maximum(np.frexp(lengths[kept])[1] - _LENGTH_BITS, 0)
        rounded = np.minimum(-(-lengths[kept] >> shift) << shift, widths)
        sizes, groups = np.unique(rounded, axis=0, return_inverse=True)
        self._members = np.bincount(groups.ravel(), counts[kept]).astype(np.int64)
        kept = kept[np.argsort(groups.ravel(), kind="stable")]
        # A record's rank is its place among those that fit, group after group.
        self._lengths, self._first_numbers = lengths[kept], _bounds(counts)[kept]
        self._first_ranks = _bounds(counts[kept])
        self._group_ranks = _bounds(self._members)

        slots, records_in_row, repeats, used = [], [], [], Counter()
        for pattern, rows in _patterns(sizes, self._members, widths):
            for group in pattern:
                slots.append((group, used[group]))
                used[group] += rows
            records_in_row.append(len(pattern))
            repeats.append(rows)
        self._slots = np.array(slots, np.int64).reshape(-1, 2)  # A group, and its member in the pattern's first row.
        self._first_slots, self._first_rows = _bounds(records_in_row), _bounds(repeats)

    def __len__(self) -> int:
        """The rows of an epoch."""
        return int(self._first_rows[-1])

    def records(self, rows: np.ndarray, keys: np.ndarray) -> Packed:
        """What the given rows hold, each in the epoch that has its key."""
        rows = permute(rows, len(self), keys)
        pattern, repeat = _locate(self._first_rows, rows)
        held = self._first_slots[pattern + 1] - self._first_slots[pattern]
        row, place = _locate(_bounds(held), np.arange(held.sum()))
        group, member = self._slots[self._first_slots[pattern[row]] + place].T
        member = permute(member + repeat[row], self._members[group], keys[row] ^ scramble(group + 1))
        entry, within = _locate(self._first_ranks, self._group_ranks[group] + member)
        return Packed(row, place + 1, self._first_numbers[entry] + within, self._lengths[entry])


def fits(lengths: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    return np.asarray((lengths <= widths).all(axis=1))


def _patterns(sizes: np.ndarray, members: np.ndarray, widths: tuple[int, ...]) -> Iterator[tuple[list[int], int]]:
    """Fill a row, repeat it until one of its groups runs out, and start again with what is left."""
    left = members.copy()
    while len(groups := np.flatnonzero(left)):
        uses = _fill_row(sizes[groups], left[groups], widths)
        chosen, uses = groups[uses > 0], uses[uses > 0]
        rows = int((left[chosen] // uses).min())
        left[chosen] -= rows * uses
        yield np.repeat(chosen, uses).tolist(), rows


def _fill_row(sizes: np.ndarray, available: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    """How many of each group to take. Long records go first, and a side counts for more the emptier it is."""
    sides, room = sizes.T.copy(), np.array(widths)
    uses, squares = np.zeros_like(available), room**2
    while (possible := (sides <= room[:, None]).all(axis=0) & (uses < available)).any():
        worth = (sides * (room / squares)[:, None]).sum(axis=0)
        best = int((worth * possible).argmax())
        # Up to half of the room at once: few steps for a wide row, and the rest can restore the balance.
        count = max(1, min(int(available[best] - uses[best]), *(room // sizes[best] // 2).tolist()))
        uses[best] += count
        room -= count * sizes[best]
    return uses


def _bounds(counts: np.ndarray | list[int]) -> np.ndarray:
    """Where each run starts, and where the last one ends."""
    return np.append(0, np.cumsum(counts, dtype=np.int64))


def _locate(bounds: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The run that each number is in, and its place there."""
    runs = np.searchsorted(bounds, numbers, side="right") - 1
    return runs, numbers - bounds[runs]
