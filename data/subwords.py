"""SentencePiece: encoding with any model, and training a lossless one."""

import io
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import sentencepiece

from .tokenizer import SENTENCEPIECE_FILE, Ids, Tokenizer

if TYPE_CHECKING:
    from .fragments import FragmentCache

RESERVED = 3 + 256  # <unk>, <s>, </s> and a piece for each byte.

_SPACE = "\u2581"  # How SentencePiece writes a space, and so what it turns into one.
_UNTRAINABLE = "\t\0\u2581\u2585"  # These have meanings to the trainer. They are encoded as bytes.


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
        first, *others = text.split(_SPACE) if _SPACE in text and self.space_as_bytes else [text]
        ids = self._library.Encode(first)
        for other in others:
            ids += self.space_as_bytes + self._library.Encode(other)
        return ids

    def decode(self, ids: Ids) -> str:
        return self._library.Decode(self._text_ids(ids))

    def files(self) -> dict[str, bytes]:
        return {SENTENCEPIECE_FILE: self._model}

    def pieces(self) -> list[str]:
        return [piece.piece.replace(_SPACE, " ") for piece in self.proto.pieces]

    @property
    def prefix(self) -> list[int]:
        return [self._library.bos_id()] if self._library.bos_id() >= 0 else []

    def special_id(self, spelling: str) -> int | None:
        number = self._library.PieceToId(spelling)
        return number if self._library.IsControl(number) else None

    def pack(self, texts: Sequence[bytes]) -> list[bytes]:
        if self._cache is not None and not self.space_as_bytes:
            texts = [self._library.Normalize(text.decode()).replace(_SPACE, " ").encode() for text in texts]
        return super().pack(texts)

    def count_bytes(self, ids: Ids) -> int:
        return int(self._piece_bytes[np.asarray(ids, np.int64)].sum())

    @cached_property
    def proto(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self._model)  # pyright: ignore

    @cached_property
    def space_as_bytes(self) -> list[int]:
        """Ids that decode to U+2581 itself, if the model takes all other text as it is."""
        spec = self.proto.normalizer_spec
        normalises = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
        if normalises or not self.proto.trainer_spec.byte_fallback:
            return []
        return [self._library.PieceToId(f"<0x{byte:02X}>") for byte in _SPACE.encode()]

    @cached_property
    def _piece_bytes(self) -> np.ndarray:
        def length(piece: Any) -> int:
            special = {piece.BYTE: 1, piece.UNKNOWN: 1, piece.CONTROL: 0}
            return special.get(piece.type, len(piece.piece.replace(_SPACE, " ").encode()))

        return np.array([length(piece) for piece in self.proto.pieces])

    @cached_property
    def _cache(self) -> "FragmentCache | None":
        from .fragments import FragmentCache

        proto = self.proto
        if (
            proto.trainer_spec.model_type != proto.trainer_spec.BPE  # Unigram's sums round by context.
            or not proto.normalizer_spec.escape_whitespaces
            or any(piece.type == piece.UNUSED for piece in proto.pieces)
        ):
            return None
        if self.space_as_bytes:
            return FragmentCache(self._cuts(), self.encode, self.dtype)
        bare = type(proto).FromString(self._model)  # `pack` normalises the text before it is cut.
        bare.normalizer_spec.precompiled_charsmap = b""
        bare.normalizer_spec.add_dummy_prefix = bare.normalizer_spec.remove_extra_whitespaces = False
        library: Any = sentencepiece.SentencePieceProcessor(model_proto=bare.SerializeToString())
        return FragmentCache(self._cuts(), library.Encode, self.dtype)

    def _cuts(self) -> np.ndarray:
        """BPE never merges across two bytes that are not neighbours in any piece."""
        cuts = np.ones((256, 256), bool)
        merged = (p.piece for p in self.proto.pieces if p.type in (p.NORMAL, p.USER_DEFINED))
        pieces = [piece.replace(_SPACE, " ").encode() for piece in merged]
        if not self.proto.trainer_spec.byte_fallback:  # A run of unknown characters is one <unk>.
            known = np.isin(np.arange(256), [piece[0] for piece in pieces if len(piece) == 1])
            cuts &= known[:, None] | known
        spelled = np.frombuffer(b"\xff".join(pieces), np.uint8)
        cuts[spelled[:-1], spelled[1:]] = False
        cuts[:, 0x80:0xC0] = False  # Inside a character.
        return cuts


def training_cuts() -> np.ndarray:
    """Where the pieces that we train must end: at a word's spaces, at line breaks, and around punctuation."""
    space, breaks, letter, mark = (
        np.isin(np.arange(256), list(characters.encode()))
        for characters in (" ", "\r\n", string.ascii_letters, string.punctuation + string.digits)
    )
    around_marks = np.outer(letter, mark) | np.outer(mark, letter)
    return np.outer(~space, space) | (breaks[:, None] != breaks) | around_marks


def train_sentencepiece(counts: Mapping[bytes, int], vocab_size: int) -> SentencePiece:
    """A lossless BPE model of at most `vocab_size` pieces, from counts of text cut at `training_cuts`."""
    fragments = {" a": 1} | {fragment.decode(): count for fragment, count in counts.items()}  # Never empty.
    alphabet = re.compile(f"[ {re.escape(_alphabet(fragments, (vocab_size - RESERVED) * 3 // 4))}]{{1,64}}")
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
        vocab_size=min(vocab_size, 2**24),  # More than a sample can fill; the trainer refuses 2^31.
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
