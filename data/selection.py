"""Which files make each split, and what kind of record they hold."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..configs import UserError
from .fields import SHAPES, BadRecord, parse_json
from .inputs import InputFile, find_files
from .manifest import LABELLED, PICTURED, PLAIN
from .pictures import group_images
from .pieces import Piece, Reading, documents
from .readers import read_file
from .records import parse
from .tables import NUMBERED

log = logging.getLogger("manyheads")

Paths = Sequence[str | Path]

_NAMED_LIKE_VALIDATION = re.compile(r"(val|valid|validation|dev|test|t10k)([-_.\d]|$)", re.IGNORECASE)
_RECORDS_TRIED = 20


def split_files(
    inputs: Paths, source: Paths, target: Paths, reading: Reading, out: Path, prefix: str = "--"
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
    files = find_files(_listed(inputs), reading.format, out)
    return (files if reading.format or reading.text_key else group_images(files)) + list(
        map(InputFile.aligned, sources, targets)
    )


def _listed(paths: Paths) -> Paths:
    return [paths] if isinstance(paths, str | Path) else paths


def training_files(files: list[InputFile], valid_files: list[InputFile]) -> list[InputFile]:
    """A file in both splits, as in `prepare DIR --valid DIR/dev.txt`, is validation."""
    held = {file.real_paths for file in valid_files}
    kept = [file for file in files if not held or file.real_paths not in held]
    if not kept and (files or not valid_files):
        raise UserError("there is nothing to train on; give at least one input that is not also given to --valid")
    for file in kept:
        name = Path(file.path).parent.parent.name if file.format == "image" else Path(file.path).name
        if file.format not in ("text", "aligned") and _NAMED_LIKE_VALIDATION.match(name):
            log.warning(f"{file.path} will be trained on; if it is for validation, give it to --valid")
            break
    formats = Counter(
        side.format for file in kept + valid_files for side in (file.sides if file.format == "aligned" else [file])
    )
    log.info("input files: " + ", ".join(f"{count:,} {format}" for format, count in formats.items()))
    return kept


def with_kind(reading: Reading, files: list[InputFile]) -> Reading:
    """Add the kind of record: text if the user named only its field, and otherwise that of the first record."""
    try:
        "text".encode(reading.encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {reading.encoding} is unknown; use a name such as cp1252") from None
    numbered = [bool(NUMBERED.fullmatch(key or "")) for key in (reading.text_key, reading.label_key)]
    if reading.label_key and (reading.label_key == reading.text_key or numbered[0] != numbered[1]):
        raise UserError("name two different fields, or number both: --text-key column:1 --label-key column:2")
    if any(file.format == "aligned" for file in files):
        if option := "--label-key" if reading.label_key else reading.text_key and "--text-key":
            raise UserError(f"{option} names a field of records, and --source makes pairs; leave out one of them")
        reading = reading._replace(kind="pairs")
    elif reading.label_key or not reading.text_key:
        kinds = LABELLED if reading.label_key else ("text", *SHAPES)
        # If any image has a caption beside it, all need one.
        ordered = sorted(files, key=lambda file: file.format == "image" and len(file.sides) == 1)
        found = (_first_kind(file, reading, kinds) for file in ordered if file.has_fields)
        reading = reading._replace(kind=next(filter(None, found), kinds[0]))
    for file in files:
        if reading.kind != "text" and not file.has_fields:
            others = "--label-key asks for" if reading.label_key else "other inputs hold"
            advice = "; give aligned files to --source and --target, or to --valid-source and --valid-target"
            raise UserError(
                f"{file.path} is plain text, but {others} {reading.kind}, and a dataset has one kind of record"
                + (advice if reading.kind == "pairs" else "")
            )
        if reading.kind not in PICTURED and file.format in ("image", "idx"):
            raise UserError(f"{file.path} holds images, which cannot be read as {reading.kind}; prepare it by itself")
    return reading


def _first_kind(file: InputFile, reading: Reading, kinds: Sequence[str]) -> str | None:
    """The kind whose fields come earliest in the file, and of several the first that their values suit.

    Without a good record it is the first of `kinds`, and reading the file will say why, or for an empty file None.
    But if a table's header rules that kind out, it is the one that the header names.
    """
    trials = {
        kind: _first_records(file, reading._replace(kind=kind, skip_bad_records=True))
        for kind in SHAPES
        if kind in kinds
    }
    good = {kind: [piece for piece in pieces or () if piece.kind != "bad"] for kind, pieces in trials.items()}
    if not (lines := {kind: pieces[0].line for kind, pieces in good.items() if pieces}):
        headed = [kind for kind, pieces in trials.items() if pieces is not None]
        if headed and kinds[0] not in headed:
            return headed[0]
        return kinds[0] if any(trials.values()) else None
    earliest = [kind for kind, line in lines.items() if line == min(lines.values())]
    if earliest == ["prompts"]:  # They may only be the first record's part of something longer.
        earliest = list(lines)
    if any("prompt" in parse_json(good[kind][0].data) for kind in earliest if kind in ("chats", "preferences")):
        earliest = [kind for kind in earliest if kind != "prompts"]  # Bad answers are reported, not dropped.
    kind = next((kind for kind in earliest if any(_suits(piece, kind) for piece in good[kind])), earliest[0])
    if kind != "text" and "text" in earliest:
        log.warning(f"{file.path} is read as {kind}; to read its text alone, pass --text-key text")
    elif kind == "prompts":
        log.warning(f"{file.path} is read as prompts without answers, for PPO; an answer's field is 'completion'")
    return kind


def _first_records(file: InputFile, trial: Reading) -> list[Piece] | None:
    """None if the file cannot be read as that kind at all."""
    pieces = []
    if trial.kind in PICTURED or file.format not in ("image", "idx"):
        with suppress(UserError):
            pieces.extend(itertools.islice(documents(read_file(file, trial, lambda _: None), trial), _RECORDS_TRIED))
            return pieces
    return pieces or None


def _suits(piece: Piece, kind: str) -> bool:
    try:
        return kind in PLAIN or bool(parse(piece, kind))
    except BadRecord:
        return False
