"""The catalog of a split whose records have several fields: where each starts, sorted by its fields' lengths.

It is a series of shards of 64-bit numbers: the start of every record, and then a table with a row for each
combination of lengths, which ends with the number of records that have it.
"""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from .manifest import Field, Split
from .shards import BLOCK, ShardSeries
from .tokens import Tokens

log = logging.getLogger("manyheads")

DTYPE = "<i8"
_SHARD_ENTRIES = 2**26


class Catalog:
    def __init__(self, entries: Tokens, split: Split) -> None:
        self._entries, self._split = entries, split

    @cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """The combinations of lengths, each counting its field's eos, and how many records have each."""
        records = self._split.documents
        table = self._entries.read([(records, len(self._entries) - records)]).reshape(-1, len(self._split.fields) + 1)
        return table[:, :-1], table[:, -1]

    def starts(self, numbers: np.ndarray) -> np.ndarray:
        """The first token of the records with these places in the catalog."""
        return self._entries.read([(number, 1) for number in numbers.tolist()])


def write_catalog(prefix: Path, split: Split, tokens: Tokens, names: tuple[str, ...], eos_id: int) -> Split:
    """Write the catalog of `split`, and give the split with it."""
    starts, lengths = _measure(tokens, split.documents, len(names), eos_id)
    if empty := np.count_nonzero((lengths == 1).any(axis=1)):
        log.warning(f"records with an empty {' or '.join(names)}, which are kept: {empty:,}")
    order = np.lexsort(lengths.T[::-1])
    lengths = lengths[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (lengths[1:] != lengths[:-1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    with ShardSeries(prefix, DTYPE, _SHARD_ENTRIES, []) as series:
        for at in range(0, len(order), BLOCK):
            series.write(starts[order[at : at + BLOCK]])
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
