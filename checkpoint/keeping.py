"""Keep a model inside a run, so that the run needs neither the hub, nor its cache, nor the model's own folder."""

import os
import shutil
from pathlib import Path

from ..configs import Config, UserError
from . import store
from .source import KEPT, KEPT_NAME, Native, Source, open_kept, open_source


def find(config: Config, name: str, place: str) -> Source:
    """The copy in this folder of the run, or of the run that it branches from; failing that, the model itself.

    For an evaluation, `run.dir` is a checkpoint.
    """
    checkpoints = [Path(folder) for folder in (config.run.dir, config.run.branch_from) if folder]
    runs = [Path(config.run.dir), *(folder.parent.parent for folder in checkpoints)]
    return open_kept(name, *(run / place for run in runs)) or open_source(name)


def keep(config: Config, name: str, place: str) -> None:
    if not open_kept(name, kept := Path(config.run.dir, place)):
        source = find(config, name, place)
        discard(kept)
        _copy(source, kept)


def discard(kept: Path) -> None:
    if (kept / KEPT_NAME).exists():
        shutil.rmtree(kept)


def _copy(source: Source, kept: Path) -> None:
    """Weights are linked if they can be. Other files are not, as `transformers` rewrites them in place."""
    if kept.exists():
        raise UserError(f"{kept} is where a run keeps a model that it needs; move that, or choose a run.dir")
    kept.mkdir()
    (kept / KEPT_NAME).touch()
    for name in source.files():
        if not (name.endswith(".safetensors") and _linked((source.folder / name).resolve(), kept / name)):
            shutil.copyfile(source.folder / name, kept / name)
            store.sync(kept / name)
    if isinstance(source, Native) and source.run_config.lora.rank:
        _copy(source.base, kept / KEPT)
    store.write_durably(kept / KEPT_NAME, os.fsencode(source.name))


def _linked(old: Path, new: Path) -> bool:
    try:
        os.link(old, new)
    except OSError:  # Another file system, or another owner.
        return False
    return True
