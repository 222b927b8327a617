"""The currency between readers and workers: pieces of input, and the documents that they hold.

A reader does as little as it can, because one file has one reader. Parsing JSON lines and checking
UTF-8 are left to the workers, of which there are many.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ..configs import UserError
from .manifest import FIELDS

CHUNK = 2**20  # Bytes handed to a worker at a time.
LONGEST_WHOLE = 4 * 2**20  # A longer document is cut up, and encoded by several workers.
LONGEST_RECORD = 128 * 2**20  # Of formats whose records must be parsed whole.
SEPARATOR = b"\xff"  # Between the fields of a record. UTF-8 never has this byte.

# Where a long document is cut, best first: between two words, at a line's start, between two characters.
_CUTS = [
    re.compile(rb"(?s).*%s" % boundary)
    for boundary in (rb"[A-Za-z](?= [A-Za-z])", rb"\S\r?\n(?=\S)", rb"(?<=.)(?=[^\x80-\xbf])", rb"")
]
_END_OF_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")
_parse_json = json.JSONDecoder(strict=False).decode


class Reading(NamedTuple):
    """The user's choices about reading, and what follows from them."""

    text_key: str | None = None
    format: str | None = None
    encoding: str | None = None
    skip_bad_records: bool = False
    kind: str = "text"
    as_bytes: bool = False  # Then a plain text may start and end inside a character, as after `head -c`.

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of the fields to read."""
        return (self.text_key,) if self.text_key else FIELDS[self.kind]


class Piece(NamedTuple):
    """`data` is a record's fields as UTF-8 `text`, whole `lines`, uint32 `ids`, or why a record is `bad`."""

    kind: Literal["text", "lines", "ids", "bad"]
    data: bytes
    path: str
    line: int  # At which `data` starts.
    unit: str = "line"
    before: bytes = b""  # If this continues a document, the character before it.
    ends: bool = True  # Whether the document ends here.

    def bad(self, cause: str, lines_in: int = 0) -> "Piece":
        return self._replace(kind="bad", data=cause.encode(errors="replace"), line=self.line + lines_in)

    @property
    def complaint(self) -> str:
        return f"{self.path}, {self.unit} {self.line}: {self.data.decode()}"


class BadRecord(Exception):
    """The message is the cause."""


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


def find_key(names: Sequence[str], key: str) -> int | None:
    """Which name is `key`: exactly, or else the only one that is but for letter case and spaces around it."""
    if key in names:
        return names.index(key)
    alike = [number for number, name in enumerate(names) if name.strip().casefold() == key.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def no_such_field(names: Sequence[str], keys: Sequence[str]) -> str:
    key = next((key for key in keys if find_key(names, key) is None), keys[0])
    shown = ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
    advice = (
        f"All records of a dataset are of one kind, and these need {' and '.join(map(repr, keys))}"
        if len(keys) > 1
        else "Pairs need text in 'source' and 'target', in every input. Name any other text's field with --text-key"
    )
    return f"there is no field {key!r}; the fields are {shown or 'none'}. {advice}"


def record_text(record: Any, keys: Sequence[str]) -> bytes:
    """The fields of a parsed JSON record."""
    if not isinstance(record, dict):
        raise BadRecord(f'a record must be an object such as {{"{keys[0]}": ...}}, not {_excerpt(record)}')
    fields = []
    for key in keys:
        if key not in record:
            names = list(record)
            if (number := find_key(names, key)) is None:
                raise BadRecord(no_such_field(names, keys))
            key = names[number]
        if not isinstance(text := record[key], str):
            raise BadRecord(f"the field {key!r} must be a string, not {_excerpt(text)}")
        fields.append(to_utf8(text))
    return SEPARATOR.join(fields)


def line_text(line: bytes, keys: Sequence[str]) -> bytes:
    """The fields of a JSON record."""
    try:
        # Files that were joined with `cat` have byte-order marks in the middle.
        return record_text(_parse_json(line.decode().removeprefix("\ufeff")), keys)
    except UnicodeDecodeError as error:
        raise BadRecord(not_utf8(line[error.start])) from None
    except json.JSONDecodeError as error:
        raise BadRecord(f"invalid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise BadRecord("its JSON is nested too deeply or has a number of thousands of digits") from None


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        if 0xDC80 <= code <= 0xDCFF:  # How `surrogateescape` keeps an undecodable byte.
            raise BadRecord(not_utf8(code - 0xDC00)) from None
        raise BadRecord(f"the text has half of a surrogate pair, U+{code:X}, which is not a character") from None


def not_utf8(byte: int) -> str:
    return (
        f"the byte 0x{byte:02X} is not UTF-8. If this is text in another encoding, "
        "name it with --encoding (Western Windows: cp1252)"
    )


def _excerpt(value: Any) -> str:
    return {dict: "an object", list: "an array"}.get(type(value)) or json.dumps(value)[:40]


def documents(chunk: Iterable[Piece], reading: Reading) -> Iterator[Piece]:
    """The chunk as checked `text` and `ids` of bounded size, and as `bad` records if those may be skipped."""
    keys = reading.keys
    for piece in chunk:
        for parsed in _parse_lines(piece, keys) if piece.kind == "lines" else [_check(piece, reading)]:
            if parsed.kind == "bad" and not reading.skip_bad_records:
                raise UserError(
                    f"{parsed.complaint}\nFix it, or pass --skip-bad-records, and run the command again; "
                    "finished shards are kept."
                )
            if len(parsed.data) > LONGEST_WHOLE and len(keys) == 1:
                yield from cut_text([parsed.data], parsed)
            else:
                yield parsed


def _parse_lines(piece: Piece, keys: Sequence[str]) -> Iterator[Piece]:
    for number, line in enumerate(piece.data.splitlines(), piece.line):
        try:
            yield Piece("text", line_text(line, keys), piece.path, number)
        except BadRecord as cause:
            if line.decode(errors="replace").replace("\ufeff", "").strip():
                yield piece.bad(str(cause), number - piece.line)


def _check(piece: Piece, reading: Reading) -> Piece:
    if piece.kind != "text":
        return piece
    ragged = reading.as_bytes and reading.kind == "text" and piece.unit == "line"
    for text in piece.data.split(SEPARATOR, len(reading.keys) - 1):
        if ragged and not piece.before:
            text = _END_OF_A_CHARACTER.sub(b"", text, count=1)
        try:
            codecs.utf_8_decode(text, "strict", not (ragged and piece.ends))
        except UnicodeDecodeError as error:
            lines_in = text.count(b"\n", 0, error.start) if piece.unit == "line" else 0
            return piece.bad(not_utf8(text[error.start]), lines_in)
    return piece
