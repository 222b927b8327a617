"""Reading the datasets of other trainers: webdataset tars, and Megatron's `.bin` and `.idx`."""

import itertools
import struct
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..configs import UserError
from .fields import SEPARATOR, BadRecord, Wanted, parse_json
from .manifest import PICTURED, PLAIN
from .pictures import read_sample
from .pieces import CHUNK, Piece, cut_text

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type of the ids, sequences, documents + 1.
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Watched:
    """A stream that knows whether a tar's closing zeros were read. Without them a cut tar just ends."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._tail = stream, b""

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._tail = (self._tail + data[-1024:])[-1024:]
        return data

    def closed_properly(self) -> bool:
        while self.read(CHUNK):
            pass
        return self._tail == bytes(1024)


def read_tar(
    stream: BinaryIO, path: str, wanted: Wanted, to_utf8: Callable[[bytes], Iterator[bytes]]
) -> Iterator[Piece]:
    """A field is a sample's member `NAME.KEY` or `NAME.KEY.txt` (for `text`, `NAME.txt`), or is in `NAME.json`."""
    from webdataset.tariterators import tar_file_iterator

    keys = wanted.shapes[0] if wanted.kind in PLAIN else ()
    suffixes = [(f".{key.lower()}", ".txt" if key == "text" else f".{key.lower()}.txt") for key in keys]
    watched: Any = _Watched(stream)
    members = tar_file_iterator(watched, select_files=lambda name: not Path(name).name.startswith("."))
    try:
        for number, (sample, group) in enumerate(itertools.groupby(members, _sample_name), 1):
            files = {member["fname"].lower(): member["data"] for member in group}
            piece = Piece("text", b"", f"{path} ({sample})", number, "sample")
            fields = [[data for name, data in files.items() if name.endswith(ends)] for ends in suffixes]
            if wanted.kind in PICTURED:
                yield read_sample(files, wanted, piece, to_utf8)
            elif len(keys) == 1 and fields[0]:
                for data in fields[0]:
                    yield from cut_text(to_utf8(data), piece)
            elif keys and all(len(found) == 1 for found in fields):
                yield piece._replace(data=SEPARATOR.join(b"".join(to_utf8(data)) for [data] in fields))
            else:
                yield _from_json(files, wanted, piece)
    except tarfile.TarError as error:
        raise UserError(f"cannot read {path} as a tar: {str(error).partition(' @ ')[0]}") from None
    if not watched.closed_properly():
        raise UserError(f"{path} is truncated: it lacks the blocks that end a tar")


def _sample_name(member: dict[str, Any]) -> str:
    folder, slash, name = member["fname"].rpartition("/")
    return folder + slash + name.partition(".")[0]


def _from_json(files: dict[str, bytes], wanted: Wanted, piece: Piece) -> Piece:
    records = [data for name, data in files.items() if name.endswith(".json")]
    if len(records) != 1:
        return piece.bad(wanted.missing([Path(name).name.partition(".")[2] for name in files]))
    try:
        return piece._replace(data=wanted.take(parse_json(records[0])))
    except BadRecord as cause:
        return piece.bad(str(cause))


def read_megatron(stream: BinaryIO, path: str) -> Iterator[Piece]:
    dtype, bounds = _document_bounds(Path(path))
    step = CHUNK // 4 * dtype.itemsize
    for number, (start, stop) in enumerate(itertools.pairwise(map(int, bounds)), 1):
        stream.seek(start)
        for at in range(start, max(stop, start + 1), step):
            ids = np.frombuffer(stream.read(min(step, stop - at)), dtype)
            data, before = ids.astype("<u4").tobytes(), b" " if at > start else b""
            piece = Piece("ids", data, path, number, "document", before, ends=at + step >= stop)
            wrong = len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < 2**31
            yield piece.bad("it has a token id below 0 or above 2^31") if wrong else piece


def _document_bounds(tokens: Path) -> tuple[np.dtype, np.ndarray]:
    """The type of the ids, and the offset in the `.bin` of each document and of the end."""
    index = tokens.with_suffix(".idx")
    try:
        data = np.memmap(index, mode="r")
        magic, version, code, sequences, documents = _INDEX_HEADER.unpack(data[: _INDEX_HEADER.size].tobytes())
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_DTYPES:
            raise ValueError("it is not an MMIDIDX index of version 1 with integer ids")
        dtype = np.dtype(_INDEX_DTYPES[code])
        lengths = np.frombuffer(data, "<i4", sequences, _INDEX_HEADER.size)
        offsets = np.frombuffer(data, "<i8", sequences, _INDEX_HEADER.size + 4 * sequences)
        firsts = np.frombuffer(data, "<i8", documents, _INDEX_HEADER.size + 12 * sequences)
        size = int(lengths.sum(dtype=np.int64)) * dtype.itemsize
        bounds = np.append(offsets, size)[firsts]
        if bounds[0] != 0 or bounds[-1] != size or (np.diff(bounds) < 0).any() or (bounds % dtype.itemsize).any():
            raise ValueError("its documents do not follow one another")
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise UserError(f"cannot read {index} as a Megatron index: {error}") from None
    if (actual := tokens.stat().st_size) != size:
        raise UserError(f"{tokens} has {actual:,} bytes but {index.name} describes {size:,}; copy them again")
    return dtype, bounds
