"""What a batch script runs: start the ranks, and see to it that the run goes on however they end.

| the ranks                               | then                                                       |
| finish, diverge, or find a mistake      | the job ends                                               |
| save and stop on a signal               | requeue                                                    |
| crash or hang                           | restart here; if that brings no checkpoint either, requeue |
| are ended by a time limit, a dead node  | queue a successor, unless Slurm has requeued the job       |
| or pre-emption                          |                                                            |
| are ended by scancel                    | the job ends                                               |
"""

import logging
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ..configs import Config, Diverged, Failure, Interrupted, UserError, load_config
from ..configs.fields import user_path
from ..configs.load import SITE_VARIABLE
from ..configs.slurm import parse_time
from ..train import preflight
from ..train.signals import stop_requests
from . import history, slurm
from .freeze import running_copy
from .step import train_on_allocation
from .submission import note_submission, staged, train_log

log = logging.getLogger("manyheads")

# Names the run for a successor, which gets its predecessor's script but cannot get that script's arguments.
_CONTINUES = "MANYHEADS_CONTINUES"
# Slurm may warn of the time limit up to a minute early, and ranks that start after the warning never hear it.
_SECONDS_TO_RESTART = 180
_CONTROLLER_TRIES, _CONTROLLER_PAUSE = 20, 15


def supervise(name: str, overrides: Sequence[str]) -> int:
    """Train a run in the batch job that we are in. Gives the exit status for the job."""
    if not (job := slurm.this_job()) or os.environ.get("SLURM_PROCID") != "0":
        raise UserError("`manyheads supervise` belongs in a batch script, without srun; `manyheads submit` writes one")
    # A script that was queued from an interactive step inherits that step's variables.
    for variable in [variable for variable in os.environ if variable.startswith("SLURM_STEP")]:
        del os.environ[variable]
    config, code = _frozen(name, overrides, job)
    _log_to(train_log(Path(config.run.dir)))
    try:
        with stop_requests():
            _Supervisor(config, code, job).run()
    except Interrupted:
        return Interrupted.status
    except Failure as failure:
        log.error(f"error: {failure}")
        return failure.status
    return 0


class _Supervisor:
    def __init__(self, config: Config, code: Path, job: str) -> None:
        self._config, self._code, self._job, self._run = config, code, job, Path(config.run.dir)
        self._settled = False

    def run(self) -> None:
        self._check_restarts()
        while not self._settled:
            history.record(self._run, self._job, "started")
            log.info(f"job {self._job} starts on {os.environ['SLURM_JOB_NODELIST']}")
            try:
                train_on_allocation(self._config, self._code, on_signal=self._follow_slurm)
            except (UserError, Diverged) as failure:
                self._settle("diverged" if isinstance(failure, Diverged) else "failed", "a restart would not help")
                raise
            except Failure as failure:
                self._recover(failure)
            else:
                return self._settle("finished", "its work is done")
        raise Interrupted

    def _recover(self, failure: Failure) -> None:
        """Settle the job, unless the ranks should start again in it."""
        if not (job := self._follow_slurm()):
            return
        if isinstance(failure, Interrupted) or job.preempted_at:
            return self._requeue(job, "preempted" if job.preempted_at else "interrupted")
        log.error(f"error: {failure}")
        fruitless, seconds_left = self._check_restarts(), parse_time(job.time_left)
        if fruitless > 1 or (
            seconds_left is not None and seconds_left < self._config.slurm.warning + _SECONDS_TO_RESTART
        ):
            return self._requeue(job, "crashed")
        history.record(self._run, self._job, "crashed")
        log.info(f"restarting on the same nodes, from step {history.saved_step(self._run):,}")

    def _follow_slurm(self) -> slurm.SlurmJob | None:
        """The job, if it is still running. Called at once on a signal, as SIGKILL may come before srun ends."""
        if self._settled:
            return None
        job = self._ask_slurm()
        # A signal may have arrived meanwhile, and its own call of this method has then done the rest.
        if self._settled:
            return None
        if job and int(job.restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            self._settle("preempted" if job.preempted_at else "interrupted", "Slurm has requeued it")
        elif job and job.live and job.state != "COMPLETING":
            return job
        elif job and (job.preempted_at or job.reason in ("TimeLimit", "NodeDown")):
            self._settle("preempted" if job.preempted_at else "interrupted", "Slurm has ended it")
            self._queue_successor(job)
        else:
            self._settle("cancelled", "it stays so until it is submitted again")
        return None

    def _requeue(self, job: slurm.SlurmJob, event: str) -> None:
        self._settle(event, f"it goes back in the queue, to resume from step {history.saved_step(self._run):,}")
        if not slurm.requeue(self._job):
            self._queue_successor(job)

    def _queue_successor(self, job: slurm.SlurmJob) -> None:
        """With the same script, and what sbatch's command line may have added to it."""
        options = {
            "dependency": f"afterany:{self._job}",
            "array": os.environ.get("SLURM_ARRAY_TASK_ID"),
            "job-name": os.environ["SLURM_JOB_NAME"],
            "nodes": os.environ["SLURM_JOB_NUM_NODES"],
            "ntasks-per-node": os.environ.get("SLURM_NTASKS_PER_NODE"),
            "gpus-per-node": os.environ.get("SLURM_GPUS_PER_NODE"),
            "cpus-per-task": os.environ.get("SLURM_CPUS_PER_TASK"),
            "time": job.time_limit,
            "partition": job.partition,
            "account": job.account,
            "qos": job.qos,
            "export": "ALL",
        }
        script = slurm.call("scontrol", "write", "batch_script", self._job, "-")
        arguments = [f"--{name}={value}" for name, value in options.items() if value]
        successor = slurm.sbatch(script, *arguments, variables={_CONTINUES: str(self._run)})
        successor += f"_{options['array']}" if options["array"] else ""
        note_submission(self._config, successor, self._code, "queued")
        log.info(f"job {self._job} cannot be requeued, so job {successor} follows it")

    def _check_restarts(self) -> int:
        fruitless = history.fruitless_starts(history.read(self._run), history.saved_step(self._run))
        if fruitless > self._config.slurm.restarts:
            self._settle("failed", "it gives up")
            raise Failure(
                f"no new checkpoint was saved, and slurm.restarts={self._config.slurm.restarts} allows no more starts. "
                "Mend the cause, or leave out a bad node with slurm.exclude=NODE, and submit again"
            )
        return fruitless

    def _settle(self, event: str, outlook: str) -> None:
        self._settled = True
        history.record(self._run, self._job, event)
        log.info(f"job {self._job} {event}: {outlook}")

    def _ask_slurm(self) -> slurm.SlurmJob | None:
        """A controller that is busy or restarting must not end the run."""
        for _ in range(_CONTROLLER_TRIES):
            try:
                return slurm.jobs([self._job]).get(self._job)
            except Failure as failure:
                log.warning(f"warning: {failure}")
                time.sleep(_CONTROLLER_PAUSE)
        raise Failure("Slurm's controller does not answer; submit the run again once it does")


def _frozen(name: str, overrides: Sequence[str], job: str) -> tuple[Config, Path]:
    """The config and code that this job is bound to. Under a script of the user's own, its first start fixes them."""
    run = user_path(os.environ.pop(_CONTINUES, "") or load_config(name, overrides).run.dir).absolute()
    if earlier := [event for event in history.read(run) if event["job"] == job and "code" in event]:
        os.environ[SITE_VARIABLE] = ""
        return load_config(run / "config.yaml", {"train.stop_at": earlier[-1]["stop_at"]}), Path(earlier[-1]["code"])
    config, _ = preflight.check_training(load_config(name, overrides))
    if not (code := running_copy()):
        with staged(config) as code:
            note_submission(config, job, code)
    return config, code


def _log_to(path: Path) -> None:
    """From here on we write to the run's log, in the form that rank 0 does."""
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        if not os.path.sameopenfile(file.fileno(), sys.stderr.fileno()):
            print(f"the log goes on in {path}", file=sys.stderr, flush=True)
        os.dup2(file.fileno(), sys.stderr.fileno())
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers = [handler]
