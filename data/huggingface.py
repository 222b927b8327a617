"""Hugging Face tokenizers, through the `tokenizers` library alone."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers

from ..configs import UserError
from .chat import Messages, Rendered, Template
from .fields import BadRecord
from .tokenizer import CHAT_TEMPLATE_FILE, HUGGING_FACE_FILE, HUGGING_FACE_SETTINGS, Ids, Tokenizer

if TYPE_CHECKING:
    from .fragments import FragmentCache

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_BREAK = "\ufdd0\U0010ffff"  # Inside a special token's spelling, it keeps that text. Unicode has these for such uses.


class HuggingFace(Tokenizer):
    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._library = tokenizers.Tokenizer.from_buffer(files[HUGGING_FACE_FILE])
        self._library.no_truncation()
        self._library.no_padding()
        self._library.encode_special_tokens = True
        vocabulary = self._library.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1

        settings, special, model = (json.loads(files.get(name, "{}")) for name in HUGGING_FACE_SETTINGS)
        self._eos = self._find_eos(special | settings, model)
        self.eos_id = vocabulary[self._eos]
        self.settings = special | settings | {"eos_token": self._eos}
        settings = json.dumps(self.settings, indent=2, sort_keys=True)
        self._files = {name: files[name] for name in (HUGGING_FACE_FILE, CHAT_TEMPLATE_FILE) if name in files}
        self._files[HUGGING_FACE_SETTINGS[0]] = settings.encode()
        self.added = {token.content: number for number, token in self._library.get_added_tokens_decoder().items()}
        self.has_chat_template = bool(self._template_source)

    def _find_eos(self, settings: dict[str, Any], model: dict[str, Any]) -> str:
        named = [settings.get("eos_token"), model.get("eos_token_id"), settings.get("sep_token")]
        for token in [*named, *_USUAL_ENDS]:
            if isinstance(token, dict):
                token = token.get("content")
            elif isinstance(token, int) and token >= 0:
                token = self._library.id_to_token(token)
            if isinstance(token, str) and self._library.token_to_id(token) is not None:
                return token
        raise ValueError(f"it has no token to end documents with; set eos_token in {HUGGING_FACE_SETTINGS[0]}")

    def encode(self, text: str) -> list[int]:
        ids = self._library.encode(text, add_special_tokens=False).ids
        if self.eos_id not in ids:
            return ids
        # Some vocabularies, such as T5's, also hold eos as an ordinary piece. Cut the text inside it.
        inside = f"(?<={re.escape(self._eos[0])})(?={re.escape(self._eos[1:])})"
        parts = (self._library.encode(part, add_special_tokens=False).ids for part in re.split(inside, text))
        return [number for part in parts for number in part if number != self.eos_id]

    def decode(self, ids: Ids) -> str:
        return self._library.decode(self._text_ids(ids), skip_special_tokens=False)

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def pieces(self) -> list[str]:
        return [(self._library.id_to_token(n) or "").replace("\u2581", " ") for n in range(self.vocab_size)]

    @property
    def prefix(self) -> list[int]:
        encoded = self._library.encode("a")
        return encoded.ids[: [*encoded.special_tokens_mask, 0].index(0)]

    def encode_prompt(self, text: str) -> list[int]:
        if self.settings.get("split_special_tokens"):
            return self.encode(text)
        return self._for_prompts.encode(text, add_special_tokens=False).ids

    @property
    def start_id(self) -> int:
        token = self.named_tokens.get("bos_token")
        found = self._library.token_to_id(token) if token else None
        return self.eos_id if found is None else found

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the like."""
        named = {
            key: token.get("content") if isinstance(token, dict) else token for key, token in self.settings.items()
        }
        return {key: token for key, token in named.items() if key.endswith("_token") and isinstance(token, str)}

    def special_id(self, spelling: str) -> int | None:
        return self.added.get(spelling)

    def render(self, messages: Messages) -> Rendered:
        return self._template.encode(messages) if self.has_chat_template else super().render(messages)

    @property
    def turn_end_id(self) -> int:
        try:
            return self.added.get(self._template.ending, self.eos_id) if self.has_chat_template else self.eos_id
        except BadRecord as cause:
            raise UserError(str(cause)) from None

    def escape(self, text: str) -> str:
        """Keep `encode_spans` from reading special tokens in this text."""
        return self._specials.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def encode_spans(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[range]]:
        """The ids of a text that spells special tokens, and which of them hold each span of its characters."""
        encoded = (self._for_escaped if _BREAK in text else self._for_prompts).encode(text, add_special_tokens=False)
        ids, offsets, places = encoded.ids, encoded.offsets, []
        for start, stop in spans:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            if first < len(ids) and offsets[first][0] < start and ids[first] in self.added.values():
                first += 1  # It has only swallowed the spaces after it.
            places.append(range(first, bisect_left(offsets, stop, key=lambda offset: offset[0])))
        return ids, places

    @property
    def _template_source(self) -> str:
        source = self._files.get(CHAT_TEMPLATE_FILE, b"").decode() or self.settings.get("chat_template") or ""
        return source if isinstance(source, str) else {s["name"]: s["template"] for s in source}.get("default", "")

    @cached_property
    def _template(self) -> Template:
        return Template(self._template_source, self)

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        added = self._library.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(token) for token in [self._eos, *(t.content for t in added if t.special)]))

    @cached_property
    def _for_prompts(self) -> tokenizers.Tokenizer:
        # A post-processor would take the spaces out of the offsets.
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self._library.to_str()) | {"post_processor": None}))

    @cached_property
    def _for_escaped(self) -> tokenizers.Tokenizer:
        """It looks for special tokens first, and only then removes the breaks."""
        parts = json.loads(self._for_prompts.to_str())
        for token in parts["added_tokens"]:
            token["normalized"] &= not token["special"]
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        parts["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [parts["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(parts))

    @cached_property
    def _cache(self) -> "FragmentCache | None":
        """Most tokenizers split text before each space that follows a word, and encode the splits apart."""
        from .fragments import FragmentCache

        library: Any = self._library
        added = [token for token in library.get_added_tokens_decoder().values() if not token.special]
        if (
            library.pre_tokenizer is None
            or type(library.normalizer).__name__ not in ("NoneType", "NFC", "BertNormalizer")
            or any(token.rstrip or " " in token.content.lstrip(" ") for token in added)
        ):
            return None

        def splits(*texts: str) -> list[str]:
            return [split for text in texts for split, _ in library.pre_tokenizer.pre_tokenize_str(text)]

        visible = range(0x21, 0x7F)
        probe = [f" {start}{chr(end)}" for end in visible for start in ("", " ", "\n", "a", "A", "1", ".", "é")]
        if splits("".join(probe)) != splits(*probe):
            return None
        cuts = np.zeros((256, 256), bool)
        cuts[visible, ord(" ")] = True
        return FragmentCache(cuts, self.encode, self.dtype)
