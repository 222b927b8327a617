"""What a MODEL becomes in `transformers`: the same function, in one of its families."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..configs import Config, UserError
from ..configs.families import FAMILIES
from ..configs.family import Family
from ..configs.translate import CONFIG_FILE, to_transformers
from ..data.huggingface import HuggingFace
from ..model import Network
from ..model.heads import MAX_LOGIT_SCALE
from .boxes import Box
from .foreign import join
from .imported import GENERATION_FILE, Imported
from .names import Link, links
from .preprocessing import Files, as_json, image_files, padding_id, text_ends, tokenizer_files, with_new_end, with_token
from .source import Native, Source, prompt_prefix, trained_context
from .weights import fill


@dataclass
class Conversion:
    source: Source
    config: Config
    """Of the model as it is exported."""
    settings: dict[str, Any]
    inputs: Files
    """The tokenizer and the image processor."""
    added: int | None = None
    """A new token, whose embedding is that of eos."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.settings["model_type"]].with_head(self.config.model.head)

    @cached_property
    def links(self) -> list[Link]:
        """The tensors to write."""
        return [link for link in links(self.family, self.config.model) if link.ours[0] in self._shapes]

    def files(self, dtype: str) -> Files:
        files = self.inputs | {CONFIG_FILE: as_json(self.settings | {"dtype": dtype, "torch_dtype": dtype})}
        if not (self.config.model.causal and self.config.model.head == "tokens"):
            return files
        ids = {key: value for key, value in self.settings.items() if key.endswith("_token_id")}
        if isinstance(self.source, Imported):
            ids = self.source.generation or ids
        elif self.config.model.chat:
            ids["eos_token_id"] = text_ends(self.source)
        return files | {GENERATION_FILE: as_json(ids)}

    def size(self, link: Link) -> int:
        return sum(self._shapes[name][link.expert is not None :].numel() for name in link.ours)

    def tensor(self, link: Link, dtype: torch.dtype) -> Tensor:
        parts = [self._weight(name, link.expert, dtype) for name in link.ours]
        return join(parts, link.theirs, self.family, self.config.model)

    def _weight(self, name: str, expert: int | None, dtype: torch.dtype) -> Tensor:
        shape, whole = self._shapes[name], self._stored.get(name)
        if whole is None:
            return torch.zeros(shape, dtype=dtype)
        corner = (expert or 0, *[0] * (len(whole) - 1))
        tensor = torch.empty(whole if expert is None else (1, *whole[1:]), dtype=dtype)
        fill(self.source, [Box(name, tuple(whole), corner, tensor)])
        require_finite(tensor, name, self.source)
        if name == "embedding.tokens.weight" and self.added is not None:
            end = tensor[self.source.tokenizer.eos_id, None]
            return torch.cat([tensor[: self.added], end, tensor[self.added + 1 :]])
        if name == "head.logit_scale":
            return tensor.clamp_max(MAX_LOGIT_SCALE)
        # A table of positions may have lost its unused first rows.
        return tensor[-shape[0] :] if expert is None else tensor[0]

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return _shapes(self.config)

    @cached_property
    def _stored(self) -> dict[str, torch.Size]:
        return _shapes(self.source.config)


def convert(source: Source) -> Conversion:
    if isinstance(source, Imported):
        kept = _without_paths(source.settings) | {"architectures": [source.family.architecture]}
        return Conversion(source, source.config, kept, tokenizer_files(source, source.config) | image_files(source))
    if not source.config.model.reads_text:
        return Conversion(source, source.config, to_transformers(source.config.model), image_files(source))

    config, tokenizer = exported_config(source), source.tokenizer
    model, prefix, files = config.model, prompt_prefix(config, tokenizer), tokenizer_files(source, config)
    pad, end, added = padding_id(source), tokenizer.eos_id, None
    if model.head == "contrast" and (end == 2 or end in prefix):
        # Their CLIP reads a caption at the first eos, or if eos is 2, at the highest id.
        if not files:
            raise UserError("their CLIP would not read a caption at its end; prepare the data with a tokenizer")
        files, added = with_new_end(files, source, config)
        end = added
    elif model.causal and model.head in ("labels", "reward") and pad is None and files:
        # Their decoders are read at the last token that is not padding, and ours at eos.
        files, added = with_token(files, "pad_token")
        pad = added
    if added is not None:
        config = config.replace({"model.vocab_size": max(model.vocab_size, added + 1)})
    ids = {"bos_token_id": (prefix or [tokenizer.start_id])[0], "eos_token_id": end}
    settings = to_transformers(config.model)
    settings.get("text_config", settings).update(ids, pad_token_id=end if pad is None and model.translates else pad)
    return Conversion(source, config, settings, files | image_files(source), added)


def exported_config(source: Native) -> Config:
    """Spelled so that a family fits it, with the same outputs."""
    config, model = source.config, source.config.model
    if not model.reads_text:
        return config
    tokenizer, changes = source.tokenizer, {}
    if model.position != "learned":
        changes["model.max_positions"] = trained_context(config)
    if model.head == "replaced":
        changes["model.architecture"] = "encoder"
    if model.translates and model.decoder_start is None:
        changes["model.decoder_start"] = tokenizer.eos_id
    if not model.translates and padding_id(source) != model.position_offset - 1:
        # Their RoBERTa would take some token for padding, and not count its position. As a BERT it has no offset.
        changes["model.position_offset"] = 0
    config = config.replace(changes)
    own_class = tokenizer.settings.get("tokenizer_class") if isinstance(tokenizer, HuggingFace) else None
    if to_transformers(config.model)["model_type"] == "qwen2" and not str(own_class).startswith("Qwen2"):
        # `transformers` gives every Qwen2 the rules of Qwen's own tokenizer. As a Llama it has more biases, of zero.
        return config.replace({"model.bias": "attention"})
    return config


def require_finite(tensor: Tensor, name: str, source: Source) -> Tensor:
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise UserError(f"cannot export {source.name}: {name} is not finite in {tensor.dtype}")
    return tensor


def _shapes(config: Config) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in Network(config.model).named_parameters()}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not key.endswith("name_or_path")}
    return {key: _without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}
