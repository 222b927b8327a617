"""What a MODEL names: one of our checkpoints, or a Hugging Face model. Nothing here imports torch."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..configs import Config, UserError, config_from_dict, hub
from ..configs.load import is_run
from ..configs.pretrained import locate, not_a_model
from ..configs.translate import CONFIG_FILE
from ..data.tokenizer import FILES, Tokenizer, load_tokenizer
from . import store
from .imported import SMALL_FILES, Imported

# A run keeps `model.pretrained` in this folder while it needs it, with a file that names it.
KEPT, KEPT_NAME = "pretrained", "manyheads-source"


@dataclass
class Native:
    name: str
    folder: Path

    @cached_property
    def manifest(self) -> store.Manifest:
        return store.read_manifest(self.folder)

    @cached_property
    def run_config(self) -> Config:
        return config_from_dict(self.manifest.config)

    @cached_property
    def config(self) -> Config:
        """Of the model that the run made: with any adapters merged, and without a value head."""
        return self.run_config.replace({"lora.rank": 0, "lora.targets": (), "rlhf.method": None, "rlhf.reward": None})

    @cached_property
    def base(self) -> "Source":
        """What a run with adapters or a reference started from."""
        name = self.config.model.pretrained or ""
        if kept := open_kept(name, self.folder / KEPT, self.folder.parent.parent / KEPT):
            return kept
        try:
            return open_source(name)
        except UserError as error:
            raise UserError(f"{self.name} needs the model that it was tuned from, but {error}") from None

    def has(self, weight: str) -> bool:
        return weight in self.stored or (self.run_config.lora.rank > 0 and self.base.has(weight))

    @cached_property
    def stored(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights in its own files."""
        return store.weight_shapes(self.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        store.verify(self.folder, self.manifest, self.manifest.files.keys() & set(FILES))
        return load_tokenizer(self.folder)

    @property
    def ends(self) -> list[int]:
        """The ids that end a generated text."""
        return [self.tokenizer.eos_id]

    def identity(self) -> dict[str, store.File]:
        return {store.MANIFEST: store.describe_file(self.folder / store.MANIFEST)}

    def files(self) -> list[str]:
        """All that is needed to load it, but for a base."""
        return [store.MANIFEST, *store.weight_files(self.manifest)]

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Ranks share out the hashing."""
        store.verify(self.folder, self.manifest, store.weight_files(self.manifest)[rank::ranks])
        if self.run_config.lora.rank:
            verify_base(self.base, self.manifest, rank, ranks)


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
        hub.fetch(name, SMALL_FILES)
    return source


def open_kept(name: str, *folders: Path) -> Source | None:
    """The first of these that holds a copy of the model of this name."""
    for folder in folders:
        if (folder / KEPT_NAME).exists() and os.fsdecode((folder / KEPT_NAME).read_bytes()) == name:
            return replace(open_source(folder), name=name)
    return None


def verify_base(base: Source, manifest: store.Manifest, rank: int = 0, ranks: int = 1) -> None:
    """That it is still the model that the checkpoint's run started from."""
    present = base.files()
    for name in list(manifest.base)[rank::ranks]:
        if name not in present or store.describe_file(base.folder / name) != manifest.base[name]:
            raise UserError(f"{base.folder / name} is not the file that the run was tuned from; restore {base.name}")
    base.verify(rank, ranks)


def prompt_prefix(config: Config, tokenizer: Tokenizer) -> list[int]:
    """What comes before a text. An encoder needs some token there, to stand for the whole."""
    model = config.model
    if model.prompt_prefix == "eos":
        return [] if model.translates else [tokenizer.eos_id]
    return tokenizer.prefix or [tokenizer.eos_id] * (not model.causal)


def trained_context(config: Config) -> int:
    """The most tokens that a decoder has been trained to see at once, besides its memory."""
    return max(config.data.seq_len, config.model.max_positions if config.model.pretrained else 0)
