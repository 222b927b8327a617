"""The files with which `transformers` gives a model the inputs that it gets here: its tokenizer, and its pixels."""

import json
import logging
from typing import Any

import tokenizers

from ..configs import Config
from ..configs.translate import IMAGE_FILES
from ..data.huggingface import HuggingFace
from ..data.portable import portable_files
from ..data.tokenizer import HUGGING_FACE_FILE, HUGGING_FACE_SETTINGS, Numbers
from .imported import Imported
from .source import Source, prompt_prefix

log = logging.getLogger("manyheads")

Files = dict[str, bytes]


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"


def tokenizer_files(source: Source, config: Config) -> Files:
    model = config.model
    if not model.reads_text:
        return {}
    if isinstance(tokenizer := source.tokenizer, Numbers):
        log.warning(f"warning: {source.name} knows only token ids, so it is exported without a tokenizer")
        return {}
    noise = config.data.noise if model.head == "tokens" else None
    if not model.causal and model.head == "tokens" and tokenizer.mask_id < model.vocab_size:
        noise = "masks"
    open_ended = model.architecture == "decoder" and (model.head == "tokens" or isinstance(source, Imported))
    prefix, suffix = prompt_prefix(config, tokenizer), not (open_ended or model.chat)
    files = portable_files(tokenizer, prefix, model.max_positions, noise=noise, chat=model.chat, suffix=suffix)
    if isinstance(source, Imported) and model.token_types > 1:
        # It may have learned to tell two texts apart by their types.
        files = _with_setting(files, "model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    pad = padding_id(source)
    return files if pad is None else with_token(files, "pad_token", pad)[0]


def padding_id(source: Source) -> int | None:
    """The tokenizer's own, unless that also ends texts."""
    tokenizer = source.tokenizer
    named = tokenizer.named_tokens.get("pad_token", "") if isinstance(tokenizer, HuggingFace) else ""
    found = (tokenizer.special_id(spelling) for spelling in (named, "<pad>", "[PAD]"))
    return next((number for number in found if number not in (None, *text_ends(source))), None)


def text_ends(source: Source) -> list[int]:
    end = source.tokenizer.eos_id
    return list(dict.fromkeys([end, source.tokenizer.turn_end_id if source.config.model.chat else end]))


def with_token(files: Files, role: str, number: int | None = None) -> tuple[Files, int]:
    """With this token as the `pad_token` or the like, or by default with a new one. Also gives its id."""
    library: Any = tokenizers.Tokenizer.from_buffer(files[HUGGING_FACE_FILE])
    spelling = f"<|{role}|>" if number is None else library.id_to_token(number)
    if number is None:
        library.add_special_tokens([spelling])
        files = files | {HUGGING_FACE_FILE: library.to_str().encode()}
    return _with_setting(files, role, spelling), library.token_to_id(spelling)


def _with_setting(files: Files, key: str, value: Any) -> Files:
    return files | {HUGGING_FACE_SETTINGS[0]: as_json(json.loads(files[HUGGING_FACE_SETTINGS[0]]) | {key: value})}


def with_new_end(files: Files, source: Source, config: Config) -> tuple[Files, int]:
    """With a new token after each text, in place of eos."""
    files, end = with_token(files, "eos_token")
    prefix = prompt_prefix(config, source.tokenizer)
    return portable_files(HuggingFace(files), prefix, config.model.max_positions, suffix=True), end


def image_files(source: Source) -> Files:
    """CLIP's processor is the one that takes the central square, as evaluation does."""
    model = source.config.model
    if not (size := model.image_size):
        return {}
    if own := [name for name in IMAGE_FILES if isinstance(source, Imported) and (source.folder / name).exists()]:
        return {name: (source.folder / name).read_bytes() for name in own}
    settings = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": size},
        "crop_size": {"height": size, "width": size},
        "resample": 2,  # Bilinear.
        "do_convert_rgb": model.channels == 3,
        "image_mean": (model.image_mean * 3)[: model.channels],
        "image_std": (model.image_std * 3)[: model.channels],
    }
    return {IMAGE_FILES[0]: as_json(settings)}
