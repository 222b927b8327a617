"""`prepare`: plan the parts, write them, and join them into a dataset, on one machine or on several."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import Failure, UserError
from ..configs.fields import user_path
from .catalog import write_catalog
from .dataset import Dataset, describe
from .encoding import encode_chunk
from .holdout import Tally, find_tail
from .manifest import FIELDS, MANIFEST, PROMPTED, UNFINISHED, Manifest, Shard, Split, stored_dtype, write_atomically
from .parts import PartWriter, finished_state
from .plan import Plan, plan_parts
from .progress import show_progress
from .shards import ShardSeries
from .store import LocalStore
from .tokenizer import Numbers, Tokenizer, load_tokenizer
from .tokens import Tokens
from .workers import Workers, count_workers

log = logging.getLogger("manyheads")

_WORKERS_PER_READER = 4  # About as many as one thread that decompresses xz can feed.


def prepare(
    inputs: Sequence[str | Path], out: str | Path, *, workers: int | None = None, **options: Any
) -> dict[str, Any]:
    """Turn files, folders and globs into a dataset, and describe it. The options are those of `plan_parts`.

    Run again, it continues what was interrupted and leaves alone what is finished.
    """
    plan_parts(inputs, out, workers=workers, **options)
    write_parts(out, workers=workers)
    return finish_parts(out)


def write_parts(out: str | Path, task: int = 0, tasks: int = 1, *, workers: int | None = None) -> None:
    """Write every `tasks`th part of the plan in `out`, starting with number `task`."""
    out = user_path(out)
    if not 0 <= task < tasks:
        raise UserError(f"there is no task {task} of {tasks}; they are counted from 0")
    if (out / MANIFEST).exists():
        return
    plan, tokenizer = Plan.load(out), load_tokenizer(out)
    parts, count = plan.parts[task::tasks], count_workers(workers)
    with (
        _writing(out),
        Workers(count, partial(encode_chunk, tokenizer, plan.reading)) as pool,
        show_progress("tokenizing", sum(file.size for part in parts for file in part.files)) as advance,
        ThreadPoolExecutor(-(-count // _WORKERS_PER_READER)) as readers,
    ):
        dtype = np.dtype(stored_dtype(plan.reading.kind, tokenizer.vocab_size))
        writer = PartWriter(out, plan.reading, dtype, plan.shard_tokens, pool, advance)
        try:
            for part in as_completed([readers.submit(writer.write, part) for part in parts]):
                part.result()
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
            pool.close()


def finish_parts(out: str | Path) -> dict[str, Any]:
    """Write the manifest, once every part is written, and describe the dataset."""
    folder = user_path(out)
    with _writing(folder):
        if not (folder / MANIFEST).exists():
            write_atomically(folder / MANIFEST, _join(folder).serialize())
        if (folder / UNFINISHED).exists():
            _remove_shards(folder, but=Dataset(folder).manifest.shards)
            shutil.rmtree(folder / UNFINISHED)
    return describe(out)


def _remove_shards(out: Path, but: list[Shard]) -> None:
    kept = {shard.name for shard in but}
    for path in [*out.glob("train-*.tar*"), *out.glob("valid-*.tar*"), *out.glob("catalog-*.tar*")]:
        if path.name not in kept:
            path.unlink()


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write to {out}: {error.strerror}; once it can be, run the command again") from None


def _join(out: Path) -> Manifest:
    plan, tokenizer = Plan.load(out), load_tokenizer(out)
    tallies, shards = {"train": Tally(), "valid": Tally()}, {"train": [], "valid": []}
    skipped = empty = 0
    for part in plan.parts:
        if (state := finished_state(part, out)) is None:
            raise UserError(f"part {part.name} of {out} is unfinished; run the same `manyheads prepare` again")
        tallies[part.split].add(*astuple(state.kept))
        tallies["valid"].add(*astuple(state.held))
        shards[part.split] += state.shards
        skipped, empty = skipped + state.skipped, empty + state.empty
    kind, first = plan.reading.kind, tallies[plan.parts[0].split]
    if first.tokens == first.documents * len(FIELDS[kind]):
        _remove_shards(out, but=[])  # So that the folder is free for the right command.
        raise UserError("the inputs hold no text" + (f": all {skipped:,} records were bad" if skipped else ""))
    if skipped:
        log.warning(f"skipped {skipped:,} bad records")
    if empty:
        log.info(f"empty documents, each kept as one end-of-document token: {empty:,}")

    dtype = stored_dtype(kind, tokenizer.vocab_size)
    if plan.parts[0].held_share:
        with ShardSeries(out / "valid-00000", dtype, plan.shard_tokens, []) as valid:
            for part in plan.parts:
                valid.write(np.fromfile(part.work_file(out, "held"), dtype))
            if kind == "text":
                valid.write(_move_tail(out, shards["train"], tallies["train"], tallies["valid"], tokenizer))
        shards["valid"] = valid.done
    known = not isinstance(tokenizer, Numbers)
    splits = {name: Split(t.documents, t.bytes if known else None, shards[name]) for name, t in tallies.items()}
    if kind != "text":
        for name, split in splits.items():
            tokens = Tokens(LocalStore(str(out)), split.shards, dtype)
            splits[name] = write_catalog(out / f"catalog-{name}", split, tokens, kind, tokenizer.eos_id)
    own = kind in PROMPTED and tokenizer.has_chat_template
    template = "tokenizer" if own else "plain" if plan.reading.has_messages else None
    return Manifest(tokenizer.vocabulary, splits, skipped, kind, tuple(plan.reading.labels), template)


def _move_tail(out: Path, shards: list[Shard], train: Tally, valid: Tally, tokenizer: Tokenizer) -> np.ndarray:
    """If too little was held out, take the tail off `shards` and give it. Their files are left untouched."""
    tokens = Tokens(LocalStore(str(out)), list(shards), tokenizer.dtype.str)
    cut = find_tail(tokens, valid.tokens, tokenizer)
    tail = tokens.read([(cut, len(tokens) - cut)])
    if not len(tail):
        return tail
    moved = int((tail == tokenizer.eos_id).sum()), len(tail), tokenizer.count_bytes(tail)
    valid.add(*moved)
    train.add(*(-amount for amount in moved))
    start = len(tokens)
    while start >= cut:
        start -= shards.pop().tokens
    with ShardSeries(out / "train-last", tokenizer.dtype.str, len(tokens), []) as rest:
        for block in tokens.scan(start, cut):
            rest.write(block)
        if tokens.read([(cut - 1, 1)])[0] != tokenizer.eos_id:
            rest.write(np.array([tokenizer.eos_id], tokenizer.dtype))
            train.add(1, 1, 0)
    shards += rest.done
    return tail
