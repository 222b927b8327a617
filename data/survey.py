"""Passes over the input before any shard is written: all of it, or an even sample."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from .inputs import InputFile
from .pieces import Piece, Reading
from .progress import show_progress
from .readers import in_chunks, read_file
from .records import records
from .workers import Workers

T = TypeVar("T")

SAMPLE = 128 * 2**20  # Bytes of text in a sample.
SURVEY = 1024 * 2**20  # Bytes of text that are read to choose them.


class Census(NamedTuple):
    records: int
    labels: set[str]
    has_messages: bool

    @property
    def classes(self) -> tuple[str, ...]:
        """Numbers in their order, and then names in theirs."""
        return tuple(sorted(self.labels, key=lambda n: (int(n) if re.fullmatch(r"[-+]?\d+", n) else math.inf, n)))


def take_census(files: list[InputFile], reading: Reading, workers: int) -> Census:
    """Of records that are stored in frames."""

    def count(chunk: list[Piece]) -> Census:
        found = [record for _, record in records(chunk, reading, lambda record: record) if record]
        labels = {label for record in found for label in record.labels}
        return Census(len(found), labels, any(isinstance(record.prompt, list) for record in found))

    total, labels, has_messages = 0, set(), False
    for part in survey(files, reading, workers, count, "counting the records"):
        total, has_messages = total + part.records, has_messages or part.has_messages
        labels |= part.labels
    return Census(total, labels, has_messages)


def survey(
    files: list[InputFile],
    reading: Reading,
    workers: int,
    look: Callable[[list[Piece]], T],
    what: str,
    sample: bool = False,
) -> Iterator[T]:
    """What `look` finds in each chunk. It is not shown the images."""
    total = sum(file.text_size for file in files) + 1
    read_share = SURVEY / total if sample and total > SURVEY else math.inf
    kept_share = SAMPLE / min(total, SURVEY) if sample else 1
    to_read = round(sum(file.size for file in files) * min(read_share, 1))
    with Workers(workers, look) as pool, show_progress(what, to_read) as advance:
        chunks = enumerate(in_chunks(_heads(files, reading._replace(with_images=False), read_share, advance)))
        yield from pool.map(c for n, c in chunks if math.ceil((n + 1) * kept_share) > math.ceil(n * kept_share))


def _heads(files: list[InputFile], reading: Reading, share: float, advance: Callable[[int], None]) -> Iterator[Piece]:
    """The first `share` of each file. Where that is less than a piece, a piece of every few files."""
    credit = 0.0
    for file in files:
        credit += (file.text_size + 1) * share
        if credit > 0:
            for piece in read_file(file, reading, advance):
                yield piece
                if (credit := credit - len(piece.data)) <= 0:
                    break
