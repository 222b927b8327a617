"""The plan of a dataset: its tokenizer and its parts, fixed before any shard is written."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..configs import UserError
from ..configs.fields import user_path
from . import holdout
from .inputs import InputFile
from .manifest import LABELLED, MANIFEST, PLAIN, UNFINISHED, digest, write_atomically
from .parts import Part, lock, stamp
from .pieces import Reading
from .readers import check_alignment
from .selection import Paths, split_files, training_files, with_kind
from .survey import take_census
from .tokenizer import FILES, Bytes, Tokenizer, load_tokenizer
from .vocabulary import learn_tokenizer, named_classes, named_tokenizer
from .workers import count_workers

RECIPE = "recipe.json"  # What a dataset was made from. It tells a rerun from a different request.
SHARD_TOKENS = 2**28
_BYTES_PER_TOKEN = 4  # Roughly.
_SHARDS_PER_PART = 2
_MOST_CLASSES = 100_000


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
        parts = [Part(name, list(map(InputFile.from_json, files)), *held) for name, files, *held in parts]
        return Plan(Reading(*reading), shard_tokens, parts)


def plan_parts(
    inputs: Paths,
    out: str | Path,
    *,
    valid: Paths = (),
    source: Paths = (),
    target: Paths = (),
    valid_source: Paths = (),
    valid_target: Paths = (),
    tokenizer: str | Path | None = None,
    vocab_size: int | None = None,
    text_key: str | None = None,
    label_key: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    skip_bad_records: bool = False,
    shard_tokens: int | None = None,
    workers: int | None = None,
) -> int:
    """Fix the tokenizer and divide the input. Gives the number of parts, or 0 if `out` is finished."""
    out, reading = user_path(out), Reading(text_key, format, encoding, skip_bad_records, label_key=label_key)
    valid_files = split_files(valid, valid_source, valid_target, reading, out, "--valid-")
    train_files = training_files(split_files(inputs, source, target, reading, out), valid_files)
    shard_tokens = SHARD_TOKENS if shard_tokens is None else shard_tokens
    if shard_tokens < 1:
        raise UserError(f"--shard-tokens {shard_tokens} is impossible; use a positive number")
    named = named_tokenizer(tokenizer, vocab_size)
    reading = with_kind(reading._replace(as_bytes=isinstance(named, Bytes)), train_files + valid_files)
    if reading.kind == "images" and not named:
        named = Bytes()  # Nothing is tokenized, but every dataset and checkpoint has a tokenizer.
    if not (train_files or named):
        raise UserError("a dataset with no training split needs the model's tokenizer; give --tokenizer DATASET")
    fields = reading.wanted.shapes[0] + (() if reading.kind in PLAIN else (reading.kind,))
    chosen_by = [named.fingerprint if named else tokenizer, vocab_size]
    recipe = {
        "options": digest([chosen_by, bool(valid_files), *fields, format, encoding, shard_tokens]),
        "train": stamp(train_files),
        "valid": stamp(valid_files),
    }
    previous = json.loads((out / RECIPE).read_bytes()) if (out / RECIPE).is_file() else {}
    if (out / MANIFEST).exists():
        if previous != recipe:
            raise _occupied(out, "a dataset made from other inputs or options, or whose inputs have changed")
        return 0
    check_alignment(train_files + valid_files, reading)
    cap = 0 if valid_files else holdout.CAP if reading.kind == "text" else holdout.PAIRS_CAP
    parts = _divide("train", train_files, shard_tokens, cap) + _divide("valid", valid_files, shard_tokens, 0)
    if reading.kind not in PLAIN:
        census = take_census(train_files + valid_files, reading, count_workers(workers))
        labels = _classes(census.classes, named_classes(tokenizer), reading) if reading.kind in LABELLED else ()
        reading = reading._replace(labels=labels, has_messages=census.has_messages)
        share = 0 if valid_files else min(holdout.RECORDS_SHARE, holdout.RECORDS_CAP / max(census.records, 1))
        parts = [part._replace(held_share=share) for part in parts]
    if any(out.glob("*.tar")) and (out / UNFINISHED).is_dir():
        # It is still the same dataset if bad files were mended or left out.
        if previous.get("options") != recipe["options"] or not _sources(parts) <= _sources(Plan.load(out).parts):
            raise _occupied(out, "finished shards of a dataset with other inputs or options")
        if tuple(Plan.load(out).reading.labels) != reading.labels:
            raise _occupied(out, "finished shards in which the classes have other numbers")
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
    inputs: Paths,
    out: str | Path,
    *,
    source: Paths = (),
    target: Paths = (),
    tokenizer: str | None = None,
    vocab_size: int | None = None,
    workers: int | None = None,
    **reading_options: Any,
) -> Tokenizer:
    """Learn a tokenizer from a sample of all the inputs, and write it alone to the folder `out`."""
    out, reading = user_path(out), Reading(**reading_options)
    files = training_files(split_files(inputs, source, target, reading, out), [])
    reading = with_kind(reading, files)
    check_alignment(files, reading)
    learned = named_tokenizer(tokenizer, vocab_size) or learn_tokenizer(
        files, reading, words=tokenizer == "words", vocab_size=vocab_size, workers=count_workers(workers)
    )
    if not (any((out / name).exists() for name in FILES) and load_tokenizer(out).files() == learned.files()):
        if (out / UNFINISHED).exists():
            raise _occupied(out, "an unfinished dataset")
        _check_free(out)
        _write_tokenizer(learned, out, out)
    return learned


def _classes(found: tuple[str, ...], inherited: tuple[str, ...], reading: Reading) -> tuple[str, ...]:
    """A test set keeps the ids of the dataset whose tokenizer it takes, even if it lacks some of its classes."""
    if set(found) <= set(inherited):
        return inherited
    if not 1 < len(found) <= _MOST_CLASSES:
        advice = {
            "images": "put each class in a folder of its own, or give each image a caption in a .txt of its name",
            "labels": "name another field with --label-key, or read the text alone with --text-key",
        }.get(reading.kind, "name another field with --label-key")
        count = f"only the class {found[0]!r}" if len(found) == 1 else f"{len(found):,} classes"
        raise UserError(f"the inputs have {count}; {advice}")
    return found


def _sources(parts: list[Part]) -> set[tuple[str, tuple[Path, ...]]]:
    return {(part.split, file.real_paths) for part in parts for file in part.files}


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


def _divide(split: str, files: list[InputFile], shard_tokens: int, cap: int) -> list[Part]:
    """Runs of files, each enough for a few shards. The parts share the `cap` on held-out tokens by their size."""
    runs: list[list[InputFile]] = []
    room = 0
    for file in files:
        if room <= 0:
            runs.append([])
            room = _SHARDS_PER_PART * shard_tokens * _BYTES_PER_TOKEN
        runs[-1].append(file)
        room -= file.text_size
    total = max(sum(file.text_size for file in files), 1)
    share = min(holdout.SHARE, cap * _BYTES_PER_TOKEN / total)
    return [
        Part(f"{split}-{number:05d}", run, share, cap * sum(file.text_size for file in run) // total)
        for number, run in enumerate(runs)
    ]
