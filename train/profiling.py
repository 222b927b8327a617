"""Profile a few steps: a trace for Perfetto, and a short table of where the time went."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from ..configs import Config
from ..parallel.mesh import Mesh

STEPS = 3
# The spans that the loop and the optimizer mark. The optimizer's lie within "ZeRO".
PHASES = "waiting for data", "forward and backward", "ZeRO", "gradient norm", "AdamW", "Muon", "logging"
_KINDS = {
    "communication": r"gloo|nccl|c10d|wait_tensor",
    "fused attention": r"attention|flash|fmha|sdpa",
    "matrix products": r"mm$|gemm|nvjet|cutlass|linear",
}


def profiled(steps: range, config: Config, mesh: Mesh) -> Iterator[int]:
    """The steps, with the profiler on for those asked for. The first rank of each pipeline stage takes part."""
    first = config.log.profile if mesh.stage.rank == 0 else None
    if first is None or first not in steps:
        yield from steps
        return
    yield from range(steps.start, first)
    gpu, chosen = mesh.device.type == "cuda", range(first, min(first + STEPS, steps.stop))
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * gpu]) as profiler:
        yield from chosen
    trace = Path(config.run.dir, "logs", f"profile-rank-{mesh.rank}.json")
    profiler.export_chrome_trace(str(trace))
    text = table(profiler.events(), len(chosen), gpu)
    trace.with_suffix(".txt").write_text(text)
    logging.getLogger("manyheads").info(f"{text}The trace is {trace}; open it in Perfetto")
    yield from range(chosen.stop, steps.stop)


def table(events: Any, steps: int, gpu: bool) -> str:
    """On a GPU the times are those of its kernels, and on a CPU those of the main thread."""
    phases, kernels = Counter[str](), Counter[str]()
    main = next(event.thread for event in events if event.name in PHASES)
    for event in events:
        if event.device_type == DeviceType.CPU and event.name in PHASES:
            phases[event.name] += event.device_time_total if gpu else event.cpu_time_total
        elif gpu and event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            kernels[event.name] += event.device_time_total
        elif not gpu and event.thread == main:
            kernels[re.sub(r"## Call CompiledFxGraph.*", "compiled element-wise code", event.name)] += (
                event.self_cpu_time_total
            )
    phases["ZeRO"] -= phases["gradient norm"] + phases["AdamW"] + phases["Muon"]
    if gpu:
        # Backward kernels are launched by another thread, outside the span.
        phases["forward and backward"] += kernels.total() - phases.total()
    total, kinds = phases.total(), Counter[str]()
    for name, time in kernels.items():
        kinds[next((kind for kind, signs in _KINDS.items() if re.search(signs, name)), "the rest")] += time
    kinds["the rest"] += total - kinds.total()

    def section(title: str, times: list[tuple[str, int]]) -> str:
        rows = (f"{time / steps / 1000:10.1f} {time / total:6.1%}  {name[:90]}\n" for name, time in times if time > 0)
        return f" ms a step  share  {title}\n{''.join(rows)}\n"

    by_phase = [(name, phases[name]) for name in PHASES]
    return (
        section("by phase", by_phase)
        + section("by kind of work", kinds.most_common())
        + section("the dearest operations", kernels.most_common(8))
    )
