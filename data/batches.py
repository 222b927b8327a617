"""From a step to its rows of tokens."""

from collections import defaultdict
from typing import Any

import numpy as np

from ..configs import UserError
from .corpus import Corpus
from .order import Cursor, Mixture, PackedCursor, Streams, row_keys
from .rows import AS_STORED, Form, Rows
from .running import RunningText


class Batches:
    """The training batches of a run.

    With `streams`, each row of a batch continues the text of that row in the batch before.
    Records other than text are packed. For pairs, `source_len` is by default `corpus.source_len(seq_len)`.
    `origin` is a `position` of another run, from which each dataset continues.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        batch: int,
        seed: int,
        origin: dict[str, Any] | None = None,
        streams: bool = False,
        source_len: int | None = None,
        form: Form = AS_STORED,
    ) -> None:
        corpus.require_training()
        self._corpus, self._datasets, self._batch = corpus, corpus.trained, batch
        self._seed, self._form = seed, form
        self._inherited = origin["sources"] if origin else {}
        self._mixture = Mixture(list(corpus.identity.values()))
        self._dealt = origin["dealt"] if origin and origin["mix"] == corpus.identity else 0
        saved = [(dataset.tokens, self._inherited.get(dataset.fingerprint, {})) for dataset in self._datasets]
        self._layout = layout = corpus.layout(seq_len, source_len, form, streams)
        if not isinstance(layout, RunningText):
            corpus.overlong(seq_len, source_len, form)
            self._packings = [layout.packing(dataset, "train") for dataset in self._datasets]
            self._cursors = [
                PackedCursor.resume(state, size, len(packing), layout.widths, seed)
                for (size, state), packing in zip(saved, self._packings, strict=True)
            ]
        elif streams:
            counts = self._share_streams()
            # Whole weights that add up to the batch deal every batch alike.
            self._mixture, self._dealt = Mixture(counts), self._dealt // batch * batch
            self._cursors = [
                Streams.resume(state, size, layout.width, seed, count)
                for (size, state), count in zip(saved, counts, strict=True)
            ]
        else:
            self._cursors = [Cursor.resume(state, size, layout.width, seed) for size, state in saved]
        self._dealt_to = self._mixture.counts(self._dealt)

    @property
    def rows_per_epoch(self) -> float:
        """The rows that make one pass over the training data, of all the datasets together."""
        if isinstance(self._layout, RunningText):
            return sum(dataset.tokens for dataset in self._datasets) / self._layout.width
        return float(sum(map(len, self._packings)))

    def _share_streams(self) -> list[int]:
        counts = self._mixture.counts(self._batch)
        if 0 in counts:
            raise UserError(
                f"a model with memory keeps each of its train.batch={self._batch} rows on one dataset, which leaves "
                f"none for {self._datasets[counts.index(0)].path}; raise train.batch, or its weight in data.mix"
            )
        return counts

    def rows(self, index: int, rows: range) -> Rows:
        """The given rows of global batch number `index`, counted from 0."""
        first = self._dealt + index * self._batch
        drawn: dict[int, dict[int, int]] = defaultdict(dict)  # By source and place, the source's row.
        for place, row in enumerate(rows):
            source, before = self._mixture.locate(first + row)
            drawn[source][place] = before - self._dealt_to[source]
        layout, keys = self._layout, row_keys(self._seed, first + np.array(rows, np.int64))
        result = layout.blank(len(rows))
        for source, numbers in drawn.items():
            cursor: Any = self._cursors[source]
            dataset = self._datasets[source]
            if isinstance(layout, RunningText):
                layout.fill(result, dataset.splits["train"], {at: cursor.ranges(row) for at, row in numbers.items()})
            else:
                held = self._packings[source].records(*cursor.locate(numbers.values()))
                layout.fill(result, dataset, "train", np.array(list(numbers))[held.row], held, keys)
        if isinstance(layout, RunningText) and self._form.noise:
            return layout.with_noise(result.targets, keys)
        return result._replace(keys=keys) if self._form.answer_room else result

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
        return {d.path: {"tokens": tokens, "epochs": tokens / max(d.tokens, 1)} for d, tokens in drawn}
