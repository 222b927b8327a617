"""Reading tables, in which one column holds the text: CSV, TSV and Parquet."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from ..configs import UserError
from .pieces import CHUNK, LONGEST_RECORD, BadRecord, Piece, find_key, no_such_field, to_utf8, too_long

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # How far down the header may be.


class _Header(NamedTuple):
    lines: int  # Up to and including it.
    delimiter: str
    names: list[str]
    column: int


def read_csv(blocks: Iterator[bytes], path: str, key: str, usual_delimiter: str) -> Iterator[Piece]:
    """`key` names a column of the header, or is a column's number in a file that has no header."""
    csv.field_size_limit(LONGEST_RECORD)
    lines = _lines(blocks, path)
    head = list(itertools.islice(lines, 1000))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, path, key, usual_delimiter)
    dialect = _dialect(head[header.lines :], header.delimiter)
    rows = csv.reader(itertools.chain(head[header.lines :], lines), **dialect)
    while True:
        line = header.lines + rows.line_num + 1
        try:
            row = next(rows, None)
            if row is None:
                return
            if any(map(str.strip, row)) and (row != header.names or len(row) == 1 or not header.lines):
                yield Piece("text", _cell(row, header), path, line)
        except csv.Error as error:
            cause = f"the row's quotation marks do not pair up ({error})"
            yield Piece("text", b"", path, line).bad(cause)
        except BadRecord as cause:
            yield Piece("text", b"", path, line).bad(str(cause))


def _lines(blocks: Iterator[bytes], path: str) -> Iterator[str]:
    rest, count = [b""], 1
    for block in blocks:
        rest.append(block)
        if b"\n" in block or b"\r" in block:
            *whole, last = b"".join(rest).splitlines(keepends=True)
            rest, count = [last], count + len(whole)
            yield from (line.decode(errors="surrogateescape") for line in whole)
        elif len(rest) * CHUNK > LONGEST_RECORD:
            raise too_long(path, count)
    yield from (line.decode(errors="surrogateescape") for line in b"".join(rest).splitlines(keepends=True))


def _find_header(head: list[str], path: str, key: str, usual_delimiter: str) -> _Header:
    """The first line that names the column, under whichever delimiter gives it the most columns."""
    widest: list[str] = []
    for number, line in enumerate(head[:_TITLE_LINES]):
        splits = {d: next(csv.reader([line], delimiter=d), []) for d in usual_delimiter + _DELIMITERS}
        found = [
            _Header(number + 1, delimiter, names, column)
            for delimiter, names in splits.items()
            if (column := find_key(names, key)) is not None
        ]
        if found:
            header = max(found, key=lambda header: len(header.names))
            if header.names.count(header.names[header.column]) > 1:
                raise UserError(f"{path}, line {number + 1}: two columns are named {key!r}; rename one")
            return header
        if len(widest) < 2:
            widest = max([widest, *splits.values()], key=len)
    if key.isdecimal() and int(key) > 0:
        first = next(row for row in csv.reader(head, delimiter=usual_delimiter) if row)
        return _Header(0, usual_delimiter, first, int(key) - 1)
    raise UserError(f"{path}: {no_such_field(widest, key)}, or if there is no header, its number (--text-key 1)")


def _dialect(lines: list[str], delimiter: str) -> dict[str, Any]:
    """Spreadsheets quote fields. Programs often write TSV with no quoting, and then quotes are text."""
    quoted = {"delimiter": delimiter, "strict": True}
    if delimiter != "\t":
        return quoted
    try:
        list(csv.reader(lines, **quoted))
    except csv.Error as error:
        if "end of data" not in str(error) or len(lines) < 1000 - _TITLE_LINES:
            return quoted | {"quoting": csv.QUOTE_NONE}
    return quoted


def _cell(row: list[str], header: _Header) -> bytes:
    names = header.names
    named = max([header.column, *(number for number, name in enumerate(names) if name.strip())]) + 1
    if len(row) < named or any(map(str.strip, row[len(names) :])):
        raise BadRecord(
            f"the row has {len(row)} fields instead of {named}; text that holds {header.delimiter!r} "
            "or a line break must be in double quotes"
        )
    return to_utf8(row[header.column])


def read_parquet(stream: BinaryIO, path: str, key: str) -> Iterator[Piece]:
    import pyarrow

    try:
        for row, text in enumerate(_parquet_column(stream, path, key), 1):
            piece = Piece("text", text or b"", path, row, "row")
            yield piece.bad(f"the field {key!r} must be a string, not null") if text is None else piece
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as Parquet: {error}") from None


def _parquet_column(stream: BinaryIO, path: str, key: str) -> Iterable[bytes | None]:
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False)
    if (number := find_key(table.schema_arrow.names, key)) is None:
        raise UserError(f"{path}: {no_such_field(table.schema_arrow.names, key)}")
    field = table.schema_arrow.field(number)
    kind = field.type.value_type if pyarrow.types.is_dictionary(field.type) else field.type
    if str(kind) not in ("string", "large_string", "string_view", "binary", "large_binary"):
        raise UserError(f"{path}: the field {key!r} must hold strings, not {kind}")
    for batch in table.iter_batches(batch_size=128, columns=[field.name], use_threads=False):
        yield from batch.column(0).cast(kind).cast(pyarrow.large_binary()).to_pylist()
