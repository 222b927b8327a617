"""A dataset's validation split as rows, in which no token is scored twice."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from .corpus import Corpus
from .dataset import Dataset
from .packing import Packed, Packing
from .rows import UNSCORED, Rows, fill_pairs, fill_text


class Validation:
    """Under `limit_tokens` the rows are spread evenly over the split.

    With `streams`, the split or its first `limit_tokens` is cut into that many runs of text, and row
    `segment * streams + stream` continues the row of the segment before.

    Of pairs only the targets are scored, and `source_len` is by default that of this dataset alone.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        seq_len: int,
        limit_tokens: int | None = None,
        streams: int | None = None,
        source_len: int | None = None,
    ) -> None:
        self._dataset, self._seq_len, self._streams = dataset, seq_len, streams
        self._split = dataset.splits["valid"]
        self._source_len = Corpus([dataset], [1]).source_side(seq_len, source_len, bool(streams))
        if self._source_len:
            self._packing = Packing(*dataset.catalogs["valid"].table, (self._source_len, seq_len))
            self._count = len(self._packing)
            if limit_tokens is not None:
                self._count = min(self._count, -(-limit_tokens // seq_len))
            self.tokens = int(self._pairs(range(self._count)).lengths[:, 1].sum())
        else:
            self.tokens = len(self._split) if limit_tokens is None else min(len(self._split), limit_tokens)
            abreast = streams or 1
            self._count = -(-self.tokens // (abreast * seq_len)) * abreast

    def __len__(self) -> int:
        return self._count

    def rows(self, rows: range) -> Rows:
        """Rows past the last are unscored, like the tail of a row that is not full."""
        result = Rows.blank(len(rows), self._dataset.manifest.vocabulary.eos_id, self._seq_len, self._source_len)
        numbers = {place: row for place, row in enumerate(rows) if row < self._count}
        if self._source_len:
            pairs = self._pairs(numbers.values())
            fill_pairs(result, self._split, self._dataset.catalogs["valid"], list(numbers), pairs)
        else:
            fill_text(result, self._split, {place: [self._range(row)] for place, row in numbers.items()})
        return result

    def _pairs(self, rows: Iterable[int]) -> Packed:
        numbers = np.fromiter(rows, np.int64)
        return self._packing.pairs(numbers, np.zeros(len(numbers), np.uint64))

    def _range(self, row: int) -> tuple[int, int]:
        width = self._seq_len
        if self._streams:
            segment, stream = divmod(row, self._streams)
            start = stream * self.tokens // self._streams + segment * width
            return start, min(width, (stream + 1) * self.tokens // self._streams - start)
        available = -(-len(self._split) // width)
        return row * available // self._count * width, min(width, self.tokens - row * width)

    @cached_property
    def bytes(self) -> int | None:
        """UTF-8 bytes of the text that the scored tokens stand for, if that is known."""
        whole = self._dataset.manifest.splits["valid"].bytes
        if whole is None or self.tokens == len(self._split):
            return whole
        count_bytes = self._dataset.tokenizer.count_bytes
        if self._streams:
            return sum(map(count_bytes, self._split.scan(0, self.tokens)))
        starts = range(0, len(self), 256)
        rows = (row for start in starts for row in self.rows(range(start, start + 256)).targets)
        return sum(count_bytes(row[row != UNSCORED]) for row in rows)
