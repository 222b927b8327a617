"""Finding the tokenizer that the user named, or learning one from the inputs."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import numpy as np

from ..configs import UserError, hub
from ..configs.fields import user_path
from .dataset import Dataset
from .fields import SEPARATOR
from .fragments import count_fragments
from .inputs import InputFile
from .manifest import MANIFEST, PICTURED, PLAIN
from .pieces import Piece, Reading, documents
from .records import records
from .subwords import RESERVED, train_sentencepiece, training_cuts
from .survey import SAMPLE, survey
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

log = logging.getLogger("manyheads")
T = TypeVar("T")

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


def named_classes(name: str | Path | None) -> tuple[str, ...]:
    """The classes of the dataset that `--tokenizer` names, if it names one."""
    return Dataset(name).manifest.labels if name and _is_dataset(str(name)) else ()


def _is_dataset(name: str) -> bool:
    return "://" in name or (user_path(name) / MANIFEST).exists()


def _find(name: str) -> Tokenizer:
    path = user_path(name)
    if name == "bytes":
        return Bytes()
    if indexes := [*path.glob("tensors.json"), *sorted(path.glob("checkpoints/step-*[0-9]/tensors.json"))]:
        return load_tokenizer(indexes[-1].parent)  # A checkpoint, or a run's newest.
    if _is_dataset(name):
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

    def read(look: Callable[[Iterator[Piece]], T], sample: bool) -> Iterator[T]:
        return survey(
            files, reading, workers, lambda chunk: look(_texts(chunk, reading)), "learning the vocabulary", sample
        )

    if indexed:
        return _numbers(read(_id_extremes, sample=False), vocab_size)
    counts: Counter[bytes] = Counter()
    count = _count_whole_words if words else _count_fragments
    for counted in read(count, sample=not words and reading.kind not in PICTURED):
        counts.update(counted)
    return _words(counts, vocab_size) if words else _subwords(counts, vocab_size, files)


def _texts(chunk: list[Piece], reading: Reading) -> Iterator[Piece]:
    """The good records, each as the texts that it has."""
    if reading.kind in PLAIN:
        return (piece for piece in documents(chunk, reading) if piece.kind != "bad")
    found = records(chunk, reading, lambda record: SEPARATOR.join(map(str.encode, record.texts)))
    return (piece._replace(data=texts) for piece, texts in found if texts)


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
