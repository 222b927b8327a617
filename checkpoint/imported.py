"""A Hugging Face model: its settings, its tokenizer, and which tensors it has. Nothing here imports torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ..configs import Config, UserError, config_from_dict, hub
from ..configs.arithmetic import layer_weights
from ..configs.families import FAMILIES
from ..configs.family import Family
from ..configs.translate import CONFIG_FILE, IMAGE_FILES, read_json, read_model
from ..data.tokenizer import FILES, Numbers, Tokenizer, load_tokenizer
from . import store
from .names import Link, copies, is_buffer, links, modern, spelled_out

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
SMALL_FILES = {CONFIG_FILE, GENERATION_FILE, WEIGHT_INDEX, *IMAGE_FILES, *FILES}
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# With which a Hugging Face model is evaluated, unless its context is shorter.
_SEQ_LEN, _BATCH = 1024, 8


class Stored(NamedTuple):
    file: str
    key: str
    shape: tuple[int, ...]
    dtype: str


@dataclass
class Imported:
    name: str
    folder: Path
    on_hub: bool = False

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG_FILE)

    @cached_property
    def config(self) -> Config:
        model = read_model(self.folder, self.name).model_copy(update={"pretrained": self.name})
        values: dict[str, Any] = {"train.batch": _BATCH}
        if model.reads_text:
            values["data.seq_len"] = min(_SEQ_LEN, model.max_positions)
        if self.settings.get("dtype", self.settings.get("torch_dtype")) not in ("bfloat16", "float16"):
            values["train.precision"] = "fp32"
        return config_from_dict({"model": Config(model=model).to_dict()["model"], **values})

    @cached_property
    def family(self) -> Family:
        return FAMILIES[self.settings["model_type"]].with_head(self.config.model.head)

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("tokenizer*")) or any(self.folder.glob("vocab*"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A model that was saved without one reads and writes ids."""
        if self.has_tokenizer:
            return load_tokenizer(self.folder)
        size = self.config.model.vocab_size if self.config.model.reads_text else 0
        ends = _listed((self.settings.get("text_config") or self.settings).get("eos_token_id"))
        return Numbers(size, next((end for end in ends if end < size), size))

    @cached_property
    def generation(self) -> dict[str, Any]:
        return read_json(self.folder / GENERATION_FILE) if (self.folder / GENERATION_FILE).exists() else {}

    @property
    def ends(self) -> list[int]:
        return _listed((self.generation or self.settings).get("eos_token_id")) or [self.tokenizer.eos_id]

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """By their usual names without the family's `base`. This fetches the weights, and reads only their headers."""
        tensors = {}
        for name in self._weight_files:
            try:
                with safe_open(self.folder / name, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 (it cannot be iterated)
                        header = file.get_slice(key)
                        dtype = _FLOATS.get(header.get_dtype()) or header.get_dtype()
                        tensors[self.short(modern(key))] = Stored(name, key, tuple(header.get_shape()), dtype)
            except (SafetensorError, OSError) as error:
                raise UserError(f"{self.folder / name} is missing or damaged: {error}") from None
        for other, usual in self.copies.items():
            if other in tensors:
                tensors.setdefault(usual, tensors[other])
        if self.settings.get("tie_word_embeddings") and "shared.weight" in tensors:
            # A T5 whose head is unscaled may be tied or not, and only its file says which.
            tensors.setdefault("lm_head.weight", tensors["shared.weight"])
        return {name: stored for name, stored in tensors.items() if not is_buffer(name)}

    def short(self, theirs: str) -> str:
        return theirs.removeprefix(self.family.base)

    @cached_property
    def copies(self) -> dict[str, str]:
        return {self.short(other): self.short(usual) for other, usual in copies(self.family, self.config.model).items()}

    @cached_property
    def links(self) -> dict[str, list[Link]]:
        """Where each of our weights would be."""
        found: dict[str, list[Link]] = {}
        for link in links(self.family, self.config.model):
            for ours in link.ours:
                found.setdefault(ours, []).append(link)
        return found

    def files(self) -> list[str]:
        return [name for name in SMALL_FILES if (self.folder / name).exists()] + self._weight_files

    def identity(self) -> dict[str, store.File]:
        return {name: store.describe_file(self.folder / name) for name in [CONFIG_FILE, *self._weight_files]}

    def has(self, weight: str) -> bool:
        return any(self.short(link.theirs) in self.tensors for link in self.links.get(weight, ()))

    @property
    def is_bare(self) -> bool:
        """Whether it names another class than that of our head, which it may then lack."""
        return self.family.architecture not in (self.settings.get("architectures") or [])

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """That the tensors are those of the config, no more and no fewer. They come without hashes."""
        model, family, tensors, count = self.config.model, self.family, self.tensors, 0
        required = spelled_out(family, model, family.names if self.is_bare else {**family.names, **family.head.names})
        wanted = [self.short(link.theirs) for link in required]
        problems = [f"lacks {name}" for name in wanted if name not in tensors and f"{name}.weight" not in tensors]
        owners = {self.short(link.theirs): link.ours[0] for link in links(family, model)}
        for name, stored in tensors.items():
            if name not in owners:
                if name not in self.copies and not name.startswith(family.unused + family.zeros):
                    problems.append(f"has {stored.key}, which {family.architecture} has not")
            elif stored.dtype not in _FLOATS.values():
                problems.append(f"has {stored.key} in {stored.dtype}")
            elif not owners[name].startswith("head."):
                count += math.prod(stored.shape)
        described = sum(sum(layer_weights(model, layer, padded=False)) for layer in range(model.blocks + 1))
        if count != described:
            problems.append(f"has {count:,} parameters before its head where its {CONFIG_FILE} describes {described:,}")
        if problems:
            raise UserError(f"cannot import {self.name}: it {problems[0]}")

    @cached_property
    def _weight_files(self) -> list[str]:
        names = [WEIGHTS]
        if (self.folder / WEIGHT_INDEX).exists() and not (self.folder / WEIGHTS).exists():
            places = read_json(self.folder / WEIGHT_INDEX).get("weight_map")
            names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
            if not names or any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
                raise UserError(f"{self.folder / WEIGHT_INDEX} does not list safetensors files of its own folder")
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            hub.fetch(self.name, names, progress=True)
        if names == [WEIGHTS] and not (self.folder / WEIGHTS).exists():
            raise UserError(
                f"{self.name} has no {WEIGHTS}. A pytorch_model.bin is a pickle, which can run code, and is never "
                "opened; if you trust it, load it in `transformers` and call save_pretrained"
            )
        return names


def _listed(ids: Any) -> list[int]:
    return [number for number in (ids if isinstance(ids, list) else [ids]) if isinstance(number, int)]
