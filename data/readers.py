"""Opening an input file, whatever its compression and encoding, and handing it to its format's reader."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..configs import UserError
from .aligned import align, read_lines, require_equal_lines
from .archives import read_megatron, read_tar
from .fields import SHAPES, BadRecord, parse_json
from .inputs import InputFile
from .jsonfiles import read_json
from .pictures import read_idx, read_sample
from .pieces import CHUNK, Piece, Reading, cut_text
from .tables import read_csv, read_parquet

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_COST = 64  # Counted for every piece, so that a chunk of empty documents is bounded too.
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # And so UTF-32 LE's.
_UNMARKED_UTF16 = re.compile(rb"([^\0]\0){4}|(\0[^\0]){4}")
_DECOMPRESSORS: dict[str | None, Callable[[BinaryIO], Any]] = {
    None: lambda raw: raw,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    # The default window refuses what `zstd --long=31` writes.
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}


def read_file(file: InputFile, reading: Reading, advance: Callable[[int], None]) -> Iterator[Piece]:
    """The file's pieces, in order. `advance` is told how many more of its bytes on disk are done."""
    if file.format == "aligned":
        yield from align(file, [read_file(side, reading, advance) for side in file.sides])
        return
    try:
        with ExitStack() as opened:
            raws = [opened.enter_context(Path(side.path).open("rb")) for side in file.on_disk]
            streams = [_DECOMPRESSORS[side.compression](raw) for side, raw in zip(file.on_disk, raws, strict=True)]
            done = unreported = 0
            for piece in _read(list(map(opened.enter_context, streams)), file, reading):
                yield piece._replace(image=b"") if piece.image and not reading.with_images else piece
                if (unreported := unreported + piece.size) >= CHUNK:
                    reached = max(done, raws[0].tell())
                    advance(reached - done)
                    done, unreported = reached, 0
            advance(file.size - done)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"cannot read {file.path}: {getattr(error, 'strerror', None) or error}") from None


def check_alignment(files: Iterable[InputFile], reading: Reading) -> None:
    for file in files:
        if file.format == "aligned":
            require_equal_lines(file, [read_file(side, reading, lambda _: None) for side in file.sides])


def in_chunks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    chunk, size = [], 0
    for piece in pieces:
        chunk.append(piece)
        size += piece.size + _PIECE_COST
        if size >= CHUNK * 3 // 4:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _read(streams: list[BinaryIO], file: InputFile, reading: Reading) -> Iterator[Piece]:
    stream, path, wanted = streams[0], file.path, reading.wanted

    def to_utf8(data: bytes) -> Iterator[bytes]:
        return _utf8(io.BytesIO(data), path, reading.encoding)

    match file.format:
        case "image":
            contents = [stream.read() if reading.with_images else b"", *(other.read() for other in streams[1:])]
            files = {side.path.lower(): data for side, data in zip(file.sides, contents, strict=True)}
            return iter([read_sample(files, wanted, Piece("text", b"", path, 1, ""), to_utf8, Path(path).parent.name)])
        case "idx":
            return read_idx(stream, streams[1], file, wanted)
        case "parquet":
            return read_parquet(stream, path, wanted)
        case "tar":
            return read_tar(stream, path, wanted, to_utf8)
        case "megatron":
            return read_megatron(stream, path)
    blocks = _utf8(stream, path, reading.encoding)
    match file.format:
        case "lines":
            return read_lines(blocks, path)
        case "json":
            return read_json(blocks, path, wanted)
        case "csv" | "tsv":
            return read_csv(blocks, path, wanted, "," if file.format == "csv" else "\t")
    return _read_text(blocks, path, reading)


def _utf8(stream: BinaryIO, path: str, encoding: str | None) -> Iterator[bytes]:
    """The stream in blocks of UTF-8, without a byte-order mark."""
    head = stream.read(CHUNK)
    blocks = itertools.chain([head.removeprefix(codecs.BOM_UTF8)], iter(partial(stream.read, CHUNK), b""))
    encoding = _encoding(head, encoding)
    if codecs.lookup(encoding).name.startswith("utf-8"):
        yield from blocks
        return
    try:
        yield from map(str.encode, codecs.iterdecode(blocks, encoding))
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text: {error}") from None


def _encoding(head: bytes, named: str | None) -> str:
    """`named` is for the files that need it: a byte-order mark outranks it, and so does UTF-8 beyond ASCII."""
    if head.startswith(_MARKS) or (not named and _UNMARKED_UTF16.match(head)):
        return json.detect_encoding(head)
    return named if named and (head.isascii() or not _is_utf8(head)) else "utf-8"


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) < CHUNK // 2)
    except UnicodeDecodeError:
        return False
    return True


def _read_text(blocks: Iterator[bytes], path: str, reading: Reading) -> Iterator[Piece]:
    head, start = next(blocks, b""), Piece("text", b"", path, 1)
    if b"\0" in head and not _is_utf8(head):
        return iter([start.bad("this is a binary file, not text")])
    if not reading.format and head.startswith(b"{") and _is_record(head.partition(b"\n")[0], reading):
        raise UserError(
            f"{path} is named like plain text but starts like JSON Lines; "
            "say which it is with --format json or --format text"
        )
    return cut_text(itertools.chain([head], blocks), start)


def _is_record(line: bytes, reading: Reading) -> bool:
    for trial in reading, *(Reading(kind=kind) for kind in SHAPES):
        with suppress(BadRecord):
            trial.wanted.take(parse_json(line))
            return True
    return False
