"""What every tokenizer offers, the three that need no library, and how one is read from its files."""

import hashlib
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..configs import UserError
from ..configs.fields import user_path
from .chat import Messages, Rendered, encode_turns, plain_turns
from .fields import BadRecord
from .manifest import Vocabulary, digest, token_dtype

if TYPE_CHECKING:
    from .fragments import FragmentCache

SENTENCEPIECE_FILE = "tokenizer.model"
HUGGING_FACE_FILE = "tokenizer.json"
HUGGING_FACE_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
CHAT_TEMPLATE_FILE = "chat_template.jinja"
PLAIN_FILE = "vocabulary.json"
FILES = (SENTENCEPIECE_FILE, HUGGING_FACE_FILE, *HUGGING_FACE_SETTINGS, CHAT_TEMPLATE_FILE, PLAIN_FILE)
SENTINELS = 100  # As in T5.

Ids = Sequence[int] | np.ndarray


class Tokenizer(ABC):
    """Every document is followed by `eos_id`, which `encode` never returns and `decode` leaves out."""

    kind: str
    vocab_size: int
    eos_id: int
    has_chat_template = False

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Ids) -> str: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files, by name, from which `load_tokenizer` makes this tokenizer again."""

    @abstractmethod
    def pieces(self) -> list[str]:
        """How each id is spelled. Tokenizers that agree on these give a model's rows the same meaning."""

    @property
    def prefix(self) -> list[int]:
        """What `transformers` would put before a text."""
        return []

    @property
    def start_id(self) -> int:
        """What `transformers` would continue if there were no text: bos, or failing that eos."""
        return (self.prefix or [self.eos_id])[0]

    def encode_prompt(self, text: str) -> list[int]:
        """Unlike a document, a prompt may spell out special tokens, if the tokenizer has any for that use."""
        return self.encode(text)

    def encode_sequel(self, text: str) -> list[int]:
        """The ids of a text that follows another, without the space that some tokenizers put at a start."""
        context, ids = self.encode("\n"), self.encode("\n" + text)
        return ids[len(context) :] if ids[: len(context)] == context else self.encode(text)

    def render(self, messages: Messages) -> Rendered:
        """A conversation in the tokenizer's own chat template, or else in ours."""
        return encode_turns(self, plain_turns(messages))

    def encode_word(self, word: str, first: bool) -> list[int]:
        """Of a sentence whose words have tags."""
        return self.encode(word) if first else self.encode_sequel(f" {word}")

    def encode_chat(self, messages: Messages, prefix: Sequence[int]) -> list[int]:
        """What a model sees before it answers. A tokenizer's own template writes the prefix itself."""
        try:
            return [*([] if self.has_chat_template else prefix), *self.render(messages).ids]
        except BadRecord as cause:
            raise UserError(str(cause)) from None

    @property
    def turn_end_id(self) -> int:
        """The id that ends an answer."""
        return self.eos_id

    def special_id(self, spelling: str) -> int | None:
        """The id of a special token, if there is one that is spelled so."""
        return None

    @cached_property
    def mask_id(self) -> int:
        """If the tokenizer has no mask, the first id past its own."""
        found = (self.special_id(spelling) for spelling in ("[MASK]", "<mask>"))
        return next((number for number in found if number is not None), self.vocab_size)

    @cached_property
    def sentinels(self) -> list[int]:
        """The ids that stand for T5's spans: the tokenizer's, or else the first past its own."""
        found = (self.special_id(f"<extra_id_{number}>") for number in itertools.count())
        own = [number for number in itertools.takewhile(lambda number: number is not None, found) if number is not None]
        return own or list(range(self.vocab_size, self.vocab_size + SENTINELS))

    def pack(self, texts: Sequence[bytes]) -> list[bytes]:
        """The ids of each UTF-8 text, as they are stored: `encode` for bulk work."""
        if self._cache is not None:
            return self._cache.pack(texts)
        return [np.array(self.encode(text.decode()), self.dtype).tobytes() for text in texts]

    @cached_property
    def _cache(self) -> "FragmentCache | None":
        """None unless encoding fragment by fragment gives exactly the ids of encoding the whole."""
        return None

    def count_bytes(self, ids: Ids) -> int:
        """The UTF-8 length of the text that the ids stand for."""
        return len(self.decode(ids).encode())

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(token_dtype(self.vocab_size))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_files(self.files())

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.kind, self.vocab_size, self.eos_id, self.fingerprint, sorted(self.files()))

    def _text_ids(self, ids: Ids) -> list[int]:
        """Without eos, and without the padding rows that a model's vocabulary may have."""
        array = np.asarray(ids, np.int64)
        return array[(array != self.eos_id) & (array < self.vocab_size)].tolist()

    def _plain_files(self, **settings: object) -> dict[str, bytes]:
        return {PLAIN_FILE: json.dumps({"kind": self.kind} | settings, indent=0).encode()}


class Bytes(Tokenizer):
    kind, vocab_size, eos_id = "bytes", 257, 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Ids) -> str:
        return bytes(self._text_ids(ids)).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return self._plain_files()

    def pieces(self) -> list[str]:
        """In GPT-2's alphabet: a visible byte is its own character, and the others follow from U+0100."""
        visible, others = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}, itertools.count(0x100)
        return [chr(byte if byte in visible else next(others)) for byte in range(256)] + ["</s>"]

    def pack(self, texts: Sequence[bytes]) -> list[bytes]:
        return [np.frombuffer(text, np.uint8).astype(self.dtype).tobytes() for text in texts]

    def count_bytes(self, ids: Ids) -> int:
        return len(self._text_ids(ids))


class Words(Tokenizer):
    """Whole words and line ends, as in WikiText and Penn Treebank. Spacing is lost, and so are rare words."""

    kind, eos_id = "words", 0
    UNKNOWN = "<unk>"  # Those corpora spell it out, so in the text it means what it says.
    PATTERN = r"\n|[^ \t\n\r\f\x0b]+"
    split = staticmethod(re.compile(PATTERN).findall)

    def __init__(self, words: list[str]) -> None:
        self._words = words
        self._spellings = ["", self.UNKNOWN, *words]
        self._ids = {word: number for number, word in enumerate(self._spellings)}
        self.vocab_size = len(self._spellings)

    def encode(self, text: str) -> list[int]:
        known, unknown = self._ids.get, self._ids[self.UNKNOWN]
        return [known(word, unknown) for word in self.split(text)]

    def decode(self, ids: Ids) -> str:
        text = " ".join(self._spellings[number] for number in self._text_ids(ids))
        return text.replace(" \n", "\n").replace("\n ", "\n")

    def files(self) -> dict[str, bytes]:
        return self._plain_files(words=self._words)

    def pieces(self) -> list[str]:
        """With its spaces, the name of eos can be no word."""
        return ["<end of text>", *self._spellings[1:]]


class Numbers(Tokenizer):
    """Stands in for the unknown tokenizer of data that came as ids: its text is the ids, written out."""

    kind = "ids"

    def __init__(self, vocab_size: int, eos_id: int) -> None:
        self.vocab_size, self.eos_id = vocab_size, eos_id

    def encode(self, text: str) -> list[int]:
        if not all(word.isdecimal() and int(word) < self.vocab_size for word in text.split()):
            raise UserError(
                "this data came as token ids without a tokenizer, so text must be ids below "
                f"{self.vocab_size}, such as '12 7 3'; to use words, prepare it with --tokenizer"
            )
        return [int(word) for word in text.split()]

    def decode(self, ids: Ids) -> str:
        return " ".join(map(str, self._text_ids(ids)))

    def count_bytes(self, ids: Ids) -> int:
        return 0

    def files(self) -> dict[str, bytes]:
        return self._plain_files(vocab_size=self.vocab_size, eos_id=self.eos_id)

    def pieces(self) -> list[str]:
        return list(map(str, range(self.vocab_size)))


def load_tokenizer(folder: str | Path) -> Tokenizer:
    """The tokenizer kept in a dataset, a checkpoint or a Hugging Face folder."""
    return tokenizer_from_files(read_tokenizer_files(user_path(folder)), str(folder))


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}


def tokenizer_from_files(files: Mapping[str, bytes], where: str) -> Tokenizer:
    try:
        if HUGGING_FACE_FILE in files:
            from .huggingface import HuggingFace

            return HuggingFace(files)
        if SENTENCEPIECE_FILE in files:
            from .subwords import SentencePiece

            return SentencePiece(files[SENTENCEPIECE_FILE])
        if PLAIN_FILE in files:
            settings = json.loads(files[PLAIN_FILE])
            return {plain.kind: plain for plain in (Bytes, Words, Numbers)}[settings.pop("kind")](**settings)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot use the tokenizer in {where}: {error}") from None
    raise UserError(f"{where} has no tokenizer: no {SENTENCEPIECE_FILE}, {HUGGING_FACE_FILE} or {PLAIN_FILE}")


def fingerprint_files(files: Mapping[str, bytes]) -> str:
    return digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})
