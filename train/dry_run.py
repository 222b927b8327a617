"""What a run would be and how it would lie on N ranks, without starting any."""

from typing import Any

from ..checkpoint.trust import plugins
from ..configs import Config, ModelConfig
from ..configs.arithmetic import flops_per_token, parameters
from ..configs.fields import ASSUMED_VOCABULARY, DERIVED
from ..configs.layout import Layout, fewest_ranks
from ..configs.memory import fit_layout, rank_memory, rank_parameters, weight_bytes
from . import preflight

_ASSUMED_GPU_GIB = 80


def dry_run(config: Config, ranks: int | None = None) -> dict[str, Any]:
    assumptions = []
    if config.data.sources:
        config, _ = preflight.check_training(config)
    else:
        config, assumptions = assume_vocabulary(config)
    if config.train.epochs:
        assumptions.append(f"{config.train.steps:,} steps, as epochs need data.path")
    if config.train.precision == "auto":
        assumptions.append("16-bit weights")
    if not config.train.micro_batch:
        assumptions.append(f"a micro-batch that suits GPUs of {_ASSUMED_GPU_GIB} GiB")

    count = parameters(config.model)
    if plugins(config.model):
        from ..model import Network

        count = Network(config.model).parameter_count()
        assumptions.append("that plug-ins take the memory and FLOPs of the built-in layers")

    bytes_per_weight = weight_bytes(config)
    layout = fit_layout(config, ranks or fewest_ranks(config), bytes_per_weight, _ASSUMED_GPU_GIB * 2**30)
    tokens = config.train.steps * config.train.batch * config.data.seq_len
    names = "ranks", "data", "pipeline", "tensor", "zero", "schedule", "micro_batch", "micro_batches"
    return {
        "parameters": count,
        "tokens": tokens,
        "flops": tokens * flops_per_token(config.model, config.data.seq_len),
        "layout": {name: getattr(layout, name) for name in names},
        "stages": [_stage(config, layout, rank, bytes_per_weight) for rank in range(layout.pipeline)],
        "assumptions": assumptions,
        "config": config.to_dict(),
    }


def assume_vocabulary(config: Config) -> tuple[Config, list[str]]:
    """For a config without data: with a usual vocabulary if it names none, and a note that says so."""
    if config.model.vocab_size != DERIVED:
        return config, []
    return config.with_vocabulary(ASSUMED_VOCABULARY), [
        f"a vocabulary of {ASSUMED_VOCABULARY:,}"
    ] * config.model.reads_text


def _stage(config: Config, layout: Layout, rank: int, bytes_per_weight: int) -> dict[str, Any]:
    memory = rank_memory(config, layout, rank, bytes_per_weight)
    held = sum(rank_parameters(config, layout, rank))
    return {
        "layers": [name for stage in layout.stages[rank :: layout.pipeline] for name in _names(stage, config.model)],
        "parameters_per_rank": -(-held // layout.data) if layout.zero == 3 else held,
        "memory_gib": {name: size / 2**30 for name, size in (memory._asdict() | {"total": sum(memory)}).items()},
    }


def _names(stage: range, model: ModelConfig) -> list[str]:
    names, encoders = ["embedding"] * (0 in stage), model.encoder_blocks
    for stack, start, count in ("encoder block", 1, encoders), ("block", 1 + encoders, model.layers):
        if held := [layer - start for layer in stage if start <= layer < start + count]:
            names.append(f"{stack}s {held[0]}-{held[-1]}" if len(held) > 1 else f"{stack} {held[0]}")
    return names + ["head"] * (model.blocks + 1 in stage)
