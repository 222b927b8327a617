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
    if config.model.position == "xl":
        fill("eval.max_distance", config.model.max_distance or max(1, config.model.memory + config.data.seq_len - 1))

    fill("optim.lr", _round(_default_rate(config)))
    fill("optim.embedding_lr_scale", _round(width**0.5) if has_unit_embeddings(config.model) else 1.0)
    fill("optim.beta1", 0.8 if config.optim.name == "muon" else 0.9)
    fill("optim.beta2", round(1 - min(0.05, max(0.005, config.train.batch * config.data.seq_len / 400_000)), 3))
    fill("optim.warmup_steps", default_warmup(config))
    fill("optim.decay_steps", steps * 2 // 5 if config.optim.schedule == "wsd" else 0)
    _check_model(config)
    _check_model(for_evaluation(config))
    _check_run(config)
    return config


def _default_rate(config: Config) -> float:
    width = config.model.width
    if config.model.pretrained:
        return 0.0012 / width**0.5
    if config.model.norm_place == "post":
        return min(0.002, 0.36 / width)
    return 0.1 / width**0.5 if config.optim.name == "muon" else min(0.004, 0.8 / width)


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
    """Embeddings start small instead if they also make the logits, or are scaled up to match sinusoids."""
    return model.init == "zero" and not model.tie_embeddings and not has_scaled_embeddings(model)


def has_scaled_embeddings(model: ModelConfig) -> bool:
    """Whether they are multiplied by the root of the width."""
    return model.position in ("sinusoidal", "xl")


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(min(number, 2**40)) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def one_of(choices: Iterable[object]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def _round(value: float) -> float:
    return float(f"{value:.3g}")


def _check_model(config: Config) -> None:
    model = config.model
    if model.heads % model.kv_heads:
        raise UserError(
            f"model.kv_heads={model.kv_heads} does not divide model.heads={model.heads}; "
            f"use {one_of(divisors(model.heads))}"
        )
    if model.position == "rope" and (model.rotary_size % 2 or not model.rotary_size):
        share = f" x model.rope_fraction={model.rope_fraction}" * (model.rope_fraction < 1)
        raise UserError(
            f"model.position=rope turns pairs of features, but model.head_size={model.head_size}{share} is odd; "
            "change model.width or model.heads, or set model.head_size"
        )
    if model.rope_stretch and model.rope_stretch[1] >= model.rope_stretch[2]:
        raise UserError(f"model.rope_stretch={list(model.rope_stretch)} is [factor, short, long]; short must be less")
    for key, length in ("seq_len", config.data.seq_len), ("source_len", config.data.source_len):
        if model.position == "learned" and length > model.max_positions:
            raise UserError(
                f"data.{key}={length} is longer than the learned position table, "
                f"model.max_positions={model.max_positions}"
            )
    if list(model.adaptive_cutoffs) != sorted(set(model.adaptive_cutoffs)):
        raise UserError(f"model.adaptive_cutoffs={list(model.adaptive_cutoffs)} must rise")
    for first, second, clash in _clashes(config):
        if clash:
            raise UserError(f"{first} cannot be combined with {second}")
    for part, name, options in (
        ("mixer", model.mixer, model.mixer_options),
        ("ffn", model.ffn, model.ffn_options),
    ):
        if options and not is_plugin(name):
            raise UserError(f"model.{part}_options is for a class of your own, but model.{part}={name}")


def _clashes(config: Config) -> list[tuple[str, str, object]]:
    model, pairs = config.model, config.model.encoder_blocks
    memory, position = f"a memory of {model.memory} tokens (model.memory, eval.memory)", model.position
    absolute = position in ("sinusoidal", "learned")
    return [
        (memory, f"model.position={position}, which restarts in each sequence; use xl", model.memory and absolute),
        (memory, "an encoder-decoder, whose pairs stand alone", model.memory and pairs),
        (memory, "data.mask_documents, as it does not record documents", model.memory and config.data.mask_documents),
        ("model.position=xl", "an encoder, as it has no distances to later tokens", position == "xl" and pairs),
        ("a max_distance", f"model.position={position}; it is for xl", model.max_distance and position != "xl"),
        (
            "model.parallel_branches",
            "anything but model.norm_place=pre",
            model.parallel_branches and model.norm_place != "pre",
        ),
        (
            "train.label_smoothing",
            "model.adaptive_cutoffs, which scores only the target's cluster",
            config.train.label_smoothing and model.adaptive_cutoffs,
        ),
    ]


def _check_run(config: Config) -> None:
    parallel = config.parallel
    if config.optim.decay_steps > config.train.steps:
        raise UserError(
            f"optim.decay_steps={config.optim.decay_steps} is longer than the run, train.steps={config.train.steps}"
        )
    if parallel.pipeline > 1 and parallel.zero > 1:
        raise UserError(
            f"parallel.zero={parallel.zero} cannot be combined with parallel.pipeline={parallel.pipeline}, as a "
            "pipeline keeps whole gradients between micro-batches; use parallel.zero=1 or parallel.pipeline=1"
        )
