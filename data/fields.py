"""Finding the fields of a record by their names, and handing them on as bytes."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .manifest import PLAIN

SEPARATOR = b"\xff"  # Between the fields of text and pairs. UTF-8 never has this byte.

# The names that each kind's fields may have in an input. Of the kinds that fit a record, the first is taken.
SHAPES = {
    "pairs": [("source", "target")],
    "preferences": [("prompt", "chosen", "rejected")],
    "chats": [("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")],
    "tags": [("tokens", "tags"), ("tokens", "ner_tags"), ("tokens", "labels")],
    "captions": [("image", "caption"), ("image", "text")],
    "images": [("image", "label"), ("img", "label")],
    "labels": [("text", "label"), ("sentence", "label")],
    "text": [("text",)],
    "prompts": [("prompt",), ("messages",), ("conversations",)],
}
_OPTIONAL = {"instruction": ("input", "system"), "conversations": ("system",), "prompt": ("system",)}
_parse_json = json.JSONDecoder(strict=False).decode


class BadRecord(Exception):
    """The message is the cause."""


class Wanted(NamedTuple):
    """The fields to take from each record: those of the first shape that it has."""

    kind: str
    shapes: list[tuple[str, ...]]

    def columns(self, names: Sequence[str]) -> dict[str, int]:
        """Which of the names each key is. Empty if they fit no shape."""
        for shape in self.shapes:
            optional = () if self.kind in PLAIN else _OPTIONAL.get(shape[0], ())
            found = {key: column for key in shape + optional if (column := _find_key(names, key)) is not None}
            if all(key in found for key in shape):
                return found
        return {}

    def missing(self, names: Sequence[str]) -> str:
        """Why the names fit no shape."""
        keys = max(self.shapes, key=lambda shape: sum(_find_key(names, key) is not None for key in shape))
        key = next((key for key in keys if _find_key(names, key) is None), keys[0])
        shown = ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
        advice = (
            f"All records of a dataset are of one kind, and these need {' and '.join(map(repr, keys))}"
            if self.kind != "text"
            else "Pairs need text in 'source' and 'target', in every input, and docs/data.md lists the fields of other "
            "records. Name a label's field with --label-key, and any other text's with --text-key"
        )
        return f"there is no field {key!r}; the fields are {shown or 'none'}. {advice}"

    def join(self, fields: dict[str, Any]) -> bytes:
        """Text and pairs as their UTF-8, and any other record as JSON."""
        if self.kind not in PLAIN:
            return to_utf8(json.dumps(fields, ensure_ascii=False, default=_as_text))
        return SEPARATOR.join([to_utf8(string(text, key)) for key, text in fields.items()])

    def take(self, record: Any) -> bytes:
        """The fields of a parsed record, joined."""
        if not isinstance(record, dict):
            raise BadRecord(f'a record must be an object such as {{"{self.shapes[0][0]}": ...}}, not {excerpt(record)}')
        if self.kind == "text" and isinstance(text := record.get(self.shapes[0][0]), str):  # Most records of all.
            return to_utf8(text)
        names = list(record)
        if not (columns := self.columns(names)):
            raise BadRecord(self.missing(names))
        return self.join({key: record[names[column]] for key, column in columns.items()})


def _find_key(names: Sequence[str], key: str) -> int | None:
    """Which name is `key`: exactly, or else the only one that is but for letter case and spaces around it."""
    if key in names:
        return names.index(key)
    alike = [number for number, name in enumerate(names) if name.strip().casefold() == key.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def parse_json(data: bytes) -> Any:
    try:
        # Files that were joined with `cat` have byte-order marks in the middle.
        return _parse_json(data.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        raise BadRecord(not_utf8(data[error.start])) from None
    except json.JSONDecodeError as error:
        raise BadRecord(f"invalid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise BadRecord("its JSON is nested too deeply or has a number of thousands of digits") from None


def string(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"the field {key!r} must be a string, not {excerpt(value)}")
    return value


def _as_text(value: Any) -> str:
    """For what Parquet has and JSON has not."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def excerpt(value: Any) -> str:
    return {dict: "an object", list: "an array"}.get(type(value)) or json.dumps(value)[:40]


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
