"""`status`: where runs stand, from their own files and from Slurm."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..configs import Failure, UserError, load_config
from ..configs.fields import user_path
from ..configs.load import RUN_MARKER
from ..train import lease, rundir
from ..train.inspection import last_row
from . import history
from .slurm import SlurmJob

log = logging.getLogger("manyheads")


def run_status(paths: Sequence[str | Path] = ()) -> list[dict[str, Any]]:
    """Each path is a run or a folder of runs; by default `runs`."""
    runs = []
    for path in paths or ["runs"]:
        if not (found := sorted(_find_runs(user_path(path)))) and paths:
            raise UserError(f"{path} is not a run directory, and has none in it")
        runs += found
    events = {run: history.read(run) for run in runs}
    try:
        jobs = history.known_jobs(event for own in events.values() for event in own)
    except Failure as failure:
        log.warning(f"warning: Slurm's jobs are not shown: {failure}")
        jobs = {}
    # Telling a live writer from one that was killed on another host takes seconds.
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(lambda run: _describe(run, events[run], jobs), events))


def _find_runs(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        if RUN_MARKER in files and "config.yaml" in files:
            folders.clear()
            yield Path(parent)


def _describe(run: Path, events: list[history.Event], known: dict[str, SlurmJob]) -> dict[str, Any]:
    jobs = [known[id] for id in dict.fromkeys(event["job"] for event in events) if id in known]
    job = next((job for job in reversed(jobs) if job.live), None)
    try:
        steps, state = load_config(run / "config.yaml").train.steps, _state(run, events, job, known)
    except UserError as error:
        log.warning(f"warning: {error}")
        steps, state = None, "unreadable"
    row = last_row(run)
    step = row.get("step", 0)
    return {
        "run": str(run),
        "state": state,
        "step": step,
        "steps": steps,
        "loss": row.get("loss"),
        "tokens_per_s": row.get("tokens_per_s"),
        "seconds_left": max(0, steps - step) * row["seconds"] if row and steps else None,
        "job_id": job.id if job else events[-1]["job"] if events else None,
        "job_state": job.state if job else None,
        "job_reason": job and (job.reason or None),
        "job_time_left": job.time_left if job and job.state == "RUNNING" else None,
        "nodes": int(job.nodes.partition("-")[0]) if job else None,
        "restarts": max(0, sum(event["event"] == "started" for event in events) - 1),
    }


def _state(run: Path, events: list[history.Event], job: SlurmJob | None, known: dict[str, SlurmJob]) -> str:
    if job:
        return {"RUNNING": "running", "COMPLETING": "ending", "SUSPENDED": "suspended"}.get(job.state, "queued")
    if lease.holder(run):
        return "running"
    ending = rundir.read_record(run).get("ending")
    if not events or ending in ("finished", "stopped", "diverged"):
        return ending or "unfinished"
    last = events[-1]
    if last["event"] in ("cancelled", "failed"):
        return last["event"]
    # The job never had its say: it was cancelled in the queue, failed in its set-up lines, or lost its node.
    final = known[last["job"]].state if last["job"] in known else None
    return "cancelled" if final == "CANCELLED" else "failed" if final else "unfinished"
