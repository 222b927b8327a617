"""Any of our tokenizers as the files that `transformers` loads, giving the same ids."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from ..configs import UserError
from .chat import PLAIN_TEMPLATE
from .huggingface import HuggingFace
from .subwords import SentencePiece
from .tokenizer import CHAT_TEMPLATE_FILE, HUGGING_FACE_FILE, HUGGING_FACE_SETTINGS, Tokenizer, Words

# The class that takes tokenizer.json as it is. The others build a pipeline of their own around its vocabulary.
_GENERIC = "PreTrainedTokenizerFast"
_PROBES = [
    "def f(x):\n\tif x:\r\n        return [1,  23, 4.5e6]  # the end\n\n\n",
    "  Déjà vu, naïve e\u0301, 日本語, 🙂👩\u200d🔬 \u2581\xa0\x00 ",
    "<s> a</s> <unk> <0x41> <end of text>",
    *(" " * count + "a" for count in range(40)),
]


def portable_files(
    tokenizer: Tokenizer,
    prefix: Sequence[int],
    max_positions: int,
    *,
    noise: str | None = None,
    chat: bool = False,
    suffix: bool = False,
) -> dict[str, bytes]:
    """The new tokenizer puts `prefix` before every text, and with `suffix` eos after it.

    It has the tokens that the `noise` needs, and with `chat` a chat template.
    """
    pieces, files = tokenizer.pieces(), {}
    if isinstance(tokenizer, HuggingFace):
        files = tokenizer.files()
        library = tokenizers.Tokenizer.from_buffer(files[HUGGING_FACE_FILE])
        private = ("_file", "name_or_path", "auto_map")
        settings = {key: value for key, value in tokenizer.settings.items() if not key.endswith(private)}
    else:
        library = _convert(tokenizer, pieces)
        settings = {"eos_token": pieces[tokenizer.eos_id], "split_special_tokens": True}
        settings["clean_up_tokenization_spaces"] = False
    first, last = list(prefix), [tokenizer.eos_id] if suffix else []
    spelled: list[Any] = [library.id_to_token(number) for number in first]
    bare, whole = library.encode("a", add_special_tokens=False).ids, library.encode("a").ids
    if (first and first != whole[: len(first)]) or (last and whole != first + bare + last):
        _frame_texts(library, first, last)
        settings = {key: value for key, value in settings.items() if key not in ("add_bos_token", "add_eos_token")}
        settings |= {"bos_token": spelled[0]} if first else {}
    if suffix and not settings.get("pad_token"):
        settings["pad_token"] = settings["eos_token"]
    if noise == "spans":
        sentinels = {number: f"<extra_id_{place}>" for place, number in enumerate(tokenizer.sentinels)}
        _add_tokens(library, sentinels)
    elif noise:
        [settings["mask_token"]] = _add_tokens(library, {tokenizer.mask_id: "<mask>"})
    if chat and not tokenizer.has_chat_template:
        opening = "{{ " + json.dumps("".join(spelled), ensure_ascii=False) + " }}"
        files[CHAT_TEMPLATE_FILE] = (opening + PLAIN_TEMPLATE).encode()
    if chat or noise:  # Templates and users spell these tokens out.
        settings.pop("split_special_tokens", None)
    settings |= {"tokenizer_class": _GENERIC, "model_max_length": max_positions}
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    return files | {
        HUGGING_FACE_FILE: library.to_str().encode(),
        HUGGING_FACE_SETTINGS[0]: json.dumps(settings, indent=2).encode(),
    }


def _frame_texts(library: Any, first: list[int], last: list[int]) -> None:
    sides = {name: ids for name, ids in [("bos", first), ("eos", last)] if ids}
    tokens = [{"id": name, "ids": ids, "tokens": list(map(library.id_to_token, ids))} for name, ids in sides.items()]
    single = ["bos"] * bool(first) + ["$A"] + ["eos"] * bool(last)
    library.post_processor = processors.TemplateProcessing(
        single, single + (["$B:1", "eos:1"] if last else ["bos", "$B:1"]), tokens
    )
    library.add_special_tokens([token for side in tokens for token in side["tokens"]])


def _add_tokens(library: Any, wanted: dict[int, str]) -> list[str]:
    """Make these ids special tokens, under the given spellings if they are new. Gives their spellings."""
    spellings = [library.id_to_token(number) or spelling for number, spelling in wanted.items()]
    special = library.get_added_tokens_decoder()
    for number, spelling in zip(wanted, spellings, strict=True):
        if number not in special:  # The space before it belongs to the word that it hides.
            library.add_special_tokens([AddedToken(spelling, lstrip=True, normalized=False)])
        if library.token_to_id(spelling) != number:
            raise UserError(f"the tokenizer cannot be exported: {spelling} would not get the id {number}")
    return spellings


def _convert(tokenizer: Tokenizer, pieces: list[str]) -> Any:
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    if isinstance(tokenizer, SentencePiece):
        library = _sentencepiece(tokenizer, vocabulary)
    else:
        library = _words(vocabulary) if isinstance(tokenizer, Words) else _bytes(vocabulary)
    library.add_special_tokens([pieces[tokenizer.eos_id]])
    library.encode_special_tokens = True
    for text in _PROBES:
        if library.encode(text).ids != tokenizer.encode(text):
            raise UserError(f"the {tokenizer.kind} tokenizer cannot be exported: it would give other ids for {text!r}")
    return library


def _bytes(vocabulary: dict[str, int]) -> Any:
    library: Any = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.decoder = decoders.ByteLevel()
    return library


def _words(vocabulary: dict[str, int]) -> Any:
    library: Any = tokenizers.Tokenizer(models.WordLevel(vocabulary, Words.UNKNOWN))
    library.pre_tokenizer = pre_tokenizers.Split(Regex(Words.PATTERN), "removed", invert=True)
    # No word begins with a space, so this WordPiece only puts one between them.
    spaced = [decoders.WordPiece(" ", cleanup=False), decoders.Fuse()]
    library.decoder = decoders.Sequence([*spaced, decoders.Replace(" \n", "\n"), decoders.Replace("\n ", "\n")])
    return library


def _sentencepiece(tokenizer: SentencePiece, vocabulary: dict[str, int]) -> Any:
    """Pieces are spelled with real spaces, so that U+2581 in a text can stay itself."""
    proto = tokenizer.proto
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    unsupported = {
        "a model_type other than bpe": trainer.model_type != trainer.BPE,
        f"normalization_rule_name={spec.name}": spec.precompiled_charsmap,
        "remove_extra_whitespaces": spec.remove_extra_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "user_defined_symbols": any(piece.type in (piece.USER_DEFINED, piece.UNUSED) for piece in proto.pieces),
    }
    if found := [name for name, present in unsupported.items() if present]:
        raise UserError(f"a SentencePiece tokenizer with {', '.join(found)} cannot be exported with the same ids")

    spelled = list(zip(tokenizer.pieces(), proto.pieces, strict=True))
    scores = {text: piece.score for text, piece in spelled if piece.type == piece.NORMAL}
    merges = [merge for text in sorted(scores, key=lambda text: -scores[text]) if (merge := _last_merge(text, scores))]
    unknown = next(text for text, piece in spelled if piece.type == piece.UNKNOWN)
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    library: Any = tokenizers.Tokenizer(model)
    before: list[Any] = [] if tokenizer.space_as_bytes else [normalizers.Replace("\u2581", " ")]
    after: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        before.append(normalizers.Prepend(" "))
        after.append(decoders.Strip(" ", 1, 0))
    library.normalizer, library.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return library


def _last_merge(piece: str, scores: Mapping[str, float]) -> tuple[str, str] | None:
    """The two halves from which SentencePiece makes a piece, if it ever does.

    Until a piece is made, nothing outside it has merged with its inside, so they are the same in every context.
    Listing other pairs too would rank them apart, where SentencePiece takes the leftmost.
    """
    parts = list(piece)
    while len(parts) > 2:
        joined = [scores.get(left + right, -math.inf) for left, right in pairwise(parts)]
        if (best := max(joined)) == -math.inf:
            return None
        at = joined.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return (parts[0], parts[1]) if len(parts) == 2 and all(part in scores for part in parts) else None
