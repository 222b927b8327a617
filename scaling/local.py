"""Train a sweep on this machine. One set of ranks takes run after run, and is started again if it dies."""

import gc
import logging
import math
import sys
from pathlib import Path

from ..configs import Diverged, Failure, Interrupted
from ..configs.layout import fewest_ranks
from ..launch.local import run_ranks
from ..train import preflight
from ..train.signals import stop_requests
from .design import load_design
from .study import Study

log = logging.getLogger("manyheads")


def default_ranks(study: Study) -> int:
    from ..parallel.devices import gpu_count

    return gpu_count() or math.lcm(*(fewest_ranks(run.config) for run in study.runs()))


def train_here(study: Study, ranks: int) -> None:
    while ready := study.ready():
        try:
            run_ranks(f"{__name__}:work", [str(study.folder)], ranks, study.folder / "logs", stoppable=True)
        except Interrupted:
            raise
        except Failure as failure:
            # A run fails only in fresh ranks, so never for what an earlier run left behind in them.
            if ready[0].state == "pending":
                ready[0].fail(str(failure))
                log.warning(f"warning: {ready[0].folder} failed, and the sweep goes on: {failure}")


def work(folder: str) -> None:
    """What each rank does. They pick the same runs, as a run's files are complete before any rank leaves it."""
    with stop_requests() as stop:
        import torch

        from ..train.lifecycle import carry_on

        study = Study(load_design(Path(folder)), Path(folder))
        while ready := study.ready():
            runs = study.runs()
            print(f"\nrun {sum(run.state != 'pending' for run in runs) + 1} of {len(runs)}", file=sys.stderr)
            try:
                carry_on(*preflight.check_training(ready[0].config), stop)
            except Diverged:
                print("the run diverged, and the sweep goes on", file=sys.stderr)
            if ready[0].state == "pending":
                raise Failure("the run has ended, but its metrics.jsonl lacks the last step")
            if torch.distributed.get_rank() == 0:
                study.write_results()
            # Otherwise the models' memory, and the compiler's limited room for their shapes, would run out.
            torch.compiler.reset()
            gc.collect()
