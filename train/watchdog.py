"""End a job that has stopped making progress, and name the rank that the others are waiting for.

When time runs out, each rank's watchdog leaves a note of where its main thread is. The rank that hangs is one
that leaves no note (it is frozen, or its node is gone), or else one that is not waiting for any other.
"""

import json
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..configs import Failure
from ..parallel.job import abort, host
from ..parallel.mesh import Mesh

_GRACE_SECONDS = 5
_COMMUNICATION = (f"torch{os.sep}distributed", f"deepspeed{os.sep}comm", "wait_tensor", ".wait(")


@contextmanager
def watch(run: Path, mesh: Mesh, timeout: float) -> Iterator[Callable[[], None]]:
    """Gives the function to call whenever there is progress."""
    notes, hosts = run / "logs" / "hang", mesh.gather(host())
    if mesh.rank == 0:
        shutil.rmtree(notes, ignore_errors=True)
    last, done, main = time.monotonic(), threading.Event(), threading.get_ident()

    def beat() -> None:
        nonlocal last
        last = time.monotonic()

    def guard() -> None:
        silence = 0.0
        while silence < timeout:
            before = last
            if done.wait(tick := min(1.0, timeout / 4)):
                return
            # Counted in ticks, so that a suspended job or a laptop's sleep is not taken for a hang.
            silence = silence + tick if last == before else 0.0
        stack = traceback.extract_stack(sys._current_frames()[main])
        notes.mkdir(parents=True, exist_ok=True)
        (notes / f"{mesh.rank}.json").write_text(json.dumps(_note(stack, mesh.device)))
        time.sleep(_GRACE_SECONDS)
        found = {int(path.stem): json.loads(path.read_text() or "null") for path in notes.glob("*.json")}
        if mesh.rank != min(found):
            time.sleep(_GRACE_SECONDS)
        abort(Failure(f"no progress for {timeout:g} s (parallel.timeout): {_blame(found, hosts)}"))

    threading.Thread(target=guard, name="watchdog", daemon=True).start()
    try:
        yield beat
    finally:
        done.set()


def _note(stack: traceback.StackSummary, device: torch.device) -> dict[str, Any]:
    # NCCL calls return at once, so on a GPU it is the stream that waits.
    waiting = device.type == "cuda" and not torch.cuda.current_stream(device).query()
    waiting |= any(sign in f"{frame.filename} {frame.line}" for frame in stack[-2:] for sign in _COMMUNICATION)
    return {
        "waiting": waiting,
        "at": f"{stack[-1].filename}:{stack[-1].lineno}",
        "stack": "".join(stack.format()),
    }


def _blame(notes: dict[int, Any], hosts: list[str]) -> str:
    if silent := [rank for rank in range(len(hosts)) if not notes.get(rank)]:
        return ", ".join(f"rank {rank} on {hosts[rank]} does not respond" for rank in silent[:8])
    if stuck := [rank for rank in sorted(notes) if not notes[rank]["waiting"]]:
        return ", ".join(f"rank {rank} on {hosts[rank]} is stuck at {notes[rank]['at']}" for rank in stuck[:8])
    return "every rank waits for the network or its GPU; their stacks are in the run's logs/hang"
