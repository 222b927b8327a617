"""The layout of a shard: a webdataset tar of token blocks, of which any range can be read and checked.

Every block but the last has the same size, so a token's offset is arithmetic. The last member is the
index: the running CRC-32 of the file at every `STEP` bytes. One call of `crc32`, started from one
entry, must arrive at another, so checking a range takes no more than reading it.
"""

import hashlib
import io
import os
import tarfile
from array import array
from collections.abc import Callable
from pathlib import Path
from zlib import crc32

import numpy as np

from .manifest import Shard

BLOCK = 65_536  # Tokens in a member.
STEP = 128
INDEX = "__index__"  # webdataset passes over members named like this.

_TAR_HEADER = 512
_NPY_HEADER = 128
_BETWEEN_BLOCKS = 1024  # Padding to a whole tar record, then the two headers.

ReadAt = Callable[[int, int], bytes]  # From a size and an offset, as in `os.pread`.


class Damaged(Exception):
    """The bytes that were read are not the bytes that were written."""


def read_tokens(read: ReadAt, shard: Shard, width: int, start: int, stop: int) -> bytes:
    """Tokens `start` to `stop` of the shard, of `width` bytes each."""
    first, last = start // BLOCK, (stop - 1) // BLOCK
    begin = _TAR_HEADER + _NPY_HEADER + first * _BETWEEN_BLOCKS + start * width
    end = _TAR_HEADER + _NPY_HEADER + last * _BETWEEN_BLOCKS + stop * width
    data = _read_checked(read, shard, begin, end)
    if first == last:
        return data
    stride = BLOCK * width + _BETWEEN_BLOCKS
    starts = range(-(start % BLOCK) * width, len(data), stride)
    return b"".join(data[max(at, 0) : at + BLOCK * width] for at in starts)


def _read_checked(read: ReadAt, shard: Shard, begin: int, end: int) -> bytes:
    low, high = begin // STEP, -(-end // STEP)
    sums = read(4 * (high - low + 1), shard.index_at + 4 * low)
    data = read(STEP * (high - low), STEP * low)
    before = int.from_bytes(sums[:4], "little") ^ shard.salt
    after = int.from_bytes(sums[-4:], "little") ^ shard.salt
    if len(sums) != 4 * (high - low + 1) or len(data) != STEP * (high - low) or crc32(data, before) != after:
        raise Damaged
    return data[begin - STEP * low : end - STEP * low]


class ShardWriter:
    """Writes one shard, which appears under its name only once it is whole."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.tokens = 0
        self._path = path
        self._partial = path.with_name(path.name + ".partial")
        self._file = self._partial.open("wb")
        self._pending = np.empty(0, dtype)
        self._blocks = 0
        self._sums = array("I", [0])
        self._sha256 = hashlib.sha256()

    def write(self, tokens: np.ndarray) -> None:
        self.tokens += len(tokens)
        self._pending = np.concatenate([self._pending, tokens], dtype=self._pending.dtype)
        while len(self._pending) >= BLOCK:
            self._write_block()

    def finish(self) -> Shard:
        if len(self._pending):
            self._write_block()
        index, salt = self._file.tell() + _TAR_HEADER, self._sums[-1]
        sums = np.array(self._sums, "<u4") ^ np.uint32(salt)
        self._append(_member(INDEX, sums.astype("<u4").tobytes()) + bytes(2 * _TAR_HEADER))
        size = self._file.tell()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        self._partial.replace(self._path)
        return Shard(self._path.name, self.tokens, size, index, salt, self._sha256.hexdigest())

    def discard(self) -> None:
        self._file.close()
        self._partial.unlink(missing_ok=True)

    def _write_block(self) -> None:
        npy = io.BytesIO()
        np.save(npy, self._pending[:BLOCK])
        self._pending = self._pending[BLOCK:]
        member = _member(f"{self._path.stem}-{self._blocks:06d}.npy", npy.getvalue())
        self._blocks += 1
        crc = self._sums[-1]
        self._sums.extend([crc := crc32(member[at : at + STEP], crc) for at in range(0, len(member), STEP)])
        self._append(member)

    def _append(self, data: bytes) -> None:
        self._sha256.update(data)
        self._file.write(data)


def _member(name: str, content: bytes) -> bytes:
    """A tar member with no owner and no time, so that equal tokens give equal files."""
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % _TAR_HEADER)


class ShardSeries:
    """Writes a stream of tokens to shards named `PREFIX-00000.tar` and so on, after those already `done`."""

    def __init__(self, prefix: Path, dtype: str, shard_tokens: int, done: list[Shard]) -> None:
        self.done = list(done)
        self._prefix, self._dtype, self._shard_tokens = prefix, dtype, shard_tokens
        self._open: ShardWriter | None = None

    def __enter__(self) -> "ShardSeries":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._open and error:
            self._open.discard()
        elif self._open:
            self.done.append(self._open.finish())

    def write(self, tokens: np.ndarray) -> None:
        while len(tokens):
            if self._open is None:
                self._open = ShardWriter(Path(f"{self._prefix}-{len(self.done):05d}.tar"), self._dtype)
            room = self._shard_tokens - self._open.tokens
            self._open.write(tokens[:room])
            tokens = tokens[room:]
            if self._open.tokens == self._shard_tokens:
                self.done.append(self._open.finish())
                self._open = None
