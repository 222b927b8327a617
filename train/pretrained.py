"""Starting from `model.pretrained`: whether it fits, and having it at hand. Nothing here imports torch."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from ..checkpoint import store
from ..checkpoint.source import Imported, Source, open_source
from ..configs import Config, UserError
from ..data import Corpus
from . import continuity

log = logging.getLogger("manyheads")

# A submitted run keeps the model in this folder until it has a checkpoint, with a file that names it.
_KEPT, _NAME = "pretrained", "manyheads-source"


def is_needed(config: Config) -> bool:
    """A run that has saved, or that branches, has its weights from a checkpoint."""
    return bool(config.model.pretrained) and not (
        config.run.branch_from or store.list_checkpoints(Path(config.run.dir))
    )


def source_of(config: Config) -> Source:
    name = config.model.pretrained
    assert name
    return replace(open_source(Path(config.run.dir, _KEPT)), name=name) if _is_kept(config) else open_source(name)


def check(config: Config, corpus: Corpus) -> Config:
    """The config, with a run's name replaced by that of its newest checkpoint."""
    source = source_of(config)
    model, before = config.model, source.config
    if added_tokens(source, corpus) and model.clusters:
        raise UserError(f"{corpus.datasets[0].path} adds tokens, but the adaptive tables of {source.name} cannot grow")
    if model.vocab_size > before.model.vocab_size and not model.clusters:
        before = before.replace({"model.vocab_size": model.vocab_size})
    continuity.require_same_weights(before, config, source)
    return config.replace({"model.pretrained": source.name})


def added_tokens(source: Source, corpus: Corpus) -> int:
    """How many tokens the data's tokenizer has after all of the model's own. Any other difference is refused."""
    if isinstance(source, Imported) and not source.has_tokenizer:
        return max(0, corpus.vocab_size - source.config.model.vocab_size)
    if corpus.tokenizer_fingerprint == source.tokenizer.fingerprint:
        return 0
    own, data = source.tokenizer.pieces(), corpus.tokenizer.pieces()
    if data[: len(own)] != own:
        raise continuity.another_tokenizer(corpus, source.name)
    return len(data) - len(own)


def fetch(config: Config) -> None:
    """Download the weights, if they are needed and not here yet, and check them."""
    if is_needed(config) and isinstance(source := source_of(config), Imported):
        source.verify()


def keep_with_run(config: Config) -> None:
    """Link or copy the model into the run, so that a job needs neither the hub, nor its cache, nor the folder."""
    if not is_needed(config) or _is_kept(config):
        return
    source, kept = source_of(config), Path(config.run.dir, _KEPT)
    discard(Path(config.run.dir))
    if kept.exists():
        raise UserError(f"{kept} is where a submitted run keeps its model.pretrained; move that, or choose a run.dir")
    kept.mkdir()
    (kept / _NAME).touch()
    for name in source.files():
        try:
            os.link((source.folder / name).resolve(), kept / name)
        except OSError:  # Another file system, or another owner.
            shutil.copyfile(source.folder / name, kept / name)
            store.sync(kept / name)
    store.write_durably(kept / _NAME, os.fsencode(source.name))


def discard(run: Path) -> None:
    if (run / _KEPT / _NAME).exists():
        shutil.rmtree(run / _KEPT)


def announce(source: Source, corpus: Corpus) -> None:
    log.info(f"starting from the weights of {source.name}")
    if isinstance(source, Imported) and not source.has_tokenizer:
        log.warning(f"warning: {source.name} has no tokenizer, so nothing shows that the data's is the right one")
    if added := added_tokens(source, corpus):
        log.info(f"the data's tokenizer adds {added:,} tokens, whose rows start from those of their old spelling")


def _is_kept(config: Config) -> bool:
    marker = Path(config.run.dir, _KEPT, _NAME)
    return marker.exists() and os.fsdecode(marker.read_bytes()) == config.model.pretrained
