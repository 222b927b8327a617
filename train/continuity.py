"""Which changes of config leave a run the same run, and which a branch can make."""

import shlex
from pathlib import Path
from typing import Any

from ..checkpoint.source import Native, Source
from ..checkpoint.store import Manifest
from ..configs import Config, UserError, config_from_dict, hub
from ..configs.derive import default_muon_rows, default_warmup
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
_BRANCHABLE |= {"pretrained", "prompt_prefix", "chat", "image_mean", "image_std"}
# A branch goes on with the same adapters, and is held to the same model.
_TUNING = ("lora.rank", "lora.alpha", "lora.targets", "rlhf.method")


def as_rerun(config: Config, corpus: Corpus, saved: Manifest) -> Config:
    """The config with which to resume, or an error if it names another run than the one that was saved."""
    before, free = config_from_dict(saved.config), set(_FREE_KEYS)
    if config.train.steps > before.train.steps:
        free |= {"train.steps", "optim.decay_steps"}
    # A run keeps the warm-up and the whole matrices that it began with, and a branch what it took over from its parent.
    grew = config.train.steps > before.train.steps or before.optim.warmup_steps <= config.optim.warmup_steps
    if grew and config.optim.warmup_steps == default_warmup(config):
        config = config.replace({"optim.warmup_steps": before.optim.warmup_steps})
    if config.optim.muon_rows == default_muon_rows(config) and not before.optim.muon_rows:
        config = config.replace({"optim.muon_rows": 0})
    if before.run.branch_from:
        config = _inherit(config, before)
    # Naming a run meant its newest checkpoint at the time.
    parent = before.run.branch_from
    if parent and config.run.branch_from and Path(parent).is_relative_to(config.run.branch_from):
        config = config.replace({"run.branch_from": parent})
    for key in "model.pretrained", "rlhf.reward":
        pin, named = before.by_key()[key], config.by_key()[key]
        if pin and named and hub.is_pin_of(pin, named):
            config = config.replace({key: pin})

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


def as_branch(config: Config, corpus: Corpus, parent: Native) -> Config:
    if corpus.tokenizer_fingerprint != parent.manifest.tokenizer:
        raise another_tokenizer(corpus, parent.name)
    config = _inherit(config, parent.config)
    require_same_weights(parent.config, config, parent)
    if lines := [
        _describe(key, *values) for key, values in _changes(parent.run_config, config).items() if key in _TUNING
    ]:
        advice = f"To tune it anew, use model.pretrained={shlex.quote(parent.name)} instead of run.branch_from"
        raise UserError("\n".join([f"a branch of {parent.name} cannot change how it is tuned:", *lines, advice]))
    if config.train.steps <= (step := parent.manifest.step):
        raise UserError(
            f"train.steps={config.train.steps} ends before the branch begins: {parent.name} is at step {step}, "
            "and steps keep counting from there"
        )
    return config.replace({"run.branch_from": parent.name})


def another_tokenizer(corpus: Corpus, model: str) -> UserError:
    return UserError(
        f"{corpus.datasets[0].path} was prepared with another tokenizer than {model} was trained with; "
        f"prepare it again with --tokenizer {shlex.quote(model)}"
    )


def require_same_weights(before: Config, config: Config, source: Source) -> None:
    free = _BRANCHABLE | ({"max_positions"} if before.model.position != "learned" else set())
    lines = [
        _describe(key, *values)
        for key, values in _changes(before, config).items()
        if key.startswith("model.") and key.removeprefix("model.") not in free
    ]
    if lines:
        own = shlex.quote(str(source.folder / "config.yaml"))
        advice = f"Its config is {own}" if isinstance(source, Native) else "Leave these keys unset"
        raise UserError("\n".join([f"the weights in {source.name} do not fit this model:", *lines, advice]))


def _inherit(config: Config, before: Config) -> Config:
    """Skipped batches stay skipped, the weights' origin stays, and a position table keeps its rows."""
    config = config.replace({"data.skip_batches": max(config.data.skip_batches, before.data.skip_batches)})
    config = config.replace({"model.pretrained": before.model.pretrained})
    if config.model.max_positions == config.data.seq_len < before.model.max_positions:
        config = config.replace({"model.max_positions": before.model.max_positions})
    return config


def _changes(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    old = before.by_key()
    return {key: (old[key], new) for key, new in after.by_key().items() if new != old[key]}


def _describe(key: str, was: Any, now: Any) -> str:
    return f"  {key} was {was} and is now {now}"
