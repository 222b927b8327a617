"""A part: a run of input files that becomes its own series of shards, on any machine, at any time.

After each shard a part notes how many chunks it has read, and their checksum. To continue it reads
them again without encoding them, and so also notices if the input has changed.
"""

import copy
import fcntl
import itertools
import json
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

import numpy as np

from ..configs import UserError
from .encoding import Encoded
from .holdout import Tally, by_class, by_tokens, divide
from .inputs import InputFile
from .manifest import UNFINISHED, Shard, digest, write_atomically
from .pieces import Piece, Reading
from .readers import in_chunks, read_file
from .shards import ShardSeries
from .workers import Workers

log = logging.getLogger("manyheads")

_COMPLAINTS_SHOWN = 3


class Part(NamedTuple):
    name: str  # Such as `train-00003`, with which its shards' names start.
    files: list[InputFile]
    held_share: float
    held_budget: int

    @property
    def split(self) -> str:
        return self.name.partition("-")[0]

    def work_file(self, out: Path, suffix: str) -> Path:
        return out / UNFINISHED / f"{self.name}.{suffix}"


@dataclass
class State:
    """The tallies count all but the last of the chunks. The shards end within that last one."""

    chunks: int = 0
    checksum: int = 0
    kept: Tally = field(default_factory=Tally)
    held: Tally = field(default_factory=Tally)
    skipped: int = 0
    empty: int = 0
    shards: list[Shard] = field(default_factory=list)
    stamp: str = ""  # Of the input, once all of it is in the tallies and the shards.
    classes: dict[str, int] = field(default_factory=dict)  # The records of each, while some are being held out.

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self)).encode())

    @staticmethod
    def load(path: Path, out: Path) -> "State":
        """A fresh state if none was saved, or if the shards that it counts on are gone."""
        if not path.exists():
            return State()
        saved = json.loads(path.read_bytes())
        shards = [Shard(*shard) for shard in saved["shards"]]
        if not all((out / s.name).exists() and (out / s.name).stat().st_size == s.size for s in shards):
            return State()
        return State(**saved | {"kept": Tally(**saved["kept"]), "held": Tally(**saved["held"]), "shards": shards})


def stamp(files: list[InputFile]) -> str:
    """Changes whenever one of the files does."""
    try:
        paths = [path for file in files for path in file.real_paths]
        return digest([(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths])
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def finished_state(part: Part, out: Path) -> State | None:
    state = State.load(part.work_file(out, "done"), out)
    return state if state.stamp == stamp(part.files) else None


@dataclass
class PartWriter:
    out: Path
    reading: Reading
    dtype: np.dtype
    shard_tokens: int
    workers: Workers[Encoded]
    advance: Callable[[int], None]

    def write(self, part: Part) -> None:
        """Write what is missing of the part's shards. Its held-out tokens wait in a file of their own."""
        with part.work_file(self.out, "held").open("ab") as held:
            lock(held, self.out)
            if state := finished_state(part, self.out):
                self.advance(sum(file.size for file in part.files))
                return
            part.work_file(self.out, "done").unlink(missing_ok=True)
            unchanged = stamp(part.files)
            state, chunks = self._resume(part)
            held.truncate(state.held.tokens * self.dtype.itemsize)
            state = self._encode(part, state, chunks, held)
            state.stamp = unchanged
            _save(state, part.work_file(self.out, "done"), held)

    def _resume(self, part: Part) -> tuple[State, Iterator[tuple[int, int, list[Piece]]]]:
        saved = part.work_file(self.out, "progress")
        state, chunks = State.load(saved, self.out), self._chunks(part)
        if state.chunks:
            last = next(itertools.islice(chunks, state.chunks - 1, None), None)
            if last and last[1] == state.checksum:
                log.info(f"{part.name}: continuing after {len(state.shards)} finished shards")
                return state, itertools.chain([last], chunks)
            log.info(f"{part.name}: its input has changed, so its shards are written again")
        saved.unlink(missing_ok=True)
        return State(), self._chunks(part)

    def _chunks(self, part: Part) -> Iterator[tuple[int, int, list[Piece]]]:
        """Each chunk, with the count and the checksum of all chunks up to it."""
        pieces = (piece for file in part.files for piece in read_file(file, self.reading, self.advance))
        checksum = 0
        for count, chunk in enumerate(in_chunks(pieces), 1):
            if self.workers.closed:
                raise CancelledError
            checksum = crc32(b"\xff".join([piece.data + (piece.image or b"") for piece in chunk]), checksum)
            yield count, checksum, chunk

    def _encode(
        self, part: Part, state: State, chunks: Iterator[tuple[int, int, list[Piece]]], held: BinaryIO
    ) -> State:
        marks: deque[tuple[int, int]] = deque()

        def marking() -> Iterator[list[Piece]]:
            for count, checksum, chunk in chunks:
                marks.append((count, checksum))
                yield chunk

        written = sum(shard.tokens for shard in state.shards) - state.kept.tokens
        with ShardSeries(self.out / part.name, self.dtype.str, self.shard_tokens, state.shards) as series:
            for encoded in self.workers.map(marking()):
                state.chunks, state.checksum = marks.popleft()
                before, shards = copy.copy(state), len(series.done)
                state.kept, state.held, state.classes = (
                    copy.copy(state.kept),
                    copy.copy(state.held),
                    dict(state.classes),
                )
                if encoded.classes is None:
                    chosen = by_tokens(encoded, state.kept, state.held, part.held_share, part.held_budget)
                else:
                    chosen = by_class(encoded.classes, state.classes, part.held_share)
                kept, taken = divide(encoded, chosen, state.kept, state.held)
                for complaint in encoded.skipped[: max(0, _COMPLAINTS_SHOWN - state.skipped)]:
                    log.warning(f"skipping {complaint}")
                state.skipped += len(encoded.skipped)
                state.empty += int((encoded.passages[:, 0] == 1).sum())
                held.write(taken.tobytes())
                series.write(kept[written:])
                written = 0
                if len(series.done) > shards:
                    before.shards = series.done
                    _save(before, part.work_file(self.out, "progress"), held)
        state.shards = series.done
        return state


def _save(state: State, path: Path, held: BinaryIO) -> None:
    held.flush()
    os.fsync(held.fileno())
    state.save(path)


def lock(file: BinaryIO, out: Path) -> None:
    """Refuse to go on if another process is writing the part that `file` belongs to."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another `manyheads prepare` is writing {out}; wait for it, or stop it") from None
    except OSError:
        pass  # Some cluster file systems are mounted without locks.
