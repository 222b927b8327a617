"""Reading JSON: one record a line, one array of records, or indented records one after another."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ..configs import UserError
from .fields import BadRecord, Wanted, to_utf8
from .pieces import CHUNK, LONGEST_RECORD, Piece, too_long

# An array, or an object whose first line is left open.
_NOT_LINES = re.compile(rb"\s*(\[|\{([^\r\n]*[,\[{])?[ \t]*[\r\n])")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_parse_json = json.JSONDecoder(strict=False).raw_decode


def read_json(blocks: Iterator[bytes], path: str, wanted: Wanted) -> Iterator[Piece]:
    head = next(blocks, b"")
    blocks = itertools.chain([head], blocks)
    if _NOT_LINES.match(head):
        return _read_values(_Text(blocks, path), path, wanted)
    return _read_lines(blocks, path)


def _read_lines(blocks: Iterator[bytes], path: str) -> Iterator[Piece]:
    line, unfinished = 1, []
    for block in blocks:
        # A CR that ends the block may be half of a CR LF.
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if end:
            data = b"".join([*unfinished, block[:end]])
            yield Piece("lines", data, path, line)
            line += data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
            unfinished = []
        unfinished.append(block[end:])
        if sum(map(len, unfinished)) > LONGEST_RECORD:
            raise too_long(path, line)
    yield Piece("lines", b"".join(unfinished), path, line)


class _Text:
    """A window that moves over a JSON text of any size."""

    def __init__(self, blocks: Iterator[bytes], path: str) -> None:
        self._blocks = codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        self._path, self._text, self._at = path, "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not between records, or "" at the end."""
        while True:
            self.skip(_BETWEEN_RECORDS.match(self._text, self._at).end() - self._at)  # pyright: ignore
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def skip(self, characters: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def value(self) -> Any:
        while True:
            try:
                value, end = _parse_json(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_off and self._extend()):
                    raise UserError(f"{self._path}, line {line}: invalid JSON: {error.msg}") from None
            except (RecursionError, ValueError):
                raise UserError(f"{self._path}, line {self.line}: the JSON is nested too deeply") from None
            else:
                self.skip(end - self._at)
                return value

    def _extend(self) -> bool:
        """Double what is in view, so that a long record is parsed only a few times."""
        rest = self._text[self._at :]
        if len(rest) > LONGEST_RECORD:
            raise too_long(self._path, self.line)
        more = list(itertools.islice(self._blocks, len(rest) // CHUNK + 1))
        self._text, self._at = "".join([rest, *more]), 0
        return bool(more)


def _read_values(text: _Text, path: str, wanted: Wanted) -> Iterator[Piece]:
    in_array = False
    while character := text.peek():
        if character == "[]"[in_array]:
            in_array = not in_array
            text.skip(1)
            continue
        piece, record = Piece("text", b"", path, text.line), text.value()
        try:
            bare = in_array and isinstance(record, str) and wanted.kind == "text"
            yield piece._replace(data=to_utf8(record) if bare else wanted.take(record))
        except BadRecord as cause:
            yield piece.bad(str(cause))
    if in_array:
        raise UserError(f"{path}, line {text.line}: the file ends inside its array, so it may be truncated")
