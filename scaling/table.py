"""A table of finished runs, read from CSV as programs and spreadsheets save it."""

import csv
import io
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..configs import UserError
from .law import Cost
from .units import parse_number

log = logging.getLogger("manyheads")

# Headings that need no option, best first. Case, spaces and punctuation do not matter.
_HEADINGS = {
    "parameters": "parameters params n modelsize size nparams numparams numparameters parametercount",
    "tokens": "tokens d trainingtokens traintokens ntokens numtokens tokenstrained datasetsize datasize",
    "flops": "flops c flop trainingflop trainingflops compute trainingcompute",
    "loss": "loss validloss valloss validationloss evalloss testloss finalloss l",
    "arm": "arm",
}
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "inf"}
# The first cell of a row that is no run.
_ASIDE = re.compile(r"(#(?!\d)|```).*|((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
# Budgets that differ by less than this are one budget, as runs end on whole steps and figures are read off plots.
_SAME_BUDGET = 1.12


class Runs(NamedTuple):
    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray
    arm: np.ndarray

    def where(self, chosen: np.ndarray) -> "Runs":
        return Runs(*(column[chosen] for column in self))

    @property
    def cost(self) -> Cost:
        exponent, factor = np.polyfit(np.log(self.parameters), np.log(self.flops / self.tokens), 1)
        return Cost(math.exp(factor), float(exponent))

    def by_budget(self) -> list["Runs"]:
        return [self.where(group) for group in alike(self.flops)]


def alike(values: np.ndarray) -> list[np.ndarray]:
    """The indices of nearly equal values, in groups from the smallest up. The densest group is taken first."""
    left, groups = np.argsort(values, kind="stable"), []
    while len(left):
        ends = np.searchsorted(values[left], values[left] * _SAME_BUDGET)
        start = int((ends - np.arange(len(left))).argmax())
        groups.append(left[start : ends[start]])
        left = np.delete(left, slice(start, ends[start]))
    return sorted(groups, key=lambda group: values[group[0]])


def read_table(path: Path, columns: Mapping[str, str]) -> Runs:
    """`columns` gives the headings of parameters, tokens, flops, loss or arm, where they are not the usual ones."""
    text = _read_text(path)
    delimiter, rows, places = _find_header(text, path, columns)
    (_, header), *rows = rows
    rows = [(line, row) for line, row in rows if any(row) and row != header and not _ASIDE.fullmatch(row[0])]
    for line, row in rows:
        if len(row) <= max(places.values()) or any(row[len(header) :]):
            raise UserError(
                f"{path}, line {line} has {len(row)} fields, but the header has {len(header)}; "
                f"a value with {delimiter!r} in it needs double quotes"
            )
    if lossless := [line for line, row in rows if row[places["loss"]].lower() in _MISSING]:
        log.warning(f"warning: {path}: rows without a loss are left out: line {', '.join(map(str, lossless))}")
        rows = [(line, row) for line, row in rows if line not in lossless]

    values = {
        role: _numbers([(line, row[place]) for line, row in rows], f"{path}, column {header[place]!r}", role)
        for role, place in places.items()
        if role != "arm"
    }
    parameters = values["parameters"]
    tokens = values["tokens"] if "tokens" in values else values["flops"] / (6 * parameters)
    arms = np.array([row[places["arm"]] if "arm" in places else "" for _, row in rows], dtype=object)
    return Runs(parameters, tokens, values.get("flops", 6 * parameters * tokens), values["loss"], arms)


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    if "\0" in (text := content.decode(encoding, errors="replace")):
        raise UserError(f"{path} is not a text file; save the table as CSV in UTF-8")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _find_header(
    text: str, path: Path, columns: Mapping[str, str]
) -> tuple[str, list[tuple[int, list[str]]], dict[str, int]]:
    """The delimiter, the numbered rows from the header on, and each role's column. Titles may come first."""
    lines = io.StringIO(text, newline="").readlines()
    try:
        candidates = [
            (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for number, line in enumerate(lines[:_TITLE_LINES] or [""])
            for delimiter in _DELIMITERS
        ]
        number, delimiter, header = max(candidates, key=lambda found: (len(_places(found[2], columns)), len(found[2])))
        reader = csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True)
        rows = [(number + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV table: {error}") from None

    places = _places(header, columns)
    for role in [*columns, "parameters", "loss", "flops" if "flops" in places else "tokens"]:
        if role not in places:
            wanted = repr(columns[role]) if role in columns else f"for {role}{' or flops' * (role == 'tokens')}"
            found = ", ".join(repr(name) for name in header[:20] if name) or "none"
            raise UserError(f"{path} has no column {wanted}; name it with --{role}-column. Its columns: {found}")
    for place in places.values():
        if header.count(header[place]) > 1:
            raise UserError(f"{path} has two columns named {header[place]!r}; rename one")
    return delimiter, rows, places


def _places(header: list[str], columns: Mapping[str, str]) -> dict[str, int]:
    plain = [_plain(name) for name in header]
    places = {role: plain.index(_plain(name)) for role, name in columns.items() if _plain(name) in plain}
    places |= {role: header.index(name) for role, name in columns.items() if name in header}
    for role, usual in _HEADINGS.items():
        free = [plain.index(name) for name in usual.split() if name in plain]
        if role not in columns and (free := [place for place in free if place not in places.values()]):
            places[role] = free[0]
    return places


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _numbers(cells: list[tuple[int, str]], where: str, role: str) -> np.ndarray:
    """A column has one decimal mark. Where either reads it, as in 2,125, a count is grouped and a loss is not."""
    readings = [[parse_number(cell, mark) for _, cell in cells] for mark in ".,"]
    readings.sort(key=lambda numbers: numbers.count(None))
    if None not in readings[1]:
        readings.sort(key=sum, reverse=role != "loss")  # pyright: ignore[reportArgumentType, reportCallIssue]
    for (line, cell), number in zip(cells, readings[0], strict=True):
        if number is None or not 1e-30 < number < 1e60:
            raise UserError(f"{where}, line {line}: {cell!r} is not a positive number, such as 2.5, 4e9 or 70M")
    return np.array(readings[0], dtype=float)
