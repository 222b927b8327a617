"""What a run's records make of its config, and the form in which it wants them. Nothing here imports torch."""

import logging
from typing import Any

from ..checkpoint.source import prompt_prefix
from ..configs import Config, UserError
from ..configs.derive import derive
from ..configs.fields import DERIVED, one_of
from ..data import Corpus, Form

log = logging.getLogger("manyheads")

_WORDS = {
    "text": "plain text",
    "pairs": "source and target pairs",
    "chats": "instructions or chats",
    "preferences": "preference pairs",
    "prompts": "prompts without answers",
    "labels": "labelled text",
    "tags": "tagged words",
    "images": "labelled images",
    "captions": "captioned images",
}
_HEADS = {"labels": "labels", "images": "labels", "tags": "tags", "captions": "contrast"}
_RLHF_KINDS = {"reward": ["preferences"], "dpo": ["preferences"], "ppo": ["prompts", "preferences", "chats"]}
GENERATOR_KEYS = [f"model.encoder_{key}" for key in ("layers", "width", "heads", "ffn_width")]


def fit_to_records(config: Config, corpus: Corpus) -> Config:
    """With the head, the noise and the source's length that suit the records."""
    _require_suitable(config, corpus)
    model, kind = config.model, corpus.kind
    replaced = model.head == "replaced" and kind == "text"
    head = _HEADS.get(kind, "reward" if config.rlhf.method == "reward" else "replaced" if replaced else "tokens")
    changes: dict[str, Any] = {"model.head": head, "model.labels": corpus.labels, "model.chat": corpus.templated}
    changes["data.noise"] = noise = _noise(config) if kind == "text" else None
    if model.head == "replaced":
        # ELECTRA has its generator only while it is pre-trained.
        changes |= (
            {"model.architecture": "dual"}
            if replaced
            else {"model.architecture": "encoder", **dict.fromkeys(GENERATOR_KEYS)}
        )
    if noise and (model.translates or replaced):
        changes["data.source_len"] = config.data.seq_len
    elif kind == "pairs" and config.data.source_len == DERIVED:
        source_len = corpus.source_len(config.data.seq_len)
        longest = model.max_positions if model.position == "learned" else source_len
        changes["data.source_len"] = min(source_len, longest)
    config = derive(config.replace(changes))
    if config.eval.seq_len not in (None, config.data.seq_len) and (noise or model.image_size or config.rlhf.method):
        raise UserError("eval.seq_len cannot differ from data.seq_len with noise, images or an rlhf.method")
    # This refuses rows that no record fits.
    corpus.overlong(config.data.seq_len, config.data.source_len, form_of(config, corpus))
    return config


def _require_suitable(config: Config, corpus: Corpus) -> None:
    model, kind, method = config.model, corpus.kind, config.rlhf.method
    holds = f"{corpus.datasets[0].path} holds {_WORDS[kind]}"
    if method and kind not in _RLHF_KINDS[method]:
        raise UserError(f"rlhf.method={method} needs {one_of(map(_WORDS.get, _RLHF_KINDS[method]))}, but {holds}")
    if not method and kind in ("preferences", "prompts"):
        methods = one_of(name for name, kinds in _RLHF_KINDS.items() if kind in kinds)
        raise UserError(f"{holds}, which need the preset or the rlhf.method {methods}")
    reads = "text" if not model.image_size else "captions" if model.reads_text else "images"
    needed, fits = {
        "images": ("an encoder of images such as `vit`", reads == "images"),
        "captions": ("a model of images and text such as `clip`", reads == "captions"),
        "pairs": ("an encoder-decoder such as `transformer`", model.translates),
        "chats": ("a decoder", model.architecture == "decoder"),
        "text": ("a model of text", reads == "text"),
    }.get(kind, ("a decoder or an encoder of text", reads == "text" and not model.translates))
    if not fits:
        raise UserError(f"{holds}, which need{'s' * kind.endswith(('text', 'labels'))} {needed}")
    if kind == "text" and model.translates and not _noise(config):
        raise UserError(f"an encoder-decoder needs source and target records, or data.noise, but {holds}")


def _noise(config: Config) -> str | None:
    model = config.model
    if model.translates and model.pretrained:
        return config.data.noise or ("spans" if model.position == "t5" else "infilling")
    return config.data.noise or (None if model.causal else "masks")


def form_of(config: Config, corpus: Corpus) -> Form:
    model, data = config.model, config.data
    bare = corpus.kind == "images" or (corpus.kind == "text" and data.noise in (None, "spans"))
    return Form(
        prefix=() if bare else tuple(prompt_prefix(config, corpus.tokenizer)),
        start_id=model.decoder_start,
        noise=data.noise,
        noise_rate=data.hidden_share,
        answer_room=config.rlhf.max_tokens * (config.rlhf.method == "ppo"),
        image_size=model.image_size,
        channels=model.channels,
        augment=data.augment,
    )


def report_overlong(config: Config, corpus: Corpus, splits: list[str]) -> int:
    """Warn of the records of these splits that fit no row, and count them."""
    data, form = config.data, form_of(config, corpus)
    counts = corpus.overlong(data.seq_len, data.source_len, form)
    counts = {split: counts[split] for split in splits if split in counts and counts[split][0]}
    records, lengths = "records", f"data.seq_len={data.seq_len}"
    if corpus.kind == "pairs":
        records, lengths = "pairs", f"data.source_len={data.source_len} or {lengths}"
    elif form.answer_room:
        records, lengths = "prompts", f"{lengths} less rlhf.max_tokens={form.answer_room}"
    for split, (count, total) in counts.items():
        log.warning(f"warning: {count:,} of {total:,} {split} {records} are longer than {lengths}, and are left out")
    return sum(count for count, _ in counts.values())
