"""Reading tables, in which each field of a record is a column: CSV, TSV and Parquet."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from ..configs import UserError
from .fields import SEPARATOR, BadRecord, Wanted, parse_json, to_utf8
from .manifest import PICTURED, PLAIN, PROMPTED
from .pieces import CHUNK, LONGEST_RECORD, Piece, too_long

NUMBERED = re.compile(r"column:([1-9]\d{0,5})")  # The key of a column that has no name.
_DELIMITERS = ",;\t|"
_HEAD_LINES = 1000  # From which the dialect is told.
_TITLE_LINES = 20  # How far down the header may be.
_ROLE = re.compile(r"""(["'])(role|from)\1\s*:\s*\1(system|user|human|assistant|gpt|model)\1""")
_STRINGS = {"string", "large_string", "string_view", "binary", "large_binary"}  # Parquet's types.


class _Header(NamedTuple):
    lines: int  # Up to and including it; 0 if the table has none.
    delimiter: str
    names: list[str]
    columns: dict[str, int]  # By key.


def read_csv(blocks: Iterator[bytes], path: str, wanted: Wanted, usual_delimiter: str) -> Iterator[Piece]:
    """A key names a column of the header, or is `column:N` for a file that has no header."""
    csv.field_size_limit(LONGEST_RECORD)
    lines = _lines(blocks, path)
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not any(line.strip() for line in head):
        return
    delimiters = usual_delimiter + _DELIMITERS
    numbered = {key: int(found[1]) - 1 for key in wanted.shapes[0] if (found := NUMBERED.fullmatch(key))}
    header = _without_header(head, delimiters, numbered) if numbered else _find_header(head, path, wanted, delimiters)
    rows = csv.reader(itertools.chain(head[header.lines :], lines), **_dialect(head, header))
    while True:
        piece = Piece("text", b"", path, header.lines + rows.line_num + 1)
        try:
            if (row := next(rows, None)) is None:
                return
            is_empty_document = row == [""] and wanted.kind in PLAIN
            if (_filled(row) or is_empty_document) and not _repeats(row, header):
                cells = _cells(row, header)
                yield piece._replace(data=wanted.join(_with_messages(cells) if wanted.kind in PROMPTED else cells))
        except csv.Error as error:
            yield piece.bad(f"the row's quotation marks do not pair up ({error})")
        except BadRecord as cause:
            yield piece.bad(str(cause))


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


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _find_header(head: list[str], path: str, wanted: Wanted, delimiters: str) -> _Header:
    """The first line that names the columns and has only titles, which are narrower, above it."""
    top = head[:_TITLE_LINES]
    found: _Header | None = None
    for number, line in enumerate(top):
        candidates = [
            _Header(number + 1, delimiter, names, columns)
            for delimiter in delimiters
            if (columns := wanted.columns(names := _split(line, delimiter)))
            and all(_filled(_split(title, delimiter)) < max(_filled(names), 2) for title in top[:number])
        ]
        widest = max(candidates, key=lambda header: (_filled(header.names), len(header.names)), default=None)
        if widest and (not found or _filled(widest.names) > 1):
            found = widest
        # A lone `Text` is a title if a wider header comes next.
        if found and (_filled(found.names) > 1 or (found is not widest and line.strip(delimiters + " \r\n"))):
            break
    if not found:
        names = max((_split(line, d) for line in top[:3] for d in delimiters), key=_filled)
        headerless = ", or with no header its number (column:1)" if wanted.kind in ("text", "labels") else ""
        raise UserError(f"{path}: {wanted.missing(names)}{headerless}")
    for key, column in found.columns.items():
        if found.names.count(found.names[column]) > 1:
            raise UserError(f"{path}, line {found.lines}: two columns are named {key!r}; rename one")
    if len(found.names) == 1:  # Then the header shows no delimiter, and a spreadsheet quotes only its own.
        unused = (d for d in delimiters if all(len(row) < 2 for row in csv.reader(head[found.lines :], delimiter=d)))
        return found._replace(delimiter=next(unused, found.delimiter))
    return found


def _without_header(head: list[str], delimiters: str, columns: dict[str, int]) -> _Header:
    """The delimiter is the first that divides the first rows alike."""
    for delimiter in delimiters:
        rows = list(itertools.islice(filter(_filled, csv.reader(head, delimiter=delimiter)), _TITLE_LINES))
        if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1:
            return _Header(0, delimiter, ["?"] * len(rows[0]), columns)
    return _Header(0, delimiters[0], ["?"] * (max(columns.values()) + 1), columns)


def _dialect(head: list[str], header: _Header) -> dict[str, Any]:
    """Spreadsheets quote fields. Programs often write TSV with no quoting, and then quotes are text."""
    spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    quoted = {"delimiter": header.delimiter, "skipinitialspace": spaced, "strict": True}
    try:
        if header.delimiter == "\t":
            list(csv.reader(head[header.lines :], **quoted))
    except csv.Error as error:
        if "end of data" not in str(error) or len(head) < _HEAD_LINES:
            return quoted | {"quoting": csv.QUOTE_NONE}
    return quoted


def _repeats(row: list[str], header: _Header) -> bool:
    """Whether this is the header again, as in files that were joined."""
    return bool(header.lines) and len(row) > 1 and [row[0].removeprefix("\ufeff"), *row[1:]] == header.names


def _cells(row: list[str], header: _Header) -> dict[str, str]:
    names = header.names
    named = max([*header.columns.values(), *(number for number, name in enumerate(names) if name.strip())]) + 1
    if len(row) < named or any(map(str.strip, row[len(names) :])):
        raise BadRecord(
            f"the row has {len(row)} fields instead of {named}; text that holds {header.delimiter!r} "
            "or a line break must be in double quotes"
        )
    return {key: row[column] for key, column in header.columns.items()}


def _with_messages(cells: dict[str, str]) -> dict[str, Any]:
    """A prompt or an answer may be text or a list of messages, and a cell has no type to tell which."""
    fields: dict[str, Any] = dict(cells)
    for key, cell in cells.items():
        if re.match(r"\s*\[\s*\{", cell) and _ROLE.search(cell):
            try:
                fields[key] = parse_json(to_utf8(cell))
            except BadRecord:  # As pandas writes lists. It is refused later, so that the columns still tell the kind.
                fields[key] = [cell]
    return fields


def read_parquet(stream: BinaryIO, path: str, wanted: Wanted) -> Iterator[Piece]:
    import pyarrow

    try:
        for row, fields in enumerate(_parquet_rows(stream, path, wanted), 1):
            piece = Piece("text", b"", path, row, "row")
            if wanted.kind in PICTURED:  # Hugging Face keeps an image as its bytes and its path.
                image, fields[key] = fields[key := next(iter(fields))], None
                image = image.get("bytes") if isinstance(image, dict) else image
                piece = piece._replace(image=image if isinstance(image, bytes) else None)
            try:
                if wanted.kind not in PLAIN:
                    yield piece._replace(data=wanted.join(fields))
                elif null := next((key for key, text in fields.items() if text is None), None):
                    yield piece.bad(f"the field {null!r} must be a string, not null")
                else:
                    yield piece._replace(data=SEPARATOR.join(fields.values()))
            except BadRecord as cause:
                yield piece.bad(str(cause))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path} as Parquet: {error}") from None


def _parquet_rows(stream: BinaryIO, path: str, wanted: Wanted) -> Iterator[dict[str, Any]]:
    """Text and pairs come as bytes, for the workers to check."""
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False)
    if not (columns := wanted.columns(table.schema_arrow.names)):
        raise UserError(f"{path}: {wanted.missing(table.schema_arrow.names)}")
    kinds = {}
    for field in map(table.schema_arrow.field, columns.values()):
        kind = kinds[field.name] = field.type.value_type if pyarrow.types.is_dictionary(field.type) else field.type
        if wanted.kind in PLAIN and str(kind) not in _STRINGS:
            raise UserError(f"{path}: the field {field.name!r} must hold strings, not {kind}")
    for batch in table.iter_batches(batch_size=128, columns=list(kinds), use_threads=False):
        arrays = [batch[name].cast(kind) for name, kind in kinds.items()]
        values = [
            (array.cast(pyarrow.large_binary()) if wanted.kind in PLAIN else array).to_pylist() for array in arrays
        ]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))
