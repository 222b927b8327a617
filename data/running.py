"""Rows that are cut from running text: as it is, or with noise."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..configs import UserError
from ..configs.spans import spans_for
from . import noise
from .dataset import Dataset
from .rows import UNSCORED, Form, Rows
from .tokens import Tokens


class RunningText:
    """The layout of a dataset of text. Only noise makes use of the form's prefix."""

    def __init__(self, dataset: Dataset, seq_len: int, form: Form) -> None:
        self._dataset, self._seq_len, self._form = dataset, seq_len, form
        self._eos = dataset.manifest.vocabulary.eos_id
        self.width = seq_len  # Tokens of text in a row.
        match form.noise:
            case "masks":
                self.width -= len(form.prefix)
            case "infilling":
                self.width -= len(form.prefix) + 1
            case "spans":
                self._spans = spans_for(seq_len, form.noise_rate)
                self.width = self._spans.text if seq_len > 2 else 0
                if self._spans.number > (sentinels := len(dataset.tokenizer.sentinels)):
                    raise UserError(
                        f"data.seq_len={seq_len} at a noise rate of {form.noise_rate} makes {self._spans.number} "
                        f"spans a row, but the tokenizer has {sentinels} sentinels; lower either"
                    )
        if self.width < 1:
            raise UserError(f"data.seq_len={seq_len} leaves no room for text beside the special tokens; raise it")

    def blank(self, rows: int) -> Rows:
        return Rows.blank(rows, self._eos, self.width)

    def fill(self, rows: Rows, tokens: Tokens, ranges: dict[int, Sequence[tuple[int, int]]]) -> None:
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

    def with_noise(self, text: np.ndarray, keys: np.ndarray, ragged: bool = False) -> Rows:
        """From the targets of filled rows. `ragged` says that some row of the split is partly padding."""
        form, tokenizer, eos = self._form, self._dataset.tokenizer, self._eos
        used = text[:, :1] != UNSCORED

        def framed(prefix: Sequence[int], tokens: np.ndarray, width: int) -> np.ndarray:
            """The prefix, the tokens without their gaps, and eos."""
            whole = np.hstack(
                [np.where(used, np.array(prefix, np.int64), UNSCORED), tokens, np.where(used, eos, UNSCORED)]
            )
            result, present = np.full((len(text), width), UNSCORED), whole != UNSCORED
            result[np.arange(width) < present.sum(axis=1, keepdims=True)] = whole[present]
            return result

        def padded(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
            segments = (tokens != UNSCORED).astype(np.int64) if ragged or form.noise == "infilling" else None
            return np.where(tokens == UNSCORED, eos, tokens), segments

        if form.noise == "masks":
            inputs, targets = noise.mask_tokens(
                text, keys, form.noise_rate, eos, tokenizer.mask_id, tokenizer.vocab_size
            )
            inputs, segments = padded(np.hstack([np.where(used, np.array(form.prefix, np.int64), UNSCORED), inputs]))
            targets = np.pad(targets, [(0, 0), (len(form.prefix), 0)], constant_values=UNSCORED)
            return Rows(inputs, targets, segments, keys=keys)
        if form.noise == "spans":
            sources, targets = noise.corrupt_spans(text, keys, self._spans, np.array(tokenizer.sentinels))
            sources, targets = framed((), sources, self._seq_len), framed((), targets, self._spans.target)
        else:
            sources = noise.infill(text, keys, form.noise_rate, tokenizer.mask_id)
            sources, targets = framed(form.prefix, sources, self._seq_len), framed(form.prefix, text, self._seq_len)
        inputs = np.roll(targets, 1, axis=1)
        inputs[:, 0] = eos if form.start_id is None else form.start_id
        inputs, segments = padded(np.where(targets == UNSCORED, UNSCORED, inputs))
        return Rows(inputs, targets, segments, *padded(sources), keys=keys)
