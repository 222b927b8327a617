"""Fill in the sizes that follow from others."""

from typing import Any

from .checks import check_images, check_model, check_run
from .errors import UserError
from .fields import DERIVED, divisors, one_of
from .model import GATED, ModelConfig
from .schema import Config


def derive(config: Config) -> Config:
    def fill(key: str, value: Any) -> None:
        nonlocal config
        name, field = key.split(".")
        if getattr(getattr(config, name), field) == DERIVED:
            config = config.replace({key: value})

    model, width = config.model, config.model.width
    check_images(model)
    if not model.reads_text:
        config = config.replace({"data.seq_len": model.image_tokens()})
    elif model.image_size:
        config = config.replace({"data.source_len": model.image_tokens()})
    if config.train.tokens is not None:
        steps = -(-config.train.tokens // (config.train.batch * config.data.seq_len))
        config = config.replace({"train.steps": steps, "train.tokens": None})

    if config.model.head_size == DERIVED:
        fill("model.heads", max(heads for heads in divisors(width) if heads == 1 or width // heads >= 64))
        if width % config.model.heads:
            raise UserError(
                f"model.width={width} cannot be divided among model.heads={config.model.heads}; "
                f"use {one_of(divisors(width)[:12])} heads, or set model.head_size"
            )
    fill("model.heads", max(1, width // config.model.head_size))
    fill("model.kv_heads", config.model.heads)
    fill("model.head_size", width // config.model.heads)
    fill("model.ffn_width", -(-width // 24) * 64 if model.ffn in GATED else 4 * width)
    if model.head == "replaced" and model.encoder_blocks and not model.encoder_width:
        heads = model.encoder_heads or config.model.heads
        config = config.replace({"model.encoder_width": -(-width // (8 * heads)) * 2 * heads})
    if config.model.position == "learned":
        fill("model.max_positions", config.data.seq_len)
    if config.model.position == "xl":
        fill("eval.max_distance", config.model.max_distance or max(1, config.model.memory + config.data.seq_len - 1))

    fill("optim.lr", _round(_default_rate(config)))
    fill("optim.embedding_lr_scale", _round(width**0.5) if has_unit_embeddings(config.model) else 1.0)
    fill("optim.beta1", 0.8 if config.optim.name == "muon" else 0.9)
    fill("optim.beta2", round(1 - min(0.05, max(0.005, config.train.batch * config.data.seq_len / 400_000)), 3))
    fill("optim.muon_rows", default_muon_rows(config))
    # Epochs become steps when the data are known.
    if not config.train.epochs:
        fill("optim.warmup_steps", default_warmup(config))
        fill("optim.decay_steps", config.train.steps * 2 // 5 if config.optim.schedule == "wsd" else 0)
    check_model(config)
    check_model(for_evaluation(config))
    check_run(config)
    return config


def _default_rate(config: Config) -> float:
    width = config.model.width
    if config.model.pretrained:
        gentleness = {"dpo": 10, "ppo": 3}.get(config.rlhf.method or "", 1)
        return 0.0012 / width**0.5 * (10 if config.lora.rank else 1) / gentleness
    if config.model.norm_place == "post":
        return min(0.002, 0.36 / width)
    return 0.1 / width**0.5 if config.optim.name == "muon" else min(0.004, 0.8 / width)


def default_muon_rows(config: Config) -> int:
    """Whole matrices cost about 2.5 x width / tokens of the forward and backward passes, however few the tokens."""
    width, tokens = config.model.width, config.train.batch * config.data.seq_len
    return 64 if config.optim.name == "muon" and width >= 256 and tokens < 16 * width else 0


def default_warmup(config: Config) -> int:
    """Post-norm blocks collapse under a rate that rises quickly, and pretrained weights meet moments of zero."""
    steps = config.train.steps
    if config.model.pretrained:
        return min(1000, -(-steps // 10))
    return min(4000, steps // 5) if config.model.norm_place == "post" else min(1000, steps // 20)


def for_evaluation(config: Config) -> Config:
    """The config with the lengths at which it is evaluated, in place of those at which it trains."""
    model, wanted = config.model, config.eval
    memory = model.memory if wanted.memory is None else wanted.memory
    same_length = wanted.same_length and memory > 0
    return config.replace(
        {
            "model.memory": memory,
            "model.max_distance": model.max_distance if wanted.max_distance == DERIVED else wanted.max_distance,
            "model.window": min(model.window or memory, memory) if same_length else model.window,
            "data.seq_len": wanted.seq_len or max(config.data.seq_len, memory * same_length),
        }
    )


def has_unit_embeddings(model: ModelConfig) -> bool:
    """Embeddings start small instead if they also make unscaled logits, or are scaled up to match sinusoids."""
    return (
        model.init == "zero" and (model.scale_logits or not model.tie_embeddings) and not has_scaled_embeddings(model)
    )


def has_scaled_embeddings(model: ModelConfig) -> bool:
    """Whether they are multiplied by the root of the width."""
    return model.position in ("sinusoidal", "xl")


def _round(value: float) -> float:
    return float(f"{value:.3g}")
