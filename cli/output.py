"""Results on standard output: a two-column table for people, or one JSON object."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import typer

from ..configs.jsontext import to_json

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def emit(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(to_json(result))
        return
    rows = list(_rows(result, ""))
    width = max((len(name) for name, _ in rows), default=0)
    for name, value in rows:
        print(f"{name:<{width}}  {value}".rstrip())


def print_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """The first row's keys head the columns."""
    rows = list(rows)
    cells = [list(rows[0]), *([_text(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def in_line(text: str) -> str:
    """With tabs, line ends and a terminal's commands escaped, so that a user's text stays in its cell."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found[0])[1:-1], text)


def _rows(result: Mapping[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    for name, value in result.items():
        if isinstance(value, Mapping):
            yield indent + name, ""
            yield from _rows(value, indent + "  ")
        elif value is not None:
            yield indent + name, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(in_line(_text(item)) for item in value)
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)
