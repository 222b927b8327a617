"""The size dial: a shape, batch, warm-up and length for a number of parameters. The rates follow from the width."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from .arithmetic import parameters as count_parameters
from .derive import default_warmup, derive
from .errors import UserError
from .fields import DERIVED, divisors
from .schema import Config

# About the compute-optimal length (Hoffmann et al., 2022).
TOKENS_PER_PARAMETER = 20

_SHAPE = ("model.layers", "model.width", "model.heads", "model.kv_heads", "model.head_size", "model.ffn_width")
_WIDTHS = (
    *range(16, 128, 8),
    *range(128, 256, 16),
    *range(256, 2048, 64),
    2048,
    2560,
    # From here on the heads divide over a node of 8 GPUs.
    *range(3072, 32769, 1024),
)
# The dial takes every block to add as much as the second does, and sets one width for them all.
_BEYOND_THE_DIAL = ("share_layers", "attention_every", "experts_every", "patch_window", "encoder_width")
_LARGEST_BATCH_TOKENS = 2**23
# A depth that is twice or half the usual one counts as much as missing the size by 15%.
_DEPTH_PENALTY = 0.3


def sized(config: Config, parameters: int, vocab_size: int, fixed: Collection[str] = ()) -> dict[str, Any]:
    """Values by dotted key that give the config's architecture about this many parameters, embeddings included.

    The keys in `fixed` keep the config's values, and are left out. Nothing here depends on the run's length.
    """
    if key := next((key for key in _BEYOND_THE_DIAL if getattr(config.model, key)), None):
        raise UserError(
            f"model.parameters, or a sweep's budget, cannot size a model that has model.{key}; "
            "set model.layers and model.width"
        )
    shapes = list(_shapes(config.replace({"model.vocab_size": vocab_size}), parameters, fixed))
    if not shapes:
        given = " ".join(f"{key}={config.by_key()[key]}" for key in _SHAPE if key in fixed)
        raise UserError(f"no model of about {parameters:,} parameters has {given}; leave some of these unset")
    values = min(shapes, key=lambda shape: shape[0])[1]
    batch = config.train.batch if "train.batch" in fixed else _batch(parameters, config.data.seq_len)
    steps = max(1, round(TOKENS_PER_PARAMETER * parameters / (batch * config.data.seq_len)))
    values |= {"train.batch": batch, "train.steps": steps}
    values["optim.warmup_steps"] = default_warmup(config.replace(values))
    return {key: value for key, value in values.items() if key not in fixed}


def _batch(parameters: int, seq_len: int) -> int:
    """N^(2/3) tokens: a million for a billion parameters. Large batches are powers of two, to divide over GPUs."""
    rows = min(parameters ** (2 / 3), _LARGEST_BATCH_TOKENS) / seq_len
    if rows > 256:
        return 2 ** round(math.log2(rows))
    return max(1, round(rows)) if rows < 32 else 8 * round(rows / 8)


def _usual_layers(width: int) -> float:
    """2 layers at width 64, 12 at 768 and 72 at 8,192."""
    return max(2, width**0.75 / 12)


def _shapes(config: Config, parameters: int, fixed: Collection[str]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Shapes that can be built, each with how far it is from the size asked for and from the usual depth."""
    model = config.model
    # What the config says of its rates and length plays no part in a shape.
    blank = Config(model=model, data=config.data).replace({key: DERIVED for key in _SHAPE if key not in fixed})
    for width in [model.width] if "model.width" in fixed else _WIDTHS:
        shape = {"model.width": width} | _heads(config, width, fixed)
        try:
            one = derive(blank.replace({**shape, "model.layers": 1}))
        except UserError:
            continue
        first = count_parameters(one.model)
        each = count_parameters(one.replace({"model.layers": 2}).model) - first
        below = max(1, 1 + (parameters - first) // each)
        for layers in [model.layers] if "model.layers" in fixed else (below, below + 1):
            miss = math.log((first + (layers - 1) * each) / parameters)
            depth = math.log(layers * one.model.blocks / _usual_layers(width))
            yield abs(miss) + _DEPTH_PENALTY * depth**2, {"model.layers": layers, **shape}
        if first > 4 * parameters:
            return


def _heads(config: Config, width: int, fixed: Collection[str]) -> dict[str, int]:
    """Heads of size 64, or 128 in large models. As many of them share keys and values as in the config."""
    model = config.model
    if "model.heads" in fixed:
        heads = model.heads
    elif "model.head_size" in fixed:
        heads = max(1, width // model.head_size)
    else:
        heads = 2 if width < 128 else 4 if width < 256 else width // (64 if width < 2048 else 128)
        multiple = math.lcm(
            model.kv_heads if "model.kv_heads" in fixed else 1,
            config.parallel.tensor if "parallel.tensor" in fixed else 1,
        )
        heads = -(-heads // multiple) * multiple
    if "model.kv_heads" in fixed:
        return {"model.heads": heads}
    group = 1 if DERIVED in (model.heads, model.kv_heads) else max(1, model.heads // model.kv_heads)
    return {"model.heads": heads, "model.kv_heads": heads // max(size for size in divisors(heads) if size <= group)}
