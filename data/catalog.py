"""The catalog of a split of whole records: where each lies, sorted by its fields' lengths.

It is a series of shards of 64-bit numbers: the start of every record (of a frame, also its size), and then a table
with a row for each combination of lengths, which ends with the number of records that have it.
"""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from . import frames
from .manifest import FIELDS, PLAIN, Field, Split, measured
from .shards import BLOCK, ShardSeries
from .tokens import Tokens

log = logging.getLogger("manyheads")

DTYPE = "<i8"
_SHARD_ENTRIES = 2**26


class Catalog:
    def __init__(self, entries: Tokens, split: Split, kind: str) -> None:
        self._entries, self._split = entries, split
        self._each = 1 if kind in PLAIN else 2  # Entries for a record.

    @cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """The combinations of lengths, and how many records have each."""
        first = self._each * self._split.documents
        table = self._entries.read([(first, len(self._entries) - first)]).reshape(-1, len(self._split.fields) + 1)
        return table[:, :-1], table[:, -1]

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """A row for each of the records with these places in the catalog: its start, and of a frame its size."""
        each = self._each
        return self._entries.read([(each * number, each) for number in numbers.tolist()]).reshape(-1, each)


def write_catalog(prefix: Path, split: Split, tokens: Tokens, kind: str, eos_id: int) -> Split:
    """Write the catalog of `split`, and give the split with it."""
    names, stored = measured(kind), len(FIELDS[kind])
    if kind in PLAIN:
        starts, lengths = _measure(tokens, split.documents, stored, eos_id)
        if empty := np.count_nonzero((lengths == 1).any(axis=1)):
            log.warning(f"records with an empty {' or '.join(names)}, which are kept: {empty:,}")
    else:
        walked = np.fromiter(frames.walk(tokens, stored), (np.int64, 2 + stored), split.documents)
        starts, lengths = walked[:, :2], walked[:, -len(names) :]
    order = np.lexsort(lengths.T[::-1])
    lengths = lengths[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (lengths[1:] != lengths[:-1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    with ShardSeries(prefix, DTYPE, _SHARD_ENTRIES, []) as series:
        for at in range(0, len(order), BLOCK):
            series.write(starts[order[at : at + BLOCK]].ravel())
        series.write(np.column_stack([lengths[firsts], np.diff(firsts, append=len(order))]).ravel())
    columns = zip(names, lengths.T, strict=True)
    fields = {name: Field(int(column.sum(dtype=np.int64)), int(column.max(initial=0))) for name, column in columns}
    return split._replace(fields=fields, catalog=series.done)


def _measure(tokens: Tokens, records: int, fields: int, eos_id: int) -> tuple[np.ndarray, np.ndarray]:
    """The start of each record, and the lengths of its fields."""
    bounds, found, passed = np.zeros(records * fields + 1, np.int64), 1, 0
    for block in tokens.scan():
        ends = np.flatnonzero(block == eos_id) + passed + 1
        bounds[found : found + len(ends)] = ends
        found, passed = found + len(ends), passed + len(block)
    lengths = np.subtract(bounds[1:], bounds[:-1], out=np.empty(records * fields, np.int32))
    return bounds[:-1:fields].copy(), lengths.reshape(records, fields)
