"""Which changes of config leave a run the same run, and which a branch can make."""

import shlex
from pathlib import Path
from typing import Any

from ..checkpoint.store import Manifest
from ..configs import Config, UserError, config_from_dict
from ..configs.derive import default_warmup
from ..data import Corpus

# These change how long a run takes, or what is recorded of it. The data are compared by content, not by path.
_FREE_SECTIONS = {"parallel", "checkpoint", "eval", "log", "slurm"}
_FREE_KEYS = {
    "run.dir",
    "data.path",
    "data.mix",
    "data.cache_dir",
    "data.cache_gib",
    "train.micro_batch",
    "train.precision",
    "train.compile",
    "train.recompute",
    "train.deterministic",
    "train.stop_at",
    "train.patience",
}
# The model keys that leave the weights their names, shapes and meaning.
_BRANCHABLE = {"window", "memory", "max_distance", "rope_base", "rope_stretch", "norm_eps", "init"}
_BRANCHABLE |= {"dropout", "attention_dropout", "ffn_dropout", "mixer_options", "ffn_options"}


def as_rerun(config: Config, corpus: Corpus, saved: Manifest) -> Config:
    """The config with which to resume, or an error if it names another run than the one that was saved."""
    before, free = config_from_dict(saved.config), set(_FREE_KEYS)
    if config.train.steps > before.train.steps:
        free |= {"train.steps", "optim.decay_steps"}
    # A run keeps the warm-up that it began with, and a branch what it took over from its parent.
    if config.optim.warmup_steps == default_warmup(config) and before.optim.warmup_steps <= config.optim.warmup_steps:
        config = config.replace({"optim.warmup_steps": before.optim.warmup_steps})
    if before.run.branch_from:
        config = _inherit(config, before)
    # Naming a run meant its newest checkpoint at the time.
    parent = before.run.branch_from
    if parent and config.run.branch_from and Path(parent).is_relative_to(config.run.branch_from):
        config = config.replace({"run.branch_from": parent})

    changes = {
        key: values
        for key, values in _changes(before, config).items()
        if key not in free and key.split(".")[0] not in _FREE_SECTIONS
    }
    lines = [_describe(key, *values) for key, values in changes.items()]
    if saved.state["data"] != corpus.identity:
        key, was, now = ("data.mix", before.data.sources, config.data.sources)
        if before.data.path and config.data.path:
            key, was, now = "data.path", before.data.path, config.data.path
        lines.insert(0, _describe(key, was, now) + ", with other contents" * (was == now))
    if lines:
        raise UserError(
            f"{config.run.dir} holds another run than this config names:\n" + "\n".join(lines) + "\n"
            "Choose another run.dir. To go on from this run's weights and optimizer state there, add "
            f"run.branch_from={shlex.quote(config.run.dir)}"
        )
    return config


def as_branch(config: Config, corpus: Corpus, folder: Path, parent: Manifest) -> Config:
    before = config_from_dict(parent.config)
    require_same_tokenizer(corpus, folder, parent)
    config = _inherit(config, before)
    require_same_weights(before, config, folder)
    if config.train.steps <= parent.step:
        raise UserError(
            f"train.steps={config.train.steps} ends before the branch begins: {folder} is at step {parent.step}, "
            "and steps keep counting from there"
        )
    return config.replace({"run.branch_from": str(folder)})


def require_same_tokenizer(corpus: Corpus, folder: Path, saved: Manifest) -> None:
    if corpus.tokenizer_fingerprint != saved.tokenizer:
        raise UserError(
            f"{corpus.datasets[0].path} was prepared with another tokenizer than {folder} was trained with; "
            "prepare it again, giving --tokenizer the run's dataset"
        )


def require_same_weights(before: Config, config: Config, folder: Path) -> None:
    lines = [
        _describe(key, *values)
        for key, values in _changes(before, config).items()
        if key.startswith("model.") and key.removeprefix("model.") not in _BRANCHABLE
    ]
    if lines:
        start = shlex.quote(str(folder / "config.yaml"))
        raise UserError(
            f"the weights in {folder} do not fit this model:\n" + "\n".join(lines) + f"\nIts config is {start}"
        )


def _inherit(config: Config, before: Config) -> Config:
    """Batches that were skipped stay skipped, and a position table keeps its rows if sequences get shorter."""
    config = config.replace({"data.skip_batches": max(config.data.skip_batches, before.data.skip_batches)})
    if config.model.max_positions == config.data.seq_len < before.model.max_positions:
        config = config.replace({"model.max_positions": before.model.max_positions})
    return config


def _changes(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    old = before.by_key()
    return {key: (old[key], new) for key, new in after.by_key().items() if new != old[key]}


def _describe(key: str, was: Any, now: Any) -> str:
    return f"  {key} was {was} and is now {now}"
