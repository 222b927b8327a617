"""Starting from `model.pretrained`: whether it fits, and having it at hand. Nothing here imports torch."""

import logging
from pathlib import Path

from ..checkpoint import keeping, store
from ..checkpoint.imported import Imported
from ..checkpoint.source import KEPT, Source
from ..configs import Config, ModelConfig, UserError, hub
from ..configs.fields import is_plugin
from ..data import Corpus
from . import continuity
from .records import GENERATOR_KEYS
from .rewards import KEPT_REWARD

log = logging.getLogger("manyheads")


def is_needed(config: Config) -> bool:
    """A run that has saved, or that branches, has its weights from a checkpoint, unless it keeps the model."""
    started = config.run.branch_from or store.list_checkpoints(Path(config.run.dir))
    return bool(config.model.pretrained) and (config.keeps_pretrained or not started)


def source_of(config: Config) -> Source:
    assert config.model.pretrained
    return keeping.find(config, config.model.pretrained, KEPT)


def check(config: Config, corpus: Corpus) -> Config:
    """The config, with a run's name replaced by that of its newest checkpoint."""
    source = source_of(config)
    model, before = config.model, source.config
    grows = added_tokens(source, corpus) or (model.reads_text and model.vocab_size > before.model.vocab_size)
    if grows and (model.clusters or config.keeps_pretrained):
        fixed = "adaptive tables" if model.clusters else "embeddings, under LoRA, DPO or PPO,"
        raise UserError(f"{corpus.datasets[0].path} adds tokens to {source.name}, whose {fixed} cannot grow")
    if config.keeps_pretrained and model.predicts_tokens and not _has_vocabulary(source, model):
        raise UserError(f"LoRA, DPO and PPO need a model that predicts tokens, and {source.name} has no such head")
    # The records choose the head, and whether ELECTRA has its generator.
    free = ["model.head", "model.labels", *["model.vocab_size"] * bool(grows or not model.reads_text)]
    free += ["model.architecture", *GENERATOR_KEYS] * (
        before.model.head == "replaced" and before.model.architecture != model.architecture
    )
    free += ["model.pooler"] * (before.model.pooler is None)
    before = before.replace({key: getattr(model, key.removeprefix("model.")) for key in free})
    continuity.require_same_weights(before, config, source)
    return config.replace({"model.pretrained": source.name})


def _has_vocabulary(source: Source, model: ModelConfig) -> bool:
    """Whether it has all of the head that `model` predicts tokens with."""
    needed = ["head.weight"] * (not model.tie_embeddings and not model.clusters) + ["head.bias"] * (not model.causal)
    return source.config.model.predicts_tokens and all(map(source.has, needed))


def added_tokens(source: Source, corpus: Corpus) -> int:
    """How many tokens the data's tokenizer has after all of the model's own. Any other difference is refused."""
    if not source.config.model.reads_text:
        return 0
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


def keep_with_run(config: Config, pinned_too: bool = True) -> None:
    """Keep the models that the run still needs. A commit on the hub can be fetched again, where there is a network."""
    start = config.model.pretrained if is_needed(config) else None
    for name, place in (start, KEPT), (config.rlhf.reward, KEPT_REWARD):
        if name and not is_plugin(name) and (pinned_too or not hub.is_pinned(name)):
            keeping.keep(config, name, place)


def discard(run: Path) -> None:
    keeping.discard(run / KEPT)


def announce(source: Source | None, config: Config, corpus: Corpus) -> None:
    """At a run's first step."""
    if not source:
        if corpus.kind in ("chats", "preferences", "labels", "tags"):
            log.warning("warning: without model.pretrained, these records train a model from random weights")
        return
    log.info(f"starting from the weights of {source.name}")
    if config.model.labels and config.model.labels != source.config.model.labels:
        log.info(f"the head is new, for the data's {len(config.model.labels):,} classes")
    if isinstance(source, Imported) and not source.has_tokenizer and source.config.model.reads_text:
        log.warning(f"warning: {source.name} has no tokenizer, so nothing shows that the data's is the right one")
    if added := added_tokens(source, corpus):
        log.info(f"the data's tokenizer adds {added:,} tokens, whose rows start from those of their old spelling")
