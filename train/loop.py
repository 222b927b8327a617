"""The training loop."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.profiler import record_function

from ..configs import Config
from ..model import Batch
from .checkpoints import Checkpoints, is_multiple
from .profiling import profiled
from .report import Report
from .schedule import learning_rate
from .state import RunState
from .trainer import Trainer


def loop(
    config: Config,
    state: RunState,
    trainer: Trainer,
    batches: Iterator[Batch],
    validate: Callable[[], dict[str, Any]],
    checkpoints: Checkpoints,
    report: Report,
    stop: threading.Event,
    beat: Callable[[], None],
) -> str:
    """Advance `state`, and say how that ended: finished, stopped, interrupted or diverged."""
    last, patience = config.train.last_step, config.train.patience
    for step in profiled(range(state.step + 1, last + 1), config, trainer.mesh):
        started = time.perf_counter()
        with record_function("waiting for data"):
            batch = next(batches)
        outcome = trainer.step(step, batch, learning_rate(config, step))
        seconds = time.perf_counter() - started
        beat()

        skipped = not math.isfinite(outcome.grad_norm)
        state.step, state.tokens, state.skipped = step, state.tokens + outcome.tokens, state.skipped + skipped
        state.guard.observe(outcome.loss if trainer.task.steady else 0, skipped)
        state.validation = validate() if step == last or is_multiple(step, config.eval.every) else {}
        with record_function("logging"):
            report(state, outcome, seconds)

        if patience and (state.guard.bad_steps >= patience or (step == config.train.steps and _ends_badly(state))):
            return "diverged"
        if not (patience and state.guard.bad_steps):
            checkpoints.prune()
        stopping, due = trainer.mesh.any(stop.is_set(), checkpoints.due(step))
        if stopping or due or step == last:
            checkpoints.save(state)
            beat()
        if stopping and step < last:
            return "interrupted"
    return "finished" if last == config.train.steps else "stopped"


def _ends_badly(state: RunState) -> bool:
    """There are no more steps to wait for: the run ends on bad ones, and they were most of it or did harm."""
    guard = state.guard
    return guard.bad_steps > 1 and (guard.bad_steps > guard.seen or guard.is_far_off(state.validation.get("loss", 0)))
