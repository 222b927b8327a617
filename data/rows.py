"""What a run asks of its rows, and what it gets."""

from typing import NamedTuple

import numpy as np

UNSCORED = -100


class Form(NamedTuple):
    """How a run wants its records as rows. docs/data.md says what each kind of record makes of it."""

    prefix: tuple[int, ...] = ()  # Goes before each text.
    start_id: int | None = None  # An encoder-decoder's first decoder input; by default eos.
    noise: str | None = None  # For text: "masks", "spans" or "infilling".
    noise_rate: float = 0.15
    answer_room: int = 0  # Above 0, a row holds only a prompt, and leaves this many tokens free.
    image_size: int | None = None
    channels: int = 3
    augment: tuple[str, ...] = ()  # Of "crop", "shift" and "flip". Only for training.


AS_STORED = Form()


class Rows(NamedTuple):
    """Arrays of int64, but for the images. A field is None in all rows of a split or in none.

    Segments are numbered from 1 within a row. Padding is segment 0, with eos as input and UNSCORED as target.
    """

    inputs: np.ndarray  # (rows, width), like `segments`.
    targets: np.ndarray  # The same, or (rows, 1) beside images.
    segments: np.ndarray | None = None
    sources: np.ndarray | None = None  # (rows, source width), like `source_segments`.
    source_segments: np.ndarray | None = None
    images: np.ndarray | None = None  # uint8 (rows, channels, size, size).
    keys: np.ndarray | None = None  # (rows,): under noise or `answer_room`, a seed for each row, below 2^63.

    @staticmethod
    def blank(rows: int, eos_id: int, seq_len: int, source_len: int | None = None, segments: bool = False) -> "Rows":
        """Nothing but padding."""
        fills = [(seq_len, eos_id), (seq_len, UNSCORED)]
        if segments or source_len:
            fills += [(seq_len, 0)]
        if source_len:
            fills += [(source_len, eos_id), (source_len, 0)]
        return Rows(*(np.full((rows, width), fill, np.int64) for width, fill in fills))
