"""What became of a run's Slurm jobs, kept in the run directory: many clusters have no `sacct` to ask."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint import store
from . import slurm

FOLDER = "slurm"
# The compiler's caches of one submission.
COMPILED = f"{FOLDER}/compiled"

Event = dict[str, Any]


def record(run: Path, job: str, event: str, **details: Any) -> None:
    """`event` is submitted, queued (by an earlier job), started, or how a start ended."""
    row = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "job": job, "event": event, "step": saved_step(run)}
    row |= {**details, "run": str(run.resolve()), "uid": os.getuid()}
    with (run / FOLDER / "jobs.jsonl").open("a") as file:
        file.write(json.dumps(row) + "\n")


def read(run: Path) -> list[Event]:
    """Oldest first. A copy of a run directory does not inherit the original's jobs."""
    events = []
    with suppress(FileNotFoundError):
        for line in (run / FOLDER / "jobs.jsonl").read_bytes().splitlines():
            # A node may die in the middle of a line.
            with suppress(ValueError):
                events.append(json.loads(line))
    here = str(run.resolve())
    return [event for event in events if event["run"] == here]


def saved_step(run: Path) -> int:
    return max(map(store.step_of, store.list_checkpoints(run)), default=0)


def known_jobs(events: Iterable[Event]) -> dict[str, slurm.SlurmJob]:
    """What Slurm says of these jobs. Ids are used again, so the owner must match too."""
    owners = {event["job"]: str(event["uid"]) for event in events}
    return {id: job for id, job in slurm.jobs(owners).items() if owners.get(id) == job.uid}


def fruitless_starts(events: list[Event], step: int) -> int:
    """Starts from the checkpoint at `step` since the user last submitted. Being pre-empted is not their fault."""
    count = 0
    for event in events:
        if event["event"] == "submitted" or event["step"] != step:
            count = 0
        elif event["event"] == "started":
            count += 1
        elif event["event"] == "preempted":
            count = max(0, count - 1)
    return count
