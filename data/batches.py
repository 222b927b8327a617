"""From a step to its rows of tokens, for training and for validation."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .corpus import Corpus
from .dataset import Dataset
from .order import Cursor, Mixture

UNSCORED = -100


class Rows(NamedTuple):
    """Two int64 arrays of shape (rows, seq_len). Each input is the token that comes before its target."""

    inputs: np.ndarray
    targets: np.ndarray


class Batches:
    """The training batches of a run. Every target is scored.

    `origin` is a `position` of another run, from which each dataset continues.
    """

    def __init__(
        self, corpus: Corpus, *, seq_len: int, batch: int, seed: int, origin: dict[str, Any] | None = None
    ) -> None:
        self._corpus, self._seq_len, self._batch = corpus, seq_len, batch
        self._inherited = origin["sources"] if origin else {}
        by_fingerprint = {dataset.fingerprint: dataset for dataset in corpus.datasets}
        self._datasets = [by_fingerprint[fingerprint] for fingerprint in corpus.identity]
        self._cursors = [
            Cursor(**self._inherited[dataset.fingerprint]).branch(seq_len, seed)
            if dataset.fingerprint in self._inherited
            else Cursor.start(dataset.tokens, seq_len, seed)
            for dataset in self._datasets
        ]
        self._mixture = Mixture(list(corpus.identity.values()))
        self._dealt = origin["dealt"] if origin and origin["mix"] == corpus.identity else 0
        self._dealt_to = self._mixture.counts(self._dealt)

    def rows(self, index: int, rows: range) -> Rows:
        """The given rows of global batch number `index`, counted from 0."""
        first = self._dealt + index * self._batch
        # Keyed by source and by the lengths of a row's ranges, which differ only where an epoch ends.
        groups: dict[tuple[int, ...], tuple[list[int], list[tuple[int, int]]]] = defaultdict(lambda: ([], []))
        for place, row in enumerate(rows):
            source, before = self._mixture.locate(first + row)
            ranges = self._cursors[source].ranges(before - self._dealt_to[source])
            places, reads = groups[source, *[length for _, length in ranges]]
            places.append(place)
            reads += [(start - 1, length + 1) for start, length in ranges]

        inputs, targets = np.empty((2, len(rows), self._seq_len), np.int64)
        for (source, *lengths), (places, reads) in groups.items():
            tokens = self._datasets[source].splits["train"].read(reads).reshape(len(places), -1)
            column = 0
            for number, length in enumerate(lengths):
                piece = tokens[:, column + number : column + number + length + 1]
                inputs[places, column : column + length] = piece[:, :-1]
                targets[places, column : column + length] = piece[:, 1:]
                column += length
        return Rows(inputs, targets)

    def position(self, index: int) -> dict[str, Any]:
        """Where every source stands after `index` batches, as JSON."""
        dealt = self._dealt + index * self._batch
        drawn = [now - then for now, then in zip(self._mixture.counts(dealt), self._dealt_to, strict=True)]
        sources = {
            dataset.fingerprint: cursor.advance(rows)._asdict()
            for dataset, cursor, rows in zip(self._datasets, self._cursors, drawn, strict=True)
        }
        return {"mix": self._corpus.identity, "dealt": dealt, "sources": self._inherited | sources}

    def progress(self, index: int) -> dict[str, dict[str, Any]]:
        """The tokens and epochs drawn from each dataset after `index` batches, the origin's included."""
        sources = self.position(index)["sources"]
        drawn = [(d, sources.get(d.fingerprint, {"tokens": 0})["tokens"]) for d in self._corpus.datasets]
        return {d.path: {"tokens": tokens, "epochs": tokens / d.tokens} for d, tokens in drawn}


class Validation:
    """A dataset's validation split, as rows. Under `limit_tokens` they are spread evenly over the split."""

    def __init__(self, dataset: Dataset, *, seq_len: int, limit_tokens: int | None = None) -> None:
        self._dataset, self._seq_len = dataset, seq_len
        self._split = dataset.splits["valid"]
        self.tokens = len(self._split) if limit_tokens is None else min(len(self._split), limit_tokens)

    def __len__(self) -> int:
        return -(-self.tokens // self._seq_len)

    def rows(self, rows: range) -> Rows:
        """Rows past the last are unscored, like the last row's tail."""
        width, count = self._seq_len, len(self)
        available = -(-len(self._split) // width)
        reads = {
            place: (row * available // count * width - 1, min(width, self.tokens - row * width) + 1)
            for place, row in enumerate(rows)
            if row < count
        }
        tokens, at = self._split.read(reads.values()), 0
        inputs = np.full((len(rows), width), self._dataset.manifest.vocabulary.eos_id, np.int64)
        targets = np.full((len(rows), width), UNSCORED, np.int64)
        for place, (_, length) in reads.items():
            inputs[place, : length - 1] = tokens[at : at + length - 1]
            targets[place, : length - 1] = tokens[at + 1 : at + length]
            at += length
        return Rows(inputs, targets)

    @cached_property
    def bytes(self) -> int | None:
        """UTF-8 bytes of the text that the scored tokens stand for, if that is known."""
        whole = self._dataset.manifest.splits["valid"].bytes
        if whole is None or self.tokens == len(self._split):
            return whole
        count_bytes = self._dataset.tokenizer.count_bytes
        starts = range(0, len(self), 256)
        rows = (row for start in starts for row in self.rows(range(start, start + 256)).targets)
        return sum(count_bytes(row[row != UNSCORED]) for row in rows)
