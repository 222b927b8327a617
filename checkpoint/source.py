"""What a MODEL names: one of our checkpoints, or a Hugging Face model. Nothing here imports torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ..configs import Config, UserError, config_from_dict, hub
from ..configs.arithmetic import parameters
from ..configs.families import FAMILIES, Family
from ..configs.load import is_run
from ..configs.pretrained import locate, not_a_model
from ..configs.translate import CONFIG_FILE, from_transformers, read_json
from ..data.tokenizer import FILES, Numbers, Tokenizer, load_tokenizer
from . import store
from .names import is_buffer, modules

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"

_SMALL_FILES = {CONFIG_FILE, GENERATION_FILE, WEIGHT_INDEX, *FILES}
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# With which a Hugging Face model is evaluated, unless its context is shorter.
_SEQ_LEN, _BATCH = 1024, 8


@dataclass
class Native:
    name: str
    folder: Path

    @cached_property
    def manifest(self) -> store.Manifest:
        return store.read_manifest(self.folder)

    @cached_property
    def config(self) -> Config:
        return config_from_dict(self.manifest.config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        store.verify(self.folder, self.manifest, self.manifest.files.keys() & set(FILES))
        return load_tokenizer(self.folder)

    @property
    def ends(self) -> list[int]:
        """The ids that end a generated text."""
        return [self.tokenizer.eos_id]

    def files(self) -> list[str]:
        """All that is needed to load it."""
        return [store.MANIFEST, *store.weight_files(self.manifest)]

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Ranks share out the hashing."""
        store.verify(self.folder, self.manifest, store.weight_files(self.manifest)[rank::ranks])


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
        model = from_transformers(self.settings, self.name)
        values: dict[str, Any] = {"data.seq_len": min(_SEQ_LEN, model.max_positions), "train.batch": _BATCH}
        if self.settings.get("dtype", self.settings.get("torch_dtype")) not in ("bfloat16", "float16"):
            values["train.precision"] = "fp32"
        return config_from_dict({"model": model.model_dump() | {"pretrained": self.name}, **values})

    @property
    def family(self) -> Family:
        return FAMILIES[self.settings["model_type"]]

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("tokenizer*")) or any(self.folder.glob("vocab*"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A model that was saved without one reads and writes ids."""
        if self.has_tokenizer:
            return load_tokenizer(self.folder)
        size = self.config.model.vocab_size
        return Numbers(size, next((end for end in _listed(self.settings.get("eos_token_id")) if end < size), size))

    @cached_property
    def generation(self) -> dict[str, Any]:
        return read_json(self.folder / GENERATION_FILE) if (self.folder / GENERATION_FILE).exists() else {}

    @property
    def ends(self) -> list[int]:
        return _listed((self.generation or self.settings).get("eos_token_id")) or [self.tokenizer.eos_id]

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """By their names without the family's `base`. This fetches the weights, and reads only their headers."""
        tensors = {}
        for name in self._weight_files:
            try:
                with safe_open(self.folder / name, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 (it cannot be iterated)
                        header = file.get_slice(key)
                        dtype = _FLOATS.get(header.get_dtype()) or header.get_dtype()
                        tensors[key.removeprefix(self.family.base)] = Stored(
                            name, key, tuple(header.get_shape()), dtype
                        )
            except (SafetensorError, OSError) as error:
                raise UserError(f"{self.folder / name} is missing or damaged: {error}") from None
        return {name: stored for name, stored in tensors.items() if not is_buffer(name)}

    def files(self) -> list[str]:
        return [name for name in _SMALL_FILES if (self.folder / name).exists()] + self._weight_files

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """That the tensors are those of the config, no more and no fewer. They come without hashes."""
        model, base, tensors = self.config.model, self.family.base, dict(self.tensors)
        wanted = {theirs.removeprefix(base) for theirs in modules(self.family, model).values()}
        if model.tie_embeddings:
            tensors.pop(f"{self.family.names['head']}.weight", None)
        problems = [f"lacks {module}.weight" for module in sorted(wanted) if f"{module}.weight" not in tensors]
        for name, stored in tensors.items():
            if name.rpartition(".")[0] not in wanted:
                problems.append(f"has {stored.key}, which {self.family.architecture} has not")
            elif stored.dtype not in _FLOATS.values():
                problems.append(f"has {stored.key} in {stored.dtype}")
        if (count := sum(math.prod(stored.shape) for stored in tensors.values())) != parameters(model):
            problems.append(f"has {count:,} parameters where its {CONFIG_FILE} describes {parameters(model):,}")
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


Source = Native | Imported


def open_source(model: str | Path) -> Source:
    """A run stands for its newest checkpoint. From the hub, all but the weights is fetched."""
    on_hub = isinstance(model, str) and hub.is_name(model)
    name, folder = locate(model if isinstance(model, str) else str(model.expanduser().absolute()))
    if store.is_checkpoint(folder) or is_run(folder):
        folder = store.find_checkpoint(folder)
        return Native(str(folder), folder)
    if not (folder / CONFIG_FILE).exists():
        raise not_a_model(model, folder)
    source = Imported(name, folder, on_hub)
    _ = source.config  # An unsupported model is refused before more is fetched.
    if on_hub:
        hub.fetch(name, _SMALL_FILES)
    return source


def prompt_prefix(config: Config, tokenizer: Tokenizer) -> list[int]:
    """What comes before a text. An encoder needs some token there, to stand for the whole."""
    model = config.model
    if model.prompt_prefix == "eos":
        return [] if model.translates else [tokenizer.eos_id]
    return tokenizer.prefix or [tokenizer.eos_id] * (not model.causal)


def trained_context(config: Config) -> int:
    """The most tokens that a decoder has been trained to see at once, besides its memory."""
    return max(config.data.seq_len, config.model.max_positions if config.model.pretrained else 0)


def _listed(ids: Any) -> list[int]:
    return [number for number in (ids if isinstance(ids, list) else [ids]) if isinstance(number, int)]
