"""SentencePiece: training a lossless model, and encoding with any model.

The library spends its time merging the same common words again and again. Where no piece reaches across
the start of a word, a word's ids do not depend on its neighbours, so bulk encoding looks them up instead.
"""

import io
import re
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import sentencepiece

from .tokenizer import SENTENCEPIECE_FILE, Ids, Tokenizer

RESERVED = 3 + 256  # <unk>, <s>, </s> and a piece for each byte.

_SPACE = "\u2581"  # How SentencePiece writes a space, and so what it turns into one.
_SPACE_BYTES = _SPACE.encode()
_CACHED_WORDS = 1_000_000
_LONGEST_CACHED = 48
_FRAGMENTS = re.compile(r"[\r\n]+| *[^ \r\n]{1,64}| {1,64}")
_UNTRAINABLE = "\t\0\u2581\u2585"  # These have meanings to the trainer. They are encoded as bytes.


def split_words(text: bytes) -> list[bytes]:
    """Cut at the first space of every run of spaces, and drop that space. The others become 0xFF."""
    if b"  " in text:
        text = text.replace(b"  ", b" \xff").replace(b"\xff ", b"\xff\xff")
    return text.split(b" ")


def _restore(word: bytes) -> bytes:
    return b" " + word.replace(b"\xff", b" ")


class _WordCache(dict[bytes, bytes]):
    def __init__(self, pack: Callable[[bytes], bytes]) -> None:
        self.pack = pack

    def __missing__(self, word: bytes) -> bytes:
        packed = self.pack(_restore(word))
        if len(word) <= _LONGEST_CACHED:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[word] = packed
        return packed


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._library: Any = sentencepiece.SentencePieceProcessor()
        try:
            self._library.LoadFromSerializedProto(model)
        except (RuntimeError, ValueError, OSError):
            raise ValueError("it is not a SentencePiece model") from None
        self.vocab_size, self.eos_id = len(self._library), self._library.eos_id()
        if self.eos_id < 0:
            raise ValueError("it has no end-of-sentence piece with which to separate documents")

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(_SPACE) if _SPACE in text and self._space_as_bytes else [text]
        ids = self._library.Encode(first)
        for other in others:
            ids += self._space_as_bytes + self._library.Encode(other)
        return ids

    def decode(self, ids: Ids) -> str:
        return self._library.Decode(self._text_ids(ids))

    def files(self) -> dict[str, bytes]:
        return {SENTENCEPIECE_FILE: self._model}

    def pack(self, text: bytes) -> bytes:
        cache = self._cache
        if cache is None or _SPACE_BYTES in text:
            return super().pack(text)
        if not self._verbatim:
            text = self._library.Normalize(text.decode()).replace(_SPACE, " ").encode()
        words = split_words(text)
        first, words[0] = words[0], b""  # The one word with no space before it.
        packed = list(map(cache.__getitem__, words))
        packed[0] = cache.pack(first) if first else b""
        return b"".join(packed)

    def count_bytes(self, ids: Ids) -> int:
        return int(self._piece_bytes[np.asarray(ids, np.int64)].sum())

    @cached_property
    def _proto(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self._model)  # pyright: ignore

    @cached_property
    def _verbatim(self) -> bool:
        """Whether the model takes text as it is, without normalising it."""
        spec = self._proto.normalizer_spec
        return not (spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces)

    @cached_property
    def _space_as_bytes(self) -> list[int]:
        """Ids that decode to U+2581 itself, for a model that is otherwise lossless."""
        if not (self._verbatim and self._proto.trainer_spec.byte_fallback):
            return []
        return [self._library.PieceToId(f"<0x{byte:02X}>") for byte in _SPACE_BYTES]

    @cached_property
    def _piece_bytes(self) -> np.ndarray:
        def length(piece: Any) -> int:
            special = {piece.BYTE: 1, piece.UNKNOWN: 1, piece.CONTROL: 0}
            return special.get(piece.type, len(piece.piece.replace(_SPACE, " ").encode()))

        return np.array([length(piece) for piece in self._proto.pieces])

    @cached_property
    def _cache(self) -> _WordCache | None:
        """None unless encoding word by word gives exactly the ids of encoding the whole."""
        proto = self._proto
        if (
            proto.trainer_spec.model_type != proto.trainer_spec.BPE  # Unigram's sums round by context.
            or not proto.normalizer_spec.escape_whitespaces
            or not any(piece.piece == _SPACE for piece in proto.pieces)
            or any(_SPACE in p.piece.lstrip(_SPACE) or p.type == p.UNUSED for p in proto.pieces)
        ):
            return None
        bare = type(proto).FromString(self._model)
        bare.normalizer_spec.precompiled_charsmap = b""
        bare.normalizer_spec.add_dummy_prefix = bare.normalizer_spec.remove_extra_whitespaces = False
        encode: Any = sentencepiece.SentencePieceProcessor(model_proto=bare.SerializeToString()).Encode
        code = self.dtype.char

        def pack(word: bytes) -> bytes:
            ids = encode(word)
            return struct.pack(f"<{len(ids)}{code}", *ids)

        return _WordCache(pack)


def train_sentencepiece(words: Mapping[bytes, int], vocab_size: int) -> SentencePiece:
    """A lossless BPE model of at most `vocab_size` pieces, from counts of what `split_words` gave."""
    fragments: Counter[str] = Counter({" ": 1, "a": 1})  # The trainer cannot start from nothing.
    for word, count in words.items():
        for fragment in _FRAGMENTS.findall(_restore(word).decode()):
            fragments[fragment] += count
    alphabet = re.compile(f"[ {re.escape(_alphabet(fragments, (vocab_size - RESERVED) * 3 // 4))}]+")
    sentences: Counter[str] = Counter()
    for fragment, count in fragments.items():
        for sentence in alphabet.findall(fragment):
            sentences[sentence] += count
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=(f"{sentence}\t{count}" for sentence, count in sorted(sentences.items())),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
    )
    return SentencePiece(model.getvalue())


def _alphabet(fragments: Mapping[str, int], most: int) -> str:
    """The characters that get pieces of their own: all but those rarer than one in a million."""
    counts: Counter[str] = Counter()
    for fragment, count in fragments.items():
        for character in fragment:
            counts[character] += count
    least = counts.total() / 1e6
    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    return "".join([c for c in ranked if c not in _UNTRAINABLE and counts[c] >= least][:most])
