"""Everything that can be checked before torch is imported, a rank is started or a job is queued."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import store, trust
from ..checkpoint.source import Native, Source, open_source
from ..configs import Config, Overrides, UserError, config_from_dict
from ..configs.fields import DERIVED, user_path
from ..configs.layout import check_layout, fewest_ranks
from ..configs.load import keys_of
from ..data import Corpus, open_corpus
from . import continuity, demo, pretrained, rundir

log = logging.getLogger("manyheads")

# What a run stored for its evaluations gives way to a length that is asked for.
_GIVE_WAY = {
    "model.memory": [("eval", "memory")],
    "model.max_distance": [("eval", "max_distance")],
    "data.seq_len": [("eval", "seq_len"), ("data", "source_len")],
}


class Evaluation(NamedTuple):
    source: Source
    corpus: Corpus
    config: Config


def check_training(config: Config) -> tuple[Config, Corpus]:
    """The config with its vocabulary and absolute paths, which is checked again at no cost, and its data."""
    check_layout(config, fewest_ranks(config))
    _check_plugins(config)
    if "://" in config.run.dir:
        raise UserError(f"run.dir={config.run.dir} is a URL, but a run needs a folder that all its ranks share")
    run = Path(_absolute(config.run.dir))
    rundir.check_usable(run)
    config, corpus = open_data(config)
    corpus.require_training()
    config = config.replace({"run.dir": str(run)})
    if config.run.branch_from:
        config = config.replace({"run.branch_from": _absolute(config.run.branch_from)})

    if saved := list(store.readable_checkpoints(run).values()):
        config = continuity.as_rerun(config, corpus, saved[-1])
    elif config.run.branch_from:
        folder = store.find_checkpoint(config.run.branch_from)
        config = continuity.as_branch(config, corpus, Native(str(folder), folder))
    elif pretrained.is_needed(config):
        config = pretrained.check(config, corpus)
    return config, corpus


def check_weights(config: Config) -> None:
    """What a dry run leaves out of `check_training`, as it may take time: the download, and the names to freeze."""
    if config.train.freeze:
        from ..parallel.freezing import frozen_names  # Only the model knows its names, and it needs torch.

        frozen_names(config)
    pretrained.fetch(config)


def check_evaluation(model: str | Path, overrides: Overrides, trust_code: bool) -> Evaluation:
    source = open_source(model)
    trained = source.config
    if not trust_code:
        trust.require_known_plugins(trained.model, source.folder)
    # How the run was laid out, and how much it scored along the way, do not bind an evaluation.
    kept = {name: values for name, values in trained.to_dict().items() if name in ("data", "model")}
    kept["run"] = {"dir": str(source.folder), "seed": trained.run.seed}
    kept["data"] = {key: value for key, value in kept["data"].items() if not key.startswith("cache_")}
    kept["train"] = {"batch": trained.train.batch, "precision": trained.train.precision, "compile": False}
    kept["eval"] = trained.to_dict()["eval"] | {"every": None, "tokens": None, "prompt": None}
    for key in keys_of(overrides):
        for section, name in _GIVE_WAY.get(key, ()):
            kept[section].pop(name, None)
    config = config_from_dict(kept, overrides)
    check_layout(config, fewest_ranks(config))
    continuity.require_same_weights(trained, config, source)
    config, corpus = _open_corpus(config)
    if pretrained.added_tokens(source, corpus):
        raise continuity.another_tokenizer(corpus, source.name)
    return Evaluation(source, corpus, config)


def open_data(config: Config) -> tuple[Config, Corpus]:
    config, corpus = _open_corpus(config)
    if config.model.vocab_size == DERIVED or (config.model.pretrained and config.model.vocab_size < corpus.vocab_size):
        config = config.with_vocabulary(corpus.vocab_size)
    if config.model.vocab_size < corpus.vocab_size:
        raise UserError(
            f"model.vocab_size={config.model.vocab_size} is smaller than the data's vocabulary of "
            f"{corpus.vocab_size}; leave it unset"
        )
    return config, corpus


def _open_corpus(config: Config) -> tuple[Config, Corpus]:
    if config.data.path == demo.NAME:
        config = config.replace({"data.path": str(demo.stdlib_dataset())})
    if not config.data.sources:
        raise UserError(
            "data.path is not set; make a dataset with `manyheads prepare TEXT --out DIR` and pass data.path=DIR"
        )
    sources = {_absolute(path): weight for path, weight in config.data.sources.items()}
    if len(sources) < len(config.data.sources):
        raise UserError(f"data.mix names one dataset twice: {', '.join(config.data.sources)}")
    config = config.replace({"data.mix": sources} if config.data.mix else {"data.path": next(iter(sources))})
    corpus = open_corpus(sources, cache_dir=config.data.cache_dir, cache_gib=config.data.cache_gib)
    return _fit_to_records(config, corpus), corpus


def _fit_to_records(config: Config, corpus: Corpus) -> Config:
    model, path = config.model, corpus.datasets[0].path
    if corpus.kind == "text":
        if model.encoder_blocks:
            raise UserError(f"an encoder-decoder needs source and target records, but {path} holds plain text")
        return config
    if not model.encoder_blocks:
        raise UserError(f"{path} holds source and target pairs, which need an encoder-decoder such as `transformer`")
    if config.data.source_len == DERIVED:
        source_len = corpus.source_len(config.data.seq_len)
        longest = model.max_positions if model.position == "learned" else source_len
        config = config.replace({"data.source_len": min(source_len, longest)})
    # This refuses rows that no pair fits.
    corpus.overlong(config.data.seq_len, config.data.source_len)
    return config


def report_overlong(config: Config, corpus: Corpus, splits: list[str]) -> int:
    """Warn of the pairs of these splits that fit no row, and count them."""
    data = config.data
    counts = corpus.overlong(data.seq_len, data.source_len)
    counts = {split: counts[split] for split in splits if split in counts and counts[split][0]}
    for split, (count, total) in counts.items():
        lengths = f"data.source_len={data.source_len} or data.seq_len={data.seq_len}"
        log.warning(f"warning: {count:,} of {total:,} {split} pairs are longer than {lengths}, and are left out")
    return sum(count for count, _ in counts.values())


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(user_path(path))  # noqa: PTH100 (keeps links)


def _check_plugins(config: Config) -> None:
    """Without importing them, which would import torch."""
    for part, name in trust.plugins(config.model).items():
        package = name.partition(":")[0].partition(".")[0]
        if not trust.find_module(package):
            raise UserError(f"model.{part}={name}: there is no module {package}; install it, or put it on PYTHONPATH")
