"""This process as a rank of a job: which one it is, and how it tells its launcher that it failed."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..configs import Failure, Interrupted

# Set by our own launcher: a private folder in which the ranks of one machine meet and leave their reports.
JOB_FOLDER = "MANYHEADS_JOB_FOLDER"


class Job(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def find_job() -> Job | None:
    """None if this process was not started as a rank."""
    env = os.environ
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
    return Job(rank, ranks, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))


def abort(failure: Failure) -> NoReturn:
    """End this process now, from any thread. A normal exit could wait for ranks that are not coming."""
    with suppress(OSError):
        if folder := os.environ.get(JOB_FOLDER):
            report = {"time": time.time(), "status": failure.status, "message": str(failure)}
            Path(folder, f"failure-{os.environ['RANK']}.json").write_text(json.dumps(report))
        else:
            print(failure if isinstance(failure, Interrupted) else f"error: {failure}", file=sys.stderr)
        sys.stderr.flush()
    os._exit(failure.status)
