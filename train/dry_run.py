"""What a run would be and how it would lie on N ranks, without starting any."""

from typing import Any

from ..checkpoint.trust import plugins
from ..configs import Config
from ..configs.arithmetic import flops_per_token, parameters
from ..configs.fields import DERIVED
from ..configs.layout import Layout, fewest_ranks
from ..configs.memory import fit_layout, rank_memory, rank_parameters
from . import preflight

_ASSUMED_VOCABULARY = 32_768
_ASSUMED_GPU_GIB = 80


def dry_run(config: Config, ranks: int | None = None) -> dict[str, Any]:
    assumptions = []
    if config.data.sources:
        config, _ = preflight.check_training(config)
    elif config.model.vocab_size == DERIVED:
        config = config.replace({"model.vocab_size": _ASSUMED_VOCABULARY})
        assumptions.append(f"a vocabulary of {_ASSUMED_VOCABULARY:,}")
    if config.train.precision == "auto":
        assumptions.append("16-bit weights")
    if not config.train.micro_batch:
        assumptions.append(f"a micro-batch that suits GPUs of {_ASSUMED_GPU_GIB} GiB")

    count = parameters(config.model)
    if plugins(config.model):
        from ..model import Network

        count = Network(config.model).parameter_count()
        assumptions.append("that plug-ins take the memory and FLOPs of the built-in layers")

    bytes_per_weight = 4 if config.train.precision == "fp32" else 2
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


def _stage(config: Config, layout: Layout, rank: int, bytes_per_weight: int) -> dict[str, Any]:
    memory = rank_memory(config, layout, rank, bytes_per_weight)
    held = sum(rank_parameters(config, layout, rank))
    return {
        "layers": [
            name for stage in layout.stages[rank :: layout.pipeline] for name in _names(stage, config.model.layers)
        ],
        "parameters_per_rank": -(-held // layout.data) if layout.zero == 3 else held,
        "memory_gib": {name: size / 2**30 for name, size in (memory._asdict() | {"total": sum(memory)}).items()},
    }


def _names(stage: range, blocks: int) -> list[str]:
    first, last = max(stage[0], 1) - 1, min(stage[-1], blocks) - 1
    middle = [f"blocks {first}-{last}"] if first < last else [f"block {first}"] * (first == last)
    return ["embedding"] * (0 in stage) + middle + ["head"] * (blocks + 1 in stage)
