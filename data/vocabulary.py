"""Finding the tokenizer that the user named, or learning one from the inputs."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import numpy as np

from ..configs import UserError, hub
from ..configs.fields import user_path
from .dataset import Dataset
from .fragments import count_fragments
from .inputs import InputFile
from .manifest import MANIFEST
from .pieces import SEPARATOR, Piece, Reading, documents
from .progress import show_progress
from .readers import in_chunks, read_file
from .subwords import RESERVED, train_sentencepiece, training_cuts
from .tokenizer import (
    FILES,
    HUGGING_FACE_FILE,
    SENTENCEPIECE_FILE,
    Bytes,
    Numbers,
    Tokenizer,
    Words,
    load_tokenizer,
    read_tokenizer_files,
    tokenizer_from_files,
)
from .workers import Workers

log = logging.getLogger("manyheads")
T = TypeVar("T")

SAMPLE = 128 * 2**20  # Bytes of text that a SentencePiece model learns from.
SURVEY = 1024 * 2**20  # Bytes of text that are read to choose them.
_TRAINED_BYTES = 8 * 2**20  # Of distinct fragments, the commonest first. This bounds the trainer's time.
_SMALLEST = RESERVED + 8


def named_tokenizer(name: str | Path | None, vocab_size: int | None) -> Tokenizer | None:
    """The tokenizer that `--tokenizer` names, or None if one is to be learned."""
    if name is None or name == "words":
        return None
    tokenizer = _find(str(name))
    if vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(f"--tokenizer {name} has {tokenizer.vocab_size:,} tokens; leave out --vocab-size")
    return tokenizer


def _find(name: str) -> Tokenizer:
    path = user_path(name)
    if name == "bytes":
        return Bytes()
    if indexes := [*path.glob("tensors.json"), *sorted(path.glob("checkpoints/step-*[0-9]/tensors.json"))]:
        return load_tokenizer(indexes[-1].parent)  # A checkpoint, or a run's newest.
    if "://" in name or (path / MANIFEST).exists():
        return Dataset(name).tokenizer
    if path.is_dir():
        return load_tokenizer(path)
    if path.is_file() and path.suffix == ".json":
        return tokenizer_from_files(read_tokenizer_files(path.parent) | {HUGGING_FACE_FILE: path.read_bytes()}, name)
    if path.is_file():
        return tokenizer_from_files({SENTENCEPIECE_FILE: path.read_bytes()}, name)
    choices = "`bytes`, `words`, a file, a folder or a model's name"
    if path.suffix in (".model", ".json") or not hub.is_name(name):
        raise UserError(f"--tokenizer {name} does not exist; give {choices}")
    try:
        return load_tokenizer(hub.fetch(name, FILES))
    except UserError as error:
        raise UserError(f"--tokenizer is {choices}; {error}") from None


def learn_tokenizer(
    files: list[InputFile], reading: Reading, *, words: bool, vocab_size: int | None, workers: int
) -> Tokenizer:
    indexed = [file for file in files if file.format == "megatron"]
    if indexed and (words or len(indexed) < len(files)):
        raise UserError(f"{indexed[0].path} is already tokenized; name its tokenizer with --tokenizer")
    if vocab_size is not None and vocab_size < (smallest := 3 if words or indexed else _SMALLEST):
        raise UserError(f"--vocab-size {vocab_size} is too small; use {smallest} or more, or --tokenizer bytes")
    survey = partial(_survey, files, reading, workers)
    if indexed:
        return _numbers(survey(_id_extremes, sample=False), vocab_size)
    counts: Counter[bytes] = Counter()
    for counted in survey(_count_whole_words if words else _count_fragments, sample=not words):
        counts.update(counted)
    return _words(counts, vocab_size) if words else _subwords(counts, vocab_size, files)


def _survey(
    files: list[InputFile], reading: Reading, count: int, look: Callable[[Iterator[Piece]], T], sample: bool
) -> Iterator[T]:
    """What `look` finds in each chunk: of all the input, or of a sample of it."""
    total = sum(file.text_size for file in files) + 1
    read_share = SURVEY / total if sample and total > SURVEY else math.inf
    kept_share = SAMPLE / min(total, SURVEY) if sample else 1
    to_read = round(sum(file.size for file in files) * min(read_share, 1))

    def look_at(chunk: list[Piece]) -> T:
        return look(piece for piece in documents(chunk, reading) if piece.kind != "bad")

    with (
        Workers(count, look_at) as workers,
        show_progress("learning the vocabulary", to_read) as advance,
    ):
        chunks = enumerate(in_chunks(_heads(files, reading, read_share, advance)))
        yield from workers.map(c for n, c in chunks if math.ceil((n + 1) * kept_share) > math.ceil(n * kept_share))


def _heads(files: list[InputFile], reading: Reading, share: float, advance: Callable[[int], None]) -> Iterator[Piece]:
    """The first `share` of each file. Where that is less than a piece, a piece of every few files."""
    credit = 0.0
    for file in files:
        credit += (file.text_size + 1) * share
        if credit > 0:
            for piece in read_file(file, reading, advance):
                yield piece
                if (credit := credit - len(piece.data)) <= 0:
                    break


def _count_fragments(pieces: Iterator[Piece]) -> Counter[bytes]:
    return count_fragments([text for piece in pieces for text in piece.data.split(SEPARATOR)], training_cuts())


def _subwords(counts: Counter[bytes], vocab_size: int | None, files: list[InputFile]) -> Tokenizer:
    size = sum(len(fragment) * count for fragment, count in counts.items()) + 1
    if size > SAMPLE // 2 and (total := sum(file.text_size for file in files)) > SAMPLE:
        size = total
    wanted = vocab_size or min(max(2 ** round(math.log2(size) / 2), 512), 32_768)
    log.info(f"training a SentencePiece model of {wanted:,} pieces")
    ranked = _commonest(counts)
    sizes = itertools.accumulate(len(fragment) for fragment, _ in ranked)
    tokenizer = train_sentencepiece(dict(ranked[: sum(size <= _TRAINED_BYTES for size in sizes) or 1]), wanted)
    if vocab_size and tokenizer.vocab_size < vocab_size:
        log.warning(f"the text is enough for only {tokenizer.vocab_size:,} of the {vocab_size:,} pieces")
    return tokenizer


def _count_whole_words(pieces: Iterator[Piece]) -> Counter[bytes]:
    counts: Counter[bytes] = Counter()
    for piece in pieces:
        counts.update(piece.data.replace(SEPARATOR, b" ").split())
        counts[b"\n"] += piece.data.count(b"\n")
    return +counts


def _words(counts: Counter[bytes], vocab_size: int | None) -> Tokenizer:
    del counts[Words.UNKNOWN.encode()]
    return Words([word.decode() for word, _ in _commonest(counts)[: vocab_size and vocab_size - 2]])


def _commonest(counts: Counter[bytes]) -> list[tuple[bytes, int]]:
    """Ties go by a hash, since the alphabet would favour some scripts over others."""
    return sorted(counts.items(), key=lambda item: (-item[1], crc32(item[0]), item[0]))


def _id_extremes(pieces: Iterator[Piece]) -> tuple[int, set[int]]:
    """The highest id, and the ids with which documents end."""
    arrays = [(np.frombuffer(piece.data, "<u4"), piece.ends) for piece in pieces if piece.data]
    return max((int(ids.max()) for ids, _ in arrays), default=0), {int(ids[-1]) for ids, ends in arrays if ends}


def _numbers(extremes: Iterator[tuple[int, set[int]]], vocab_size: int | None) -> Tokenizer:
    """If one id ends every document it is eos. Otherwise eos is a new id, after all the others."""
    highest, endings = 0, set()
    for high, ends in extremes:
        highest, endings = max(highest, high), endings | ends
    if vocab_size and highest >= vocab_size:
        raise UserError(f"the data has the token id {highest:,}, which --vocab-size {vocab_size} cannot hold")
    size = vocab_size or highest + 1
    return Numbers(size, endings.pop()) if len(endings) == 1 else Numbers(size + 1, size)
