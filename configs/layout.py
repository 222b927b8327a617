"""How a run is laid over its ranks: degrees of parallelism, pipeline stages and micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from .arithmetic import layer_flops
from .errors import UserError
from .fields import divisors, one_of
from .model import ModelConfig
from .schema import Config


@dataclass(frozen=True)
class Layout:
    data: int
    pipeline: int
    tensor: int
    zero: int
    schedule: str | None
    stages: tuple[range, ...]
    """The layers of each stage. Stage s runs on pipeline rank s % pipeline."""
    micro_batch: int
    micro_batches: int

    @property
    def ranks(self) -> int:
        return self.data * self.pipeline * self.tensor

    def layers(self, pipeline_rank: int) -> list[int]:
        return [layer for stage in self.stages[pipeline_rank :: self.pipeline] for layer in stage]

    def __str__(self) -> str:
        degrees = f"data {self.data} x pipeline {self.pipeline} x tensor {self.tensor}"
        schedule = f", {self.schedule}" if self.schedule else ""
        return f"{degrees}, ZeRO {self.zero}{schedule}, {self.micro_batches} x {self.micro_batch} sequences a rank"


def fewest_ranks(config: Config) -> int:
    return config.parallel.tensor * config.parallel.pipeline


def lay_out(config: Config, ranks: int, largest_micro_batch: int) -> Layout:
    check_layout(config, ranks)
    parallel = config.parallel
    data = ranks // fewest_ranks(config)
    rows = -(-config.train.batch // data)
    micro_batches = -(-rows // largest_micro_batch)
    schedule = parallel.schedule if parallel.pipeline > 1 else None
    if schedule == "1f1b" and micro_batches < parallel.pipeline:
        schedule = "gpipe"
    # The interleaved schedule runs its micro-batches in equal rounds.
    while schedule == "interleaved" and micro_batches % max(1, micro_batches // parallel.pipeline):
        micro_batches += 1
    stages, micro_batch = _stages(config), -(-rows // micro_batches)
    return Layout(data, parallel.pipeline, parallel.tensor, parallel.zero, schedule, stages, micro_batch, micro_batches)


def _stages(config: Config) -> tuple[range, ...]:
    model, length = config.model, config.data.seq_len
    layers = layer_kinds(model)
    flops = {layer: layer_flops(model, layer, length, config.target_len) for layer in set(layers)}
    costs = [flops[layer] for layer in layers]
    if not _head_can_stand_alone(config):
        costs[-2:] = [sum(costs[-2:])]
    starts = _balanced(tuple(costs), _stage_count(config, config.parallel.pipeline))
    return tuple(range(start, stop) for start, stop in pairwise([*starts, len(layers)]))


def layer_kinds(model: ModelConfig) -> list[int]:
    """For each layer, the first with the same weights and FLOPs. Mostly only the ends of a stack differ."""
    encoders, blocks = model.encoder_blocks, model.blocks
    if not model.is_uniform or model.share_layers or model.position == "t5":
        return list(range(blocks + 2))
    usual = max(1, encoders) + 1
    first = [layer if layer in (0, 1, encoders) else 2 for layer in range(usual)]
    return [*first, *[usual] * (blocks + 1 - usual), blocks + 1]


def balance(costs: Sequence[float], parts: int) -> list[int]:
    """Where each of `parts` runs of consecutive items starts, so that the dearest run is the cheapest possible."""

    def cut(limit: float) -> list[int] | None:
        # Filled from the back, each run taking its even share if the rest still fits: early stages hold
        # the most activations, so they get what slack there is.
        starts, stop = [], len(costs)
        for left in range(parts, 0, -1):
            start, load = stop - 1, costs[stop - 1]
            share = min(limit, sum(costs[:stop]) / left)
            while start >= left and load + costs[start - 1] <= limit:
                if load >= share and _runs_needed(costs[:start], limit) < left:
                    break
                start -= 1
                load += costs[start]
            starts.append(start)
            stop = start
        return starts[::-1] if stop == 0 else None

    low, high = max(costs), sum(costs)
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if _runs_needed(costs, middle) <= parts else (middle, high)
    starts = cut(high * (1 + 1e-9))
    assert starts is not None
    return starts


# The planner lays one model out thousands of times.
_balanced = lru_cache(maxsize=256)(balance)


def _runs_needed(costs: Sequence[float], limit: float) -> int:
    runs, load = 0, math.inf
    for cost in reversed(costs):
        runs, load = (runs, load + cost) if load + cost <= limit else (runs + 1, cost)
    return runs


def works(config: Config, ranks: int) -> bool:
    return not _problem(config, ranks, config.parallel.tensor, config.parallel.pipeline)


def check_layout(config: Config, ranks: int) -> None:
    tensor, pipeline = config.parallel.tensor, config.parallel.pipeline
    if not (problem := _problem(config, ranks, tensor, pipeline)):
        return
    pairs = [(t, p) for t in divisors(ranks) for p in divisors(ranks // t) if not _problem(config, ranks, t, p)]
    pairs = [(t, p) for t, p in pairs if p == 1 or config.parallel.zero == 1]
    pairs.sort(key=lambda pair: abs(math.log(pair[0] / tensor)) + abs(math.log(pair[1] / pipeline)))
    nearest = "".join(f"\n  parallel.tensor={t} parallel.pipeline={p}" for t, p in pairs[:3])
    raise UserError(f"{problem}\nThe nearest layouts that work on {ranks} rank{'s' * (ranks > 1)}:{nearest}")


def _problem(config: Config, ranks: int, tensor: int, pipeline: int) -> str | None:
    model = config.model
    attends = model.mixer not in ("mamba", "rwkv") or model.attention_every
    sizes = {"heads": model.heads if attends else 0, "encoder_heads": model.encoder_heads or 0}
    sizes["mixer_width"] = model.mixer_channels * (model.mixer in ("mamba", "rwkv"))
    for key, size in sizes.items():
        if size % tensor:
            return f"model.{key}={size} cannot be split over parallel.tensor={tensor}; use {one_of(divisors(size))}"
    if (stages := _stage_count(config, pipeline)) > model.blocks + 1 + _head_can_stand_alone(config):
        return f"model.layers={model.layers} is too few to fill the {stages} stages of parallel.pipeline={pipeline}"
    if ranks % (tensor * pipeline):
        return (
            f"parallel.tensor={tensor} x parallel.pipeline={pipeline} needs a multiple of "
            f"{tensor * pipeline} ranks, not {ranks}"
        )
    return None


def _stage_count(config: Config, pipeline: int) -> int:
    interleaved = pipeline > 1 and config.parallel.schedule == "interleaved"
    return pipeline * (config.parallel.interleave if interleaved else 1)


def _head_can_stand_alone(config: Config) -> bool:
    """A tied head without a final norm has no weight of its own, and ZeRO needs one on every rank."""
    return config.model.norm_place != "post" or not config.model.tie_embeddings or not config.model.causal
