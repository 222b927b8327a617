"""The noise of BERT, T5 and BART. A row's is a function of its key, and all rows are done at once.

Each function takes `text` of shape (rows, width), in which UNSCORED pads a row that is not full.
"""

import math

import numpy as np

from ..configs.spans import MEAN_SPAN, Spans
from .order import uniform
from .rows import UNSCORED

_POISSON = np.cumsum([MEAN_SPAN**k / math.factorial(k) for k in range(24)]) / math.e**MEAN_SPAN


def mask_tokens(
    text: np.ndarray, keys: np.ndarray, rate: float, eos_id: int, mask_id: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. Of the chosen tokens 80% become the mask, 10% any token, and 10% stay."""
    ordinary = (text != UNSCORED) & (text != eos_id)
    chosen = _choose(keys, "masks", ordinary, _share(ordinary.sum(axis=1, keepdims=True), rate))
    fate = uniform(keys, "fates", text.shape[1])
    replaced = np.where(fate < 0.8, mask_id, (uniform(keys, "tokens", text.shape[1]) * vocab_size).astype(np.int64))
    return np.where(chosen & (fate < 0.9), replaced, text), np.where(chosen, text, UNSCORED)


def corrupt_spans(
    text: np.ndarray, keys: np.ndarray, spans: Spans, sentinels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sources with a sentinel for each span, and targets with each span after its sentinel; both with gaps."""
    present = text != UNSCORED
    length = present.sum(axis=1, keepdims=True)
    hidden, count = (-(-length * whole // spans.text) for whole in (spans.hidden, spans.number))
    places = np.arange(spans.text)

    def parts(name: str, total: np.ndarray) -> np.ndarray:
        """For each of `total` tokens, which of `count` runs it is in. The places beyond sort last."""
        starts = _choose(keys, name, (places > 0) & (places < total), count - 1)
        return np.where(places < total, starts.cumsum(axis=1), spans.text)

    # Kept runs get even numbers and hidden ones odd, so that sorting interleaves them.
    runs = np.sort(np.hstack([2 * parts("kept", length - hidden), 2 * parts("hidden", hidden) + 1]))[:, : spans.text]
    inside = present & (runs % 2 == 1)
    first = inside & (np.diff(runs, prepend=-1) != 0)
    marks = np.where(first, sentinels.take(runs // 2, mode="clip"), UNSCORED)
    return np.where(inside, marks, text), _alternate(marks, np.where(inside, text, UNSCORED))


def infill(text: np.ndarray, keys: np.ndarray, rate: float, mask_id: int) -> np.ndarray:
    """Sources, with gaps, in which one mask stands for each span. A span may be empty."""
    length = (text != UNSCORED).sum(axis=1, keepdims=True)
    hidden = np.minimum(_share(length, rate), length)
    kept, places = length - hidden, np.arange(text.shape[1] + 1)
    # Spans are drawn until they cover enough. Their number is bounded so that they stay apart and the row fits.
    ends = np.searchsorted(_POISSON, uniform(keys, "lengths", len(places))).cumsum(axis=1)
    ends = np.where(places + 1 < np.minimum(hidden, kept + 1), np.minimum(ends, hidden), hidden)
    count = (ends < hidden).sum(axis=1, keepdims=True) + (hidden > 0)
    masked = _choose(keys, "places", places <= kept, count)  # Before which kept tokens a span goes.
    skipped = np.take_along_axis(np.pad(ends, [(0, 0), (1, 0)]), masked.cumsum(axis=1), axis=1)
    tokens = np.take_along_axis(text, np.minimum(places + skipped, text.shape[1] - 1), axis=1)
    return _alternate(np.where(masked, mask_id, UNSCORED), np.where(places < kept, tokens, UNSCORED))


def _share(counts: np.ndarray, rate: float) -> np.ndarray:
    return np.maximum(1, np.rint(rate * counts)).astype(np.int64)


def _choose(keys: np.ndarray, name: str, allowed: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """In each row, that many of the allowed places, or all of them if they are fewer."""
    draws = np.where(allowed, uniform(keys, name, allowed.shape[1]), 1)
    bounds = np.take_along_axis(np.sort(draws), np.clip(counts - 1, 0, allowed.shape[1] - 1), axis=1)
    return allowed & (draws <= bounds) & (counts > 0)


def _alternate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack([first, second], axis=2).reshape(len(first), 2 * first.shape[1])
