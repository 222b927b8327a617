"""A dataset's validation split as rows, in which no token is scored twice."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from .corpus import Corpus
from .dataset import Dataset
from .layouts import Images, Pairs, Prompts
from .order import row_keys
from .packing import Packed
from .rows import AS_STORED, UNSCORED, Form, Rows
from .running import RunningText


class Validation:
    """Under `limit_tokens` the rows are spread evenly over the split.

    With `streams`, the split or its first `limit_tokens` is cut into that many runs of text, and row
    `segment * streams + stream` continues the row of the segment before.

    Of pairs only the targets are scored, and `source_len` is by default that of this dataset alone.
    Noise is the same whenever a row is read, and images are not augmented.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        seq_len: int,
        limit_tokens: int | None = None,
        streams: int | None = None,
        source_len: int | None = None,
        form: Form = AS_STORED,
    ) -> None:
        self._dataset, self._streams, self._form = dataset, streams, form
        self._split = dataset.splits["valid"]
        self._layout = layout = Corpus([dataset], [1]).layout(seq_len, source_len, form, bool(streams))
        if isinstance(layout, RunningText):
            self._width, abreast = layout.width, streams or 1
            self._text = len(self._split) if limit_tokens is None else min(len(self._split), limit_tokens)
            self._count = -(-self._text // (abreast * self._width)) * abreast
        else:
            self._packing = layout.packing(dataset, "valid")
            self._count = len(self._packing)
            if limit_tokens is not None:
                self._count = min(self._count, -(-limit_tokens // seq_len))

    def __len__(self) -> int:
        return self._count

    def rows(self, rows: range) -> Rows:
        """Rows past the last are unscored, like the tail of a row that is not full."""
        layout, keys = self._layout, row_keys(None, np.array(rows, np.int64))
        result = layout.blank(len(rows))
        numbers = {place: row for place, row in enumerate(rows) if row < self._count}
        if isinstance(layout, RunningText):
            layout.fill(result, self._split, {place: [self._range(row)] for place, row in numbers.items()})
            ragged = self._text % self._width > 0
            return layout.with_noise(result.targets, keys, ragged) if self._form.noise else result
        held = self._records(numbers.values())
        layout.fill(result, self._dataset, "valid", np.array(list(numbers), np.int64)[held.row], held, keys)
        return result._replace(keys=keys) if self._form.answer_room else result

    def _records(self, rows: Iterable[int]) -> Packed:
        numbers = np.fromiter(rows, np.int64)
        return self._packing.records(numbers, np.zeros(len(numbers), np.uint64))

    def _range(self, row: int) -> tuple[int, int]:
        width, text = self._width, self._text
        if self._streams:
            segment, stream = divmod(row, self._streams)
            start = stream * text // self._streams + segment * width
            return start, min(width, (stream + 1) * text // self._streams - start)
        available = -(-len(self._split) // width)
        return row * available // self._count * width, min(width, text - row * width)

    @cached_property
    def tokens(self) -> int:
        """The targets that are scored. A row of only a prompt counts as one."""
        if self._dataset.kind == "text" and not self._form.noise:
            return self._text
        if isinstance(self._layout, Pairs):
            return int(self._records(range(self._count)).lengths[:, 1].sum())
        return self._count if isinstance(self._layout, Images | Prompts) else sum(map(len, self._scored()))

    @cached_property
    def bytes(self) -> int | None:
        """UTF-8 bytes of the text that the scored tokens stand for, if they stand for a text and that is known."""
        kind, form, whole = self._dataset.kind, self._form, self._dataset.manifest.splits["valid"].bytes
        if whole is None or form.noise or form.answer_room or kind not in ("text", "pairs", "chats", "preferences"):
            return None
        if kind == "text" and self.tokens == len(self._split):
            return whole
        tokenizer = self._dataset.tokenizer
        if self._streams:
            return sum(map(tokenizer.count_bytes, self._split.scan(0, self.tokens)))
        unwritten = [] if kind == "text" else form.prefix if kind == "pairs" else [tokenizer.turn_end_id]
        return sum(tokenizer.count_bytes(row[~np.isin(row, unwritten)]) for row in self._scored())

    def _scored(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), 256):
            yield from (row[row != UNSCORED] for row in self.rows(range(start, start + 256)).targets)
