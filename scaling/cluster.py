"""Train a sweep through Slurm: a job array of the runs that can start, and a job after it that queues the next."""

import json
import logging
from pathlib import Path
from typing import Any

from ..configs import Failure
from ..configs.load import SITE_VARIABLE
from ..launch import history, run_status, submit_array
from ..launch.freeze import freeze
from ..launch.script import batch_script, command_line, interpreter, output_path
from ..launch.submission import queue
from .study import Study

log = logging.getLogger("manyheads")

_WAVE = Path(history.FOLDER, "wave.json")


def queue_wave(study: Study) -> dict[str, Any]:
    if not (ready := study.ready()):
        return {"job_id": None}
    jobs = submit_array([run.config for run in ready], study.folder / history.FOLDER / study.folder.name)
    for run in ready:
        if str(run.folder) not in jobs:
            run.fail("the run has ended, but its metrics.jsonl lacks the last step")
    if not jobs:
        return queue_wave(study)
    (study.folder / _WAVE).write_text(json.dumps(list(jobs)))
    array = next(iter(jobs.values())).partition("_")[0]
    return {"job_id": int(array), "next_job_id": _follow(study, [array])}


def after_wave(study: Study) -> dict[str, Any]:
    wave = {run["run"]: run for run in run_status(json.loads((study.folder / _WAVE).read_text()))}
    # Where requeueing is forbidden, a run goes on in a job of its own.
    if live := [run["job_id"] for run in wave.values() if run["job_state"]]:
        return {"job_id": None, "next_job_id": _follow(study, live)}
    if cancelled := [name for name, run in wave.items() if run["state"] == "cancelled"]:
        raise Failure(f"{cancelled[0]} was cancelled, so the sweep stops; the same command carries on")
    for run in study.runs():
        if str(run.folder) in wave and run.state == "pending":
            run.fail(f"job {wave[str(run.folder)]['job_id']} ended without finishing the run; see logs/train.log")
            log.warning(f"warning: {run.folder} failed, and the sweep goes on")
    return queue_wave(study)


def _follow(study: Study, jobs: list[str]) -> int:
    folder, config = study.folder, study.runs()[0].config.replace({"run.dir": str(study.folder)})
    command = command_line([interpreter(config.slurm), freeze(config), "sweep", "--out", folder, "--after-wave"])
    output = output_path(folder / history.FOLDER / "next.log")
    script = batch_script(config.slurm, folder.name, output, {}, [f"{SITE_VARIABLE}= exec {command}"])
    job = queue(script, folder / history.FOLDER / "next.sbatch", f"--dependency=afterany:{':'.join(jobs)}")
    history.record(folder, job, "submitted")
    return int(job)
