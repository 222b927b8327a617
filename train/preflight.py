"""Everything that can be checked before torch is imported, a rank is started or a job is queued."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import keeping, store, trust
from ..checkpoint.source import Native, Source, open_source
from ..configs import Config, Overrides, UserError, config_from_dict
from ..configs.derive import derive
from ..configs.fields import DERIVED, is_plugin, user_path
from ..configs.layout import check_layout, fewest_ranks
from ..configs.load import values_of
from ..data import Corpus, open_corpus
from . import continuity, demo, pretrained, rundir
from .records import fit_to_records, form_of
from .rewards import KEPT_REWARD, check_reward
from .state import RunState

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
    if config.keeps_pretrained and not config.model.pretrained:
        key = f"lora.rank={config.lora.rank}" if config.lora.rank else f"rlhf.method={config.rlhf.method}"
        raise UserError(f"{key} tunes a model that is already trained; name it with model.pretrained")
    return check_reward(config, corpus) if config.rlhf.method == "ppo" else config, corpus


def check_weights(config: Config) -> None:
    """What a dry run leaves out of `check_training`, as it may take time: the download, and weights' names."""
    if config.train.freeze:
        from ..parallel.freezing import frozen_names  # Only the model knows its names, and it needs torch.

        frozen_names(config)
    if config.lora.targets:
        from ..model import Network, adapters

        adapters.adapted_names(Network(config.model), config.lora)
    pretrained.fetch(config)
    if (reward := config.rlhf.reward) and not is_plugin(reward):
        keeping.find(config, reward, KEPT_REWARD).verify()


def check_evaluation(model: str | Path, overrides: Overrides, trust_code: bool) -> Evaluation:
    source = open_source(model)
    trained = source.run_config if isinstance(source, Native) else source.config
    # How the run was laid out, and how much it scored along the way, do not bind an evaluation.
    kept = {name: values for name, values in trained.to_dict().items() if name in ("data", "model", "rlhf")}
    kept["run"] = {"dir": str(source.folder), "seed": trained.run.seed}
    kept["data"] = {key: value for key, value in kept["data"].items() if not key.startswith("cache_")}
    kept["train"] = {"batch": trained.train.batch, "precision": trained.train.precision, "compile": False}
    kept["eval"] = trained.to_dict()["eval"] | {"every": None, "tokens": None, "prompt": None}
    given = values_of(overrides)
    other_data = given.keys() & {"data.path", "data.mix"}
    for key in given:
        for section, name in _GIVE_WAY.get(key, ()):
            kept[section].pop(name, None)
    if str(given.get("rlhf.method", "ppo")).strip().lower() != "ppo":
        kept["rlhf"]["reward"] = None
    # A run's adapters are merged into its weights when they are read.
    config = config_from_dict(kept, overrides).replace({"lora.rank": 0, "lora.targets": ()})
    check_layout(config, fewest_ranks(config))
    continuity.require_same_weights(trained, config, source)
    config, corpus = _open_corpus(config)
    if trained.model.head == "reward":
        config = config.replace({"rlhf.method": "reward"})
    elif corpus.kind not in ("preferences", "prompts") and other_data and "rlhf.method" not in given:
        # A policy is also a language model.
        config = config.replace({"rlhf.method": None, "rlhf.reward": None})
    if not trust_code:
        trust.require_known_plugins(config, source.folder)
    config = fit_to_records(config, corpus)
    _require_same_head(trained, config, corpus, source)
    if pretrained.added_tokens(source, corpus):
        raise continuity.another_tokenizer(corpus, source.name)
    return Evaluation(source, corpus, check_reward(config, corpus) if config.rlhf.method == "ppo" else config)


def _require_same_head(trained: Config, config: Config, corpus: Corpus, source: Source) -> None:
    before, model, path = trained.model, config.model, corpus.datasets[0].path
    if (before.head, before.architecture) != (model.head, model.architecture):
        raise UserError(f"{source.name} has no head for the records of {path}; train it on such records first")
    if model.labels not in (before.labels, tuple(map(str, range(len(before.labels))))):
        raise UserError(
            f"{path} has the classes {list(model.labels)!r:.200}, but {source.name} {list(before.labels)!r:.200}; "
            "prepare it with --tokenizer and the model's training dataset, or with the classes' numbers as labels"
        )
    if config.data.noise and model.vocab_size < corpus.model_vocabulary(form_of(config, corpus)):
        raise UserError(f"{source.name} has no embeddings for the tokens that data.noise={config.data.noise} puts in")


def open_data(config: Config) -> tuple[Config, Corpus]:
    config, corpus = _open_corpus(config)
    config = fit_to_records(config, corpus)
    size = corpus.model_vocabulary(form_of(config, corpus))
    if config.model.vocab_size == DERIVED or (config.model.pretrained and config.model.vocab_size < size):
        config = config.with_vocabulary(size)
    if config.model.vocab_size < size:
        raise UserError(
            f"model.vocab_size={config.model.vocab_size} is smaller than the data's vocabulary of {size}; "
            "leave it unset"
        )
    if epochs := config.train.epochs:
        steps = math.ceil(epochs * RunState().batches(config, corpus).rows_per_epoch / config.train.batch)
        config = derive(config.replace({"train.steps": steps, "train.epochs": None}))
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
    return config, corpus


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(user_path(path))  # noqa: PTH100 (keeps links)


def _check_plugins(config: Config) -> None:
    """Without importing them, which would import torch."""
    for key, name in trust.plugins(config).items():
        package = name.partition(":")[0].partition(".")[0]
        if not trust.find_module(package):
            raise UserError(f"{key}={name}: there is no module {package}; install it, or put it on PYTHONPATH")
