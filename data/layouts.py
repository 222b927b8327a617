"""Rows that hold whole records: for each kind, how much room a record takes, and what it puts there."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from ..configs import UserError
from . import frames, images
from .dataset import Dataset
from .packing import Packed, Packing
from .rows import UNSCORED, Form, Rows

Segment = tuple[np.ndarray, np.ndarray | int]  # Inputs and targets.


class Layout(ABC):
    leaves_out = True  # Whether a record can be too long.

    def __init__(self, dataset: Dataset, widths: tuple[int, ...], form: Form) -> None:
        """`widths` are those of a row's sides, of which the last is `seq_len`."""
        self.widths, self._form, self._kind = widths, form, dataset.kind
        self._eos = dataset.manifest.vocabulary.eos_id
        # A tokenizer's own template writes whatever goes first.
        self._prefix = np.array(() if dataset.manifest.template == "tokenizer" else form.prefix, np.int64)

    def packing(self, dataset: Dataset, split: str) -> Packing:
        lengths, counts = dataset.catalogs[split].table
        return Packing(self.room(lengths), counts, self.widths)

    @abstractmethod
    def room(self, lengths: np.ndarray) -> np.ndarray:
        """From rows of a catalog's table, the tokens that such a record takes of each side."""

    def blank(self, rows: int) -> Rows:
        return Rows.blank(rows, self._eos, *reversed(self.widths), segments=True)

    @abstractmethod
    def fill(
        self, rows: Rows, dataset: Dataset, split: str, places: np.ndarray, held: Packed, keys: np.ndarray
    ) -> None:
        """`places`, which never fall, say in which of the `rows` each record goes. There is a key for each row."""


class Pairs(Layout):
    def room(self, lengths: np.ndarray) -> np.ndarray:
        return lengths + len(self._prefix)

    def fill(
        self, rows: Rows, dataset: Dataset, split: str, places: np.ndarray, held: Packed, keys: np.ndarray
    ) -> None:
        assert rows.segments is not None and rows.sources is not None and rows.source_segments is not None
        stored = held.lengths - len(self._prefix)
        starts = dataset.catalogs[split].locate(held.number)[:, 0]
        read = dataset.splits[split].read(zip(starts.tolist(), stored.sum(axis=1).tolist(), strict=True))
        if len(self._prefix):
            firsts = np.repeat(stored.cumsum() - stored.ravel(), len(self._prefix))
            read = np.insert(read.astype(np.int64), firsts, np.tile(self._prefix, stored.size))
        side_of_token = np.repeat(np.tile([0, 1], len(places)), held.lengths.ravel())
        for side, (ids, segments) in enumerate([(rows.sources, rows.source_segments), (rows.targets, rows.segments)]):
            lengths, chosen = held.lengths[:, side], np.flatnonzero(side_of_token == side)
            filled = np.arange(ids.shape[1]) < np.bincount(places, lengths, len(ids))[:, None]
            ids[filled], segments[filled] = read[chosen], np.repeat(held.segment, lengths)
            if side:
                inputs = read[chosen - 1].astype(np.int64)  # A target comes after its source's eos.
                if self._form.start_id is not None:
                    inputs[lengths.cumsum() - lengths] = self._form.start_id
                rows.inputs[filled] = inputs


class Segments(Layout):
    """Rows of one side, in which the segments of the records follow one another."""

    @abstractmethod
    def _segments(self, *fields: np.ndarray) -> Iterator[Segment]: ...

    def fill(
        self, rows: Rows, dataset: Dataset, split: str, places: np.ndarray, held: Packed, keys: np.ndarray
    ) -> None:
        assert rows.segments is not None
        row = end = number = -1
        for place, fields in zip(places.tolist(), dataset.fields(split, held.number), strict=True):
            if place != row:
                row, end, number = place, 0, 0
            for inputs, targets in self._segments(*fields):
                at, end, number = (row, slice(end, end + len(inputs))), end + len(inputs), number + 1
                rows.inputs[at], rows.targets[at], rows.segments[at] = inputs, targets, number


class Answers(Segments):
    """Chats and preferences: a segment for each answer, with the prompt before it."""

    def room(self, lengths: np.ndarray) -> np.ndarray:
        return (len(self._prefix) + lengths[:, :1] + lengths[:, 1:]).sum(axis=1, keepdims=True)

    def _segments(self, *fields: np.ndarray) -> Iterator[Segment]:
        for answer in fields[1:]:
            marked = np.concatenate([~self._prefix, fields[0], answer])
            yield frames.unmarked(marked), np.append(np.where(marked < 0, UNSCORED, marked)[1:], UNSCORED)


class Prompts(Segments):
    def room(self, lengths: np.ndarray) -> np.ndarray:
        length, (width,) = len(self._prefix) + lengths[:, :1], self.widths
        return np.where((length > 0) & (length <= width - self._form.answer_room), width, width + 1)

    def _segments(self, *fields: np.ndarray) -> Iterator[Segment]:
        yield np.concatenate([self._prefix, frames.unmarked(fields[0])]), UNSCORED


class Tags(Segments):
    def room(self, lengths: np.ndarray) -> np.ndarray:
        return len(self._prefix) + lengths[:, :1]

    def _segments(self, *fields: np.ndarray) -> Iterator[Segment]:
        yield (
            np.concatenate([self._prefix, fields[0]]),
            np.concatenate([np.full_like(self._prefix, UNSCORED), fields[1]]),
        )


class Labels(Segments):
    leaves_out = False

    def room(self, lengths: np.ndarray) -> np.ndarray:
        return np.minimum(len(self._prefix) + lengths[:, :1], self.widths)

    def _segments(self, *fields: np.ndarray) -> Iterator[Segment]:
        inputs = _cut_to_fit(self._prefix, fields[0], self.widths[0])
        targets = np.full(len(inputs), UNSCORED)
        targets[0] = fields[1][0]
        yield inputs, targets


class Images(Layout):
    """One image a row, with its class or its caption."""

    leaves_out = False

    def room(self, lengths: np.ndarray) -> np.ndarray:
        return np.full_like(lengths, self.widths[0])

    def blank(self, rows: int) -> Rows:
        if not (size := self._form.image_size):
            raise UserError(f"a dataset of {self._kind} needs a model that takes images")
        width, fill = (self.widths[0], self._eos) if self._kind == "captions" else (1, 0)
        pixels = np.zeros((rows, self._form.channels, size, size), np.uint8)
        return Rows(np.full((rows, width), fill), np.full((rows, 1), UNSCORED), images=pixels)

    def fill(
        self, rows: Rows, dataset: Dataset, split: str, places: np.ndarray, held: Packed, keys: np.ndarray
    ) -> None:
        assert rows.images is not None
        records = dataset.fields(split, held.number)
        augment, (_, channels, size, _) = self._form.augment if split == "train" else (), rows.images.shape
        rows.images[places] = images.views([image for image, _ in records], size, channels, augment, keys[places])
        for place, (_, about) in zip(places.tolist(), records, strict=True):
            if self._kind == "captions":
                caption = _cut_to_fit(self._prefix, about, self.widths[0])
                rows.inputs[place, : len(caption)], rows.targets[place] = caption, len(caption) - 1
            else:
                rows.targets[place] = about


def _cut_to_fit(prefix: np.ndarray, text: np.ndarray, width: int) -> np.ndarray:
    """The eos that ends the text stays."""
    whole = np.concatenate([prefix, text])
    return whole if len(whole) <= width else np.append(whole[: width - 1], text[-1])


LAYOUTS: dict[str, type[Layout]] = {
    "pairs": Pairs,
    "chats": Answers,
    "preferences": Answers,
    "prompts": Prompts,
    "labels": Labels,
    "tags": Tags,
    "images": Images,
    "captions": Images,
}
