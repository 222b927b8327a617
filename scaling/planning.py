"""`plan`: the layouts of a run on some GPUs, best first, with their memory, time and energy."""

import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..configs import Config, UserError
from ..configs.arithmetic import flops_per_token, parameters
from ..configs.fields import divisors, one_of
from ..configs.gpus import GPUS, find_gpu
from ..configs.layout import Layout, check_layout, lay_out, works
from ..configs.memory import GPU_TOKENS, HEADROOM, device_bytes, fullest, is_compiled, weight_bytes
from ..train import demo
from ..train.dry_run import assume_vocabulary
from ..train.preflight import open_data
from .design import step_tokens
from .speed import EFFICIENCY, Cluster, step_seconds

log = logging.getLogger("manyheads")

# What can be changed besides the GPU's own figures.
ASSUMPTIONS = {"efficiency": EFFICIENCY, "headroom": HEADROOM, "host_watts": 300, "pue": 1.2, "co2_kg_per_kwh": 0.4}

_RECOMPUTE = ("none", "selective", "full")
_UNTIMED = {"dpo": "the reference model", "ppo": "PPO's rollouts"}


class _Option(NamedTuple):
    config: Config
    layout: Layout
    bytes: int


def plan(
    config: Config,
    gpus: int,
    gpu: str | None = None,
    *,
    fixed: Collection[str] = (),
    assume: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """The layout keys in `fixed` keep the config's values. `assume` changes any of the result's `assumptions`."""
    if gpus < 1:
        raise UserError(f"--gpus should be at least 1, not {gpus}")
    if not (kind := find_gpu(name := gpu or config.slurm.gpu_type or "h100")):
        raise UserError(f"the GPU {name!r} is unknown; give --gpu {one_of(GPUS)}, and --assume for what differs")
    figures = _assumptions(GPUS[kind]._asdict() | ASSUMPTIONS, assume or {})
    per_node = min(gpus, config.slurm.gpus_per_node or 8)
    if gpus % per_node:
        raise UserError(f"--gpus {gpus} does not fill nodes of {per_node}; set slurm.gpus_per_node to a divisor of it")
    cluster = Cluster(GPUS[kind]._make(figures[name] for name in GPUS[kind]._fields), per_node, figures["efficiency"])
    config, notes = _with_vocabulary(config)
    if config.rlhf.method in _UNTIMED:
        notes = [*notes, f"no time for {_UNTIMED[config.rlhf.method]}"]
    config = config.replace({"train.compile": is_compiled(config, gpus)})
    room = figures["headroom"] * figures["memory_gib"] * 2**30

    found, least = [], math.inf
    for offload in [config.parallel.offload] if "parallel.offload" in fixed else (False, True):
        for variants in _candidates(config.replace({"parallel.offload": offload}), gpus, per_node, fixed):
            options = [option for variant in variants for option in _micro_batches(variant, gpus, room)]
            least = min([least, *(option.bytes for option in options)])
            if fitting := [option for option in options if option.bytes <= room]:
                best = min(fitting, key=lambda option: sum(step_seconds(option.config, option.layout, cluster)))
                found.append(_describe(best.config, best.layout, cluster, figures))
        if found:
            break
    if least == math.inf:
        check_layout(config, gpus)
    if not found:
        raise UserError(
            f"no layout fits on {gpus:,} x {kind}: the smallest needs {least / 2**30:,.1f} GiB a GPU, and "
            f"{room / 2**30:,.1f} are usable; use more GPUs, or a shorter data.seq_len"
        )
    found.sort(key=lambda row: (-row["tokens_per_s"], row["zero"]))
    if found[0]["data"] > config.train.batch:
        log.warning(f"warning: train.batch={config.train.batch} leaves some of {found[0]['data']:,} data ranks idle")
    tokens = config.train.steps * step_tokens(config)
    return {
        "gpu": kind,
        "gpus": gpus,
        "parameters": parameters(config.model),
        "tokens": tokens,
        "flops": tokens * flops_per_token(config.model, config.data.seq_len),
        "layouts": found,
        "assumptions": figures,
        "notes": notes,
    }


def _assumptions(defaults: dict[str, float], assumed: Mapping[str, float]) -> dict[str, float]:
    for name, value in assumed.items():
        if name not in defaults:
            raise UserError(f"--assume: {name} is not one of {one_of(defaults)}")
        most = 1 if name in ("efficiency", "headroom") else 1e12
        if not (0 < value <= most or (value == 0 and name in ("host_watts", "co2_kg_per_kwh"))):
            raise UserError(f"--assume: {name}={value:g} should be above 0 and at most {most:g}")
    return {**defaults, **assumed}


def _with_vocabulary(config: Config) -> tuple[Config, list[str]]:
    """A plan may be made before its data are, or away from them."""
    if config.data.path != demo.NAME:
        with suppress(UserError):
            return open_data(config)[0], []
    return assume_vocabulary(config)


def _candidates(config: Config, gpus: int, per_node: int, fixed: Collection[str]) -> Iterator[list[Config]]:
    """For each grid of ranks and ZeRO stage that can work: its schedules and kinds of recomputation."""
    own = config.by_key()

    def choices(key: str, values: Collection[Any]) -> list[dict[str, Any]]:
        return [{key: value} for value in ([own[key]] if key in fixed else values)]

    config = config if "train.micro_batch" in fixed else config.replace({"train.micro_batch": None})
    pipelines = [ranks for ranks in divisors(gpus) if ranks <= config.model.blocks + 2]
    grids = choices("parallel.tensor", divisors(per_node)), choices("parallel.pipeline", pipelines)
    for tensor, pipeline, zero in itertools.product(*grids, choices("parallel.zero", (1, 2, 3))):
        grid = config.replace(tensor | pipeline | zero)
        piped = grid.parallel.pipeline > 1
        schedules = choices("parallel.schedule", ("1f1b", "interleaved") if piped else ["1f1b"])
        variants = [grid.replace(a | b) for a in schedules for b in choices("train.recompute", _RECOMPUTE)]
        if not (piped and grid.parallel.zero > 1):
            yield [variant for variant in variants if works(variant, gpus)]


def _micro_batches(config: Config, gpus: int, room: float) -> Iterator[_Option]:
    """Doubling, up to the first that does not fit."""
    doubling = [2**power for power in range(max(1, GPU_TOKENS // config.data.seq_len).bit_length())]
    for size in [config.train.micro_batch] if config.train.micro_batch else doubling:
        layout = lay_out(config, gpus, size)
        yield _Option(config, layout, needed := device_bytes(config, fullest(config, layout, weight_bytes(config))))
        # A pipeline with fewer micro-batches than stages would mostly wait.
        if needed > room or layout.micro_batches <= layout.pipeline:
            return


def _describe(config: Config, layout: Layout, cluster: Cluster, figures: dict[str, float]) -> dict[str, Any]:
    memory, step = fullest(config, layout, weight_bytes(config)), step_seconds(config, layout, cluster)
    memory = memory._replace(optimizer=0) if config.parallel.offload else memory
    speed, hours = step_tokens(config) / sum(step), config.train.steps * sum(step) / 3600
    kwh = layout.ranks * hours * (figures["watts"] + figures["host_watts"]) / 1000 * figures["pue"]
    overrides = {
        "parallel.tensor": layout.tensor,
        "parallel.pipeline": layout.pipeline,
        "parallel.zero": layout.zero,
        **({"parallel.schedule": layout.schedule} if layout.schedule else {}),
        **({"parallel.offload": "true"} if config.parallel.offload else {}),
        "train.micro_batch": layout.micro_batch,
        "train.recompute": config.train.recompute,
        "slurm.nodes": layout.ranks // cluster.gpus_per_node,
        "slurm.gpus_per_node": cluster.gpus_per_node,
    }
    names = "tensor", "pipeline", "data", "zero", "schedule", "micro_batch", "micro_batches"
    return {name: getattr(layout, name) for name in names} | {
        "recompute": config.train.recompute,
        "offload": config.parallel.offload,
        "memory_gib": sum(memory) / 2**30,
        "memory_parts_gib": {part: size / 2**30 for part, size in memory._asdict().items()},
        "tokens_per_s": speed,
        "mfu": speed * flops_per_token(config.model, config.data.seq_len) / (layout.ranks * 1e12 * cluster.gpu.tflops),
        "step_seconds": step._asdict(),
        "days": hours / 24,
        "gpu_hours": layout.ranks * hours,
        "kwh": kwh,
        "co2_kg": kwh * figures["co2_kg_per_kwh"],
        "overrides": [f"{key}={value}" for key, value in overrides.items()],
    }
