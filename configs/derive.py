"""Fill in the sizes that follow from others, and refuse combinations that cannot work."""

import math
from collections.abc import Iterable
from typing import Any

from .errors import UserError
from .fields import DERIVED, is_plugin
from .schema import Config, ModelConfig


def derive(config: Config) -> Config:
    def fill(key: str, value: Any) -> None:
        nonlocal config
        name, field = key.split(".")
        if getattr(getattr(config, name), field) == DERIVED:
            config = config.replace({key: value})

    if config.train.tokens is not None:
        steps = -(-config.train.tokens // (config.train.batch * config.data.seq_len))
        config = config.replace({"train.steps": steps, "train.tokens": None})

    width, steps = config.model.width, config.train.steps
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
    fill("model.ffn_width", -(-width // 24) * 64 if config.model.ffn == "swiglu" else 4 * width)
    if config.model.position == "learned":
        fill("model.max_positions", config.data.seq_len)

    fill("optim.lr", _round(0.1 / width**0.5 if config.optim.name == "muon" else min(0.004, 0.8 / width)))
    fill("optim.embedding_lr_scale", _round(width**0.5) if has_unit_embeddings(config.model) else 1.0)
    fill("optim.warmup_steps", default_warmup(steps))
    fill("optim.decay_steps", steps * 2 // 5 if config.optim.schedule == "wsd" else 0)
    _check(config)
    return config


def default_warmup(steps: int) -> int:
    return min(1000, steps // 20)


def has_unit_embeddings(model: ModelConfig) -> bool:
    """Embeddings start small instead if they also make the logits, or are scaled up to match sinusoids."""
    return model.init == "zero" and not model.tie_embeddings and model.position != "sinusoidal"


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(min(number, 2**40)) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def one_of(choices: Iterable[object]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def _round(value: float) -> float:
    return float(f"{value:.3g}")


def _check(config: Config) -> None:
    model, parallel = config.model, config.parallel
    if model.heads % model.kv_heads:
        raise UserError(
            f"model.kv_heads={model.kv_heads} does not divide model.heads={model.heads}; "
            f"use {one_of(divisors(model.heads))}"
        )
    if model.position == "rope" and model.head_size % 2:
        raise UserError(
            f"model.position=rope turns pairs of features, but model.head_size={model.head_size} is odd; "
            "change model.width or model.heads, or set model.head_size"
        )
    if model.position == "learned" and config.data.seq_len > model.max_positions:
        raise UserError(
            f"data.seq_len={config.data.seq_len} is longer than the learned position table, "
            f"model.max_positions={model.max_positions}"
        )
    for part, name, options in (
        ("mixer", model.mixer, model.mixer_options),
        ("ffn", model.ffn, model.ffn_options),
    ):
        if options and not is_plugin(name):
            raise UserError(f"model.{part}_options is for a class of your own, but model.{part}={name}")
    if config.optim.decay_steps > config.train.steps:
        raise UserError(
            f"optim.decay_steps={config.optim.decay_steps} is longer than the run, train.steps={config.train.steps}"
        )
    if parallel.pipeline > 1 and parallel.zero > 1:
        raise UserError(
            f"parallel.zero={parallel.zero} cannot be combined with parallel.pipeline={parallel.pipeline}, as a "
            "pipeline keeps whole gradients between micro-batches; use parallel.zero=1 or parallel.pipeline=1"
        )
