"""Run a function on several ranks of this machine, and make them end together."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from ..configs import Config, Diverged, Failure, Interrupted
from ..configs.layout import check_layout
from ..data.workers import count_workers
from ..parallel.job import JOB_FOLDER, first_failure
from ..train import preflight
from ..train.signals import signals_held, stop_requests

# How long the others may take to reach the same end once a rank has stopped in good order.
_ORDERLY_SECONDS = 30


def train_on_ranks(config: Config, ranks: int) -> dict[str, Any]:
    """`manyheads.train.train` in `ranks` new processes."""
    check_layout(config, ranks)
    config, _ = preflight.check_training(config)
    return run_ranks(
        f"{__package__}.rank:train", [config.to_dict()], ranks, Path(config.run.dir, "logs"), stoppable=True
    )


def evaluate_on_ranks(
    model: str | Path, overrides: Sequence[str], ranks: int, trust_code: bool = False
) -> dict[str, Any]:
    """`manyheads.train.evaluate` in `ranks` new processes."""
    check_layout(preflight.check_evaluation(model, overrides, trust_code).config, ranks)
    return run_ranks("manyheads.train:evaluate", [str(model), list(overrides), trust_code], ranks)


def run_ranks(
    function: str, arguments: list[Any], ranks: int, logs: Path | None = None, stoppable: bool = False
) -> Any:
    """Rank 0's result of `module:function`, or the error of the first rank to fail. Arguments travel as JSON.

    Rank 0 writes to our standard error, and the others to `logs`. If `stoppable`, signals are passed on.
    """
    processes: list[subprocess.Popen[bytes]] = []

    def pass_on() -> None:
        for process in processes:
            process.send_signal(signal.SIGTERM)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="manyheads-")))
        (folder / "call.json").write_text(json.dumps({"function": function, "arguments": arguments, "path": sys.path}))
        (logs or folder).mkdir(parents=True, exist_ok=True)
        stop = stack.enter_context(stop_requests(pass_on)) if stoppable else None
        stack.callback(_end, processes)
        with signals_held() if stoppable else nullcontext():
            for rank in range(ranks):
                with ((logs or folder) / f"rank-{rank}.log").open("ab") if rank else nullcontext(2) as log:
                    command = [sys.executable, "-P", "-m", f"{__package__}.rank"]
                    environment = _environment(folder, rank, ranks)
                    processes.append(
                        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
                    )
        if stop and stop.is_set():
            pass_on()
        return _wait(processes, folder)


def _environment(folder: Path, rank: int, ranks: int) -> dict[str, str]:
    cores = count_workers(None)
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        JOB_FOLDER: folder,
    }
    threads = {"OMP_NUM_THREADS": str(max(1, cores // ranks))}
    return {**threads, **os.environ, **{name: str(value) for name, value in numbers.items()}}


def _wait(processes: list[subprocess.Popen[bytes]], folder: Path) -> Any:
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if set(statuses) - {None, 0, Interrupted.status, Diverged.status}:
            break
        if set(statuses) - {None, 0}:
            deadline = min(deadline, time.monotonic() + _ORDERLY_SECONDS)
        time.sleep(0.02)
    if set(statuses) == {0}:
        return json.loads((folder / "result.json").read_text())

    # A rank's death makes its peers fail in turn. The cause is one that died without a word, or else the first.
    for rank, status in enumerate(statuses):
        if status and not (folder / f"failure-{rank}.json").exists():
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise Failure(f"rank {rank} {how}" + ", perhaps for lack of memory" * (status == -signal.SIGKILL))
    raise first_failure(folder) or Failure("the ranks ended without a result")


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()
