"""This process as a rank of a job: which one it is, where the ranks meet, and how it ends."""

import atexit
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..configs import Diverged, Failure, Interrupted, UserError

# Set by our own launchers: a folder in which ranks leave their reports, and those of one machine meet.
JOB_FOLDER = "MANYHEADS_JOB_FOLDER"

# Below the ports that Linux hands out to outgoing connections.
_PORTS = range(12_000, 32_000)


class Job(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    from_srun: bool = False

    def gpu(self, visible: int) -> int:
        """Which of the GPUs that this rank sees is its own. Slurm may show it the node's, a few, or only that one."""
        return self.local_rank % visible


def find_job() -> Job | None:
    """None if this process was not started as a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
        return Job(rank, ranks, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    # A lone task of the user's may start ranks of its own, and under --pty only the first task runs the command.
    tasks, interactive = int(env.get("SLURM_STEP_NUM_TASKS", 0)), "SLURM_PTY_PORT" in env and os.isatty(0)
    if tasks > (0 if JOB_FOLDER in env else 1) and not interactive:
        return Job(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), step_nodes()[host()], from_srun=True)
    return None


def host() -> str:
    """As Slurm names it, which is the name that `--exclude` takes."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def step_nodes() -> dict[str, int]:
    """The nodes that srun started tasks on, and how many on each. Slurm writes the counts as `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    return dict(zip(expand_nodes(os.environ["SLURM_STEP_NODELIST"]), counts, strict=True))


def expand_nodes(nodelist: str) -> list[str]:
    """`a[08-09,12],b` is a08, a09, a12 and b. A container has no `scontrol` to ask."""

    def numbers(ranges: str) -> list[str]:
        spans = [span.split("-") for span in ranges.split(",")]
        return [str(n).zfill(len(span[0])) for span in spans for n in range(int(span[0]), int(span[-1]) + 1)]

    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        parts = [numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", pattern))]
        names += map("".join, itertools.product(*parts))
    return names


def node_address(node: str) -> str:
    """A node's name need not resolve, but Slurm knows where it is."""
    with suppress(OSError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True).stdout
        if found := re.search(r"\bNodeAddr=(\S+)", shown):
            return found[1]
    return node


def step_name() -> str:
    return f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"


def meeting_point() -> tuple[str, int]:
    """Where rank 0 of an srun step listens. Each step has its own port, so that several can share a node."""
    first, *others = step_nodes()
    address = (os.environ.get("MASTER_ADDR") or node_address(first)) if others else "127.0.0.1"
    return address, int(os.environ.get("MASTER_PORT") or _PORTS[zlib.crc32(step_name().encode()) % len(_PORTS)])


def abort(failure: Failure) -> NoReturn:
    """End this process now, from any thread. A normal exit could wait for ranks that are not coming."""
    rank, folder = (find_job() or Job()).rank, os.environ.get(JOB_FOLDER)
    with suppress(OSError):
        if folder:
            report = {"time": time.time(), "status": failure.status, "message": str(failure)}
            Path(folder, f"failure-{rank}.json").write_text(json.dumps(report))
        # A launcher speaks for rank 0, and rank 0 for the others at the two ends that all reach together.
        if (not isinstance(failure, Interrupted | Diverged)) if rank else not folder:
            print(failure if isinstance(failure, Interrupted) else f"error: {failure}", file=sys.stderr)
        sys.stderr.flush()
    os._exit(failure.status)


def leave() -> NoReturn:
    """End this process successfully, after its exit handlers but without tearing the interpreter down.

    A thread of gloo's that still wants the GIL during that teardown aborts the process, and so fails a finished job.
    """
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def first_failure(folder: Path) -> Failure | None:
    """The earliest that a rank reported with `abort`. The later ones tend to follow from it."""
    reports = [json.loads(text) for path in folder.glob("failure-*.json") if (text := path.read_text())]
    if not reports:
        return None
    first = min(reports, key=lambda report: report["time"])
    kinds = {kind.status: kind for kind in (UserError, Diverged, Interrupted)}
    return kinds.get(first["status"], Failure)(first["message"])
