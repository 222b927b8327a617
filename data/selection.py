"""Which files make each split, and what kind of record they hold."""

import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..configs import UserError
from .inputs import InputFile, find_files
from .manifest import FIELDS
from .pieces import Reading, documents
from .readers import read_file

log = logging.getLogger("manyheads")

Paths = Sequence[str | Path]

_NAMED_LIKE_VALIDATION = re.compile(r"(val|valid|validation|dev|test)[-_.\d]", re.IGNORECASE)
_RECORDS_TRIED = 20


def split_files(
    inputs: Paths, source: Paths, target: Paths, format: str | None, out: Path, prefix: str = "--"
) -> list[InputFile]:
    """The files given for one split. `prefix` starts the names of its options."""
    sources, targets = (
        [file._replace(format="lines") for given in _listed(side) for file in find_files([given], "text", out)]
        for side in (source, target)
    )
    if len(sources) != len(targets):
        raise UserError(
            f"each file of {prefix}source needs one of {prefix}target, but there are {len(sources)} and {len(targets)}"
        )
    return find_files(_listed(inputs), format, out) + list(map(InputFile.aligned, sources, targets))


def _listed(paths: Paths) -> Paths:
    return [paths] if isinstance(paths, str | Path) else paths


def training_files(files: list[InputFile], valid_files: list[InputFile]) -> list[InputFile]:
    """A file in both splits, as in `prepare DIR --valid DIR/dev.txt`, is validation."""
    held = {file.real_paths for file in valid_files}
    kept = [file for file in files if not held or file.real_paths not in held]
    if not kept and (files or not valid_files):
        raise UserError("there is nothing to train on; give at least one input that is not also given to --valid")
    for file in kept:
        if file.format not in ("text", "aligned") and _NAMED_LIKE_VALIDATION.match(Path(file.path).name):
            log.warning(f"{file.path} will be trained on; if it is for validation, give it to --valid")
            break
    formats = Counter(side.format for file in kept + valid_files for side in file.on_disk)
    log.info("input files: " + ", ".join(f"{count:,} {format}" for format, count in formats.items()))
    return kept


def with_kind(reading: Reading, files: list[InputFile]) -> Reading:
    """Add the kind of record: text if the user named its field, and otherwise that of the first record."""
    try:
        "text".encode(reading.encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {reading.encoding} is unknown; use a name such as cp1252") from None
    if any(file.sides for file in files):
        if reading.text_key:
            raise UserError("--text-key makes a dataset of text, and --source one of pairs; leave out one of them")
        reading = reading._replace(kind="pairs")
    elif not reading.text_key:
        kinds = (_first_kind(file, reading) for file in files if file.has_fields)
        reading = reading._replace(kind=next(filter(None, kinds), "text"))
    if reading.kind != "text" and (plain := next((file for file in files if not file.has_fields), None)):
        raise UserError(
            f"{plain.path} is plain text, but other inputs hold {reading.kind}, and a dataset has one kind of "
            "record; give aligned files to --source and --target, or to --valid-source and --valid-target"
        )
    return reading


def _first_kind(file: InputFile, reading: Reading) -> str | None:
    """The kind whose fields come earliest in the file, and of two the one with more. None if it is empty."""
    found, line, empty = [], math.inf, True
    for kind in sorted(FIELDS, key=lambda kind: len(FIELDS[kind])):
        trial = reading._replace(kind=kind, skip_bad_records=True)
        with suppress(UserError):  # If no kind fits, reading the file as text will say why.
            pieces = documents(read_file(file, trial, lambda _: None), trial)
            for piece in itertools.islice(pieces, _RECORDS_TRIED):
                empty = False
                if piece.line > line:
                    break
                if piece.kind != "bad":
                    found, line = [*found, kind] if piece.line == line else [kind], piece.line
                    break
    if len(found) > 1:
        log.warning(f"{file.path} is read as {found[-1]}; to read its field 'text' alone, pass --text-key text")
    return found[-1] if found else None if empty else "text"
