"""The plan of a dataset: its tokenizer and its parts, fixed before any shard is written."""

import json
import logging
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..configs import UserError
from ..configs.fields import user_path
from . import holdout
from .inputs import InputFile, find_files
from .manifest import MANIFEST, UNFINISHED, digest, write_atomically
from .parts import Part, lock, stamp
from .pieces import Reading
from .tokenizer import FILES, Tokenizer, load_tokenizer
from .vocabulary import learn_tokenizer, named_tokenizer
from .workers import count_workers

log = logging.getLogger("manyheads")

RECIPE = "recipe.json"  # What a dataset was made from. It tells a rerun from a different request.
SHARD_TOKENS = 2**28
_BYTES_PER_TOKEN = 4  # Roughly.
_SHARDS_PER_PART = 2
_NAMED_LIKE_VALIDATION = re.compile(r"(val|valid|validation|dev|test)[-_.\d]", re.IGNORECASE)


class Plan(NamedTuple):
    reading: Reading
    shard_tokens: int
    parts: list[Part]

    def save(self, out: Path) -> None:
        write_atomically(out / UNFINISHED / "plan.json", json.dumps(self).encode())

    @staticmethod
    def load(out: Path) -> "Plan":
        try:
            reading, shard_tokens, parts = json.loads((out / UNFINISHED / "plan.json").read_bytes())
        except FileNotFoundError:
            raise UserError(f"{out} has no plan; run `manyheads prepare INPUT --out {out} --plan` first") from None
        parts = [Part(name, [InputFile(*file) for file in files], *held) for name, files, *held in parts]
        return Plan(Reading(*reading), shard_tokens, parts)


def plan_parts(
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    valid: Sequence[str | Path] = (),
    tokenizer: str | Path | None = None,
    vocab_size: int | None = None,
    text_key: str = "text",
    format: str | None = None,
    encoding: str | None = None,
    skip_bad_records: bool = False,
    shard_tokens: int | None = None,
    workers: int | None = None,
) -> int:
    """Fix the tokenizer and divide the input. Gives the number of parts, or 0 if `out` is finished."""
    out, reading = user_path(out), Reading(text_key, format, encoding, skip_bad_records)
    train_files, valid_files = _find(inputs, valid, reading, out)
    shard_tokens = SHARD_TOKENS if shard_tokens is None else shard_tokens
    if shard_tokens < 1:
        raise UserError(f"--shard-tokens {shard_tokens} is impossible; use a positive number")
    named = named_tokenizer(tokenizer, vocab_size)
    chosen_by = [named.fingerprint if named else tokenizer, vocab_size]
    recipe = {
        "options": digest([chosen_by, bool(valid_files), text_key, format, encoding, shard_tokens]),
        "train": stamp(train_files),
        "valid": stamp(valid_files),
    }
    parts = _divide("train", train_files, shard_tokens, hold_out=not valid_files)
    parts += _divide("valid", valid_files, shard_tokens, hold_out=False)

    previous = json.loads((out / RECIPE).read_bytes()) if (out / RECIPE).is_file() else {}
    if (out / MANIFEST).exists():
        if previous != recipe:
            raise _occupied(out, "a dataset made from other inputs or options, or whose inputs have changed")
        return 0
    if any(out.glob("*.tar")) and (out / UNFINISHED).is_dir():
        # It is still the same dataset if bad files were mended or left out.
        if previous.get("options") != recipe["options"] or not _sources(parts) <= _sources(Plan.load(out).parts):
            raise _occupied(out, "finished shards of a dataset with other inputs or options")
    else:
        _check_free(out)
        words, count = tokenizer == "words", count_workers(workers)
        chosen = named or learn_tokenizer(train_files, reading, words=words, vocab_size=vocab_size, workers=count)
        _check_free(out)  # Again, since learning takes a while.
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)
        _write_tokenizer(chosen, out, out / UNFINISHED)

    write_atomically(out / RECIPE, json.dumps(recipe).encode())
    Plan(reading, shard_tokens, parts).save(out)
    return len(parts)


def prepare_tokenizer(
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str | None = None,
    vocab_size: int | None = None,
    workers: int | None = None,
    **reading_options: Any,
) -> Tokenizer:
    """Learn a tokenizer from a sample of all the inputs, and write it alone to the folder `out`."""
    out, reading = user_path(out), Reading(**reading_options)
    files, _ = _find(inputs, (), reading, out)
    learned = named_tokenizer(tokenizer, vocab_size) or learn_tokenizer(
        files, reading, words=tokenizer == "words", vocab_size=vocab_size, workers=count_workers(workers)
    )
    if not (any((out / name).exists() for name in FILES) and load_tokenizer(out).files() == learned.files()):
        if (out / UNFINISHED).exists():
            raise _occupied(out, "an unfinished dataset")
        _check_free(out)
        _write_tokenizer(learned, out, out)
    return learned


def _listed(paths: Sequence[str | Path]) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else paths


def _find(
    inputs: Sequence[str | Path], valid: Sequence[str | Path], reading: Reading, out: Path
) -> tuple[list[InputFile], list[InputFile]]:
    """The files of the two splits. One in both, as in `prepare DIR --valid DIR/dev.txt`, is validation."""
    try:
        "text".encode(reading.encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {reading.encoding} is unknown; use a name such as cp1252") from None
    valid_files = find_files(_listed(valid), reading.format, out)
    held = {Path(file.path).resolve() for file in valid_files}
    files = find_files(_listed(inputs), reading.format, out)
    train_files = [file for file in files if not held or Path(file.path).resolve() not in held]
    if not train_files:
        raise UserError("there is nothing to train on; give at least one input that is not also given to --valid")
    for file in train_files:
        if file.format != "text" and _NAMED_LIKE_VALIDATION.match(Path(file.path).name):
            log.warning(f"{file.path} will be trained on; if it is for validation, give it to --valid")
            break
    kinds = Counter(file.format for file in train_files + valid_files)
    log.info("input files: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()))
    return train_files, valid_files


def _sources(parts: list[Part]) -> set[tuple[str, Path]]:
    return {(part.split, Path(file.path).resolve()) for part in parts for file in part.files}


def _occupied(out: Path, what: str) -> UserError:
    return UserError(f"{out} holds {what}; choose another --out, or delete it")


def _check_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; name a folder")
    if out.exists() and any(out.iterdir()) and not (out / UNFINISHED).is_dir():
        raise UserError(f"{out} already holds other files; give --out a new or empty folder")
    for held in (out / UNFINISHED).glob("*.held"):
        with held.open("ab") as file:
            lock(file, out)


def _write_tokenizer(tokenizer: Tokenizer, out: Path, folder_to_make: Path) -> None:
    try:
        folder_to_make.mkdir(parents=True, exist_ok=True)
        for name in set(FILES) - set(tokenizer.files()):
            (out / name).unlink(missing_ok=True)
        for name, content in tokenizer.files().items():
            write_atomically(out / name, content)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}") from None


def _divide(split: str, files: list[InputFile], shard_tokens: int, hold_out: bool) -> list[Part]:
    """Runs of files, each enough for a few shards. The parts share the cap on validation by their size."""
    runs: list[list[InputFile]] = []
    room = 0
    for file in files:
        if room <= 0:
            runs.append([])
            room = _SHARDS_PER_PART * shard_tokens * _BYTES_PER_TOKEN
        runs[-1].append(file)
        room -= file.text_size
    total = max(sum(file.text_size for file in files), 1)
    share = min(holdout.SHARE, holdout.CAP * _BYTES_PER_TOKEN / total) if hold_out else 0.0
    return [
        Part(f"{split}-{number:05d}", run, share, holdout.CAP * sum(file.text_size for file in run) // total)
        for number, run in enumerate(runs)
    ]
