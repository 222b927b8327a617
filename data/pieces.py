"""The currency between readers and workers: pieces of input, and the documents that they hold.

A reader does as little as it can, because one file has one reader. Parsing JSON lines and checking
UTF-8 are left to the workers, of which there are many.
"""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from ..configs import UserError
from .fields import SEPARATOR, SHAPES, BadRecord, Wanted, not_utf8, parse_json

CHUNK = 2**20  # Bytes handed to a worker at a time.
LONGEST_WHOLE = 4 * 2**20  # A longer document is cut up, and encoded by several workers.
LONGEST_RECORD = 128 * 2**20  # Of formats whose records must be parsed whole.

# Where a long document is cut, best first: between two words, at a line's start, between two characters.
_CUTS = [
    re.compile(rb"(?s).*%s" % boundary)
    for boundary in (rb"[A-Za-z](?= [A-Za-z])", rb"\S\r?\n(?=\S)", rb"(?<=.)(?=[^\x80-\xbf])", rb"")
]
_END_OF_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")


class Reading(NamedTuple):
    """The user's choices about reading, and what follows from them."""

    text_key: str | None = None
    format: str | None = None
    encoding: str | None = None
    skip_bad_records: bool = False
    kind: str = "text"
    as_bytes: bool = False  # Then a plain text may start and end inside a character, as after `head -c`.
    label_key: str | None = None
    labels: Sequence[str] = ()  # The classes of all the inputs, by id.
    has_messages: bool = False  # Whether any record needs a chat template.
    with_images: bool = True  # Otherwise each is empty.

    @property
    def wanted(self) -> Wanted:
        """A key that the user named takes the place of a record's first field, or of its label."""
        first = self.text_key if self.kind in ("text", "labels", "tags") else None
        shapes = [
            (first or shape[0], *([self.label_key] if self.label_key else shape[1:])) for shape in SHAPES[self.kind]
        ]
        return Wanted(self.kind, shapes)


class Piece(NamedTuple):
    """`data` is a record's joined fields as `text`, whole `lines`, uint32 `ids`, or why a record is `bad`."""

    kind: Literal["text", "lines", "ids", "bad"]
    data: bytes
    path: str
    line: int  # At which `data` starts.
    unit: str = "line"
    before: bytes = b""  # If this continues a document, the character before it.
    ends: bool = True  # Whether the document ends here.
    image: bytes | None = None  # The file, if the record has one.

    @property
    def size(self) -> int:
        return len(self.data) + len(self.image or b"")

    def bad(self, cause: str, lines_in: int = 0) -> "Piece":
        return self._replace(kind="bad", data=cause.encode(errors="replace"), line=self.line + lines_in)

    @property
    def complaint(self) -> str:
        place = f", {self.unit} {self.line}" if self.unit else ""
        return f"{self.path}{place}: {self.data.decode()}"


def too_long(path: str, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: a record is longer than {LONGEST_RECORD >> 20} MiB or never ends; "
        "a document of that size can be given as a plain text file"
    )


def cut_text(blocks: Iterable[bytes], start: Piece) -> Iterator[Piece]:
    """One document, from its bytes in any division, as pieces of bounded size."""
    rest = bytearray()
    for block in blocks:
        rest += block
        while len(rest) > LONGEST_WHOLE:
            window = bytes(rest[:CHUNK])
            at = next(found for cut in _CUTS if (found := cut.match(window))).end()
            yield start._replace(data=window[:at], ends=False)
            before = window[max(at - 4, 0) : at].decode(errors="ignore")[-1:].encode() or b"\n"
            lines = window.count(b"\n", 0, at) if start.unit == "line" else 0
            start = start._replace(before=before, line=start.line + lines)
            del rest[:at]
    yield start._replace(data=bytes(rest))


def documents(chunk: Iterable[Piece], reading: Reading) -> Iterator[Piece]:
    """The chunk as checked `text` and `ids` of bounded size, and as `bad` records if those may be skipped."""
    wanted = reading.wanted
    for piece in chunk:
        for parsed in _parse_lines(piece, wanted) if piece.kind == "lines" else [_check(piece, reading)]:
            if parsed.kind == "bad":
                refuse(parsed, reading)
            if len(parsed.data) > LONGEST_WHOLE and reading.kind == "text":
                yield from cut_text([parsed.data], parsed)
            else:
                yield parsed


def refuse(bad: Piece, reading: Reading) -> None:
    """Unless bad records may be skipped."""
    if not reading.skip_bad_records:
        raise UserError(
            f"{bad.complaint}\nFix it, or pass --skip-bad-records, and run the command again; finished shards are kept."
        )


def _parse_lines(piece: Piece, wanted: Wanted) -> Iterator[Piece]:
    for number, line in enumerate(piece.data.splitlines(), piece.line):
        try:
            yield Piece("text", wanted.take(parse_json(line)), piece.path, number)
        except BadRecord as cause:
            if line.decode(errors="replace").replace("\ufeff", "").strip():
                yield piece.bad(str(cause), number - piece.line)


def _check(piece: Piece, reading: Reading) -> Piece:
    if piece.kind != "text":
        return piece
    ragged = reading.as_bytes and reading.kind == "text" and piece.unit == "line"
    for text in piece.data.split(SEPARATOR, int(reading.kind == "pairs")):
        if ragged and not piece.before:
            text = _END_OF_A_CHARACTER.sub(b"", text, count=1)
        try:
            codecs.utf_8_decode(text, "strict", not (ragged and piece.ends))
        except UnicodeDecodeError as error:
            lines_in = text.count(b"\n", 0, error.start) if piece.unit == "line" else 0
            return piece.bad(not_utf8(text[error.start]), lines_in)
    return piece
