"""Calls of Slurm's own commands: sbatch, squeue, scontrol and scancel."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..configs import Failure, UserError
from .script import option_names

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# These say where the cluster is. Every other SLURM_ variable describes the job that we are in.
_CLUSTER_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
# The options whose variable is not SBATCH_ and their own name.
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE", "array": "SBATCH_ARRAY_INX"}


class SlurmJob(NamedTuple):
    """A row of squeue. A field that has no value is empty."""

    id: str
    uid: str
    state: str
    restarts: str
    preempted_at: str
    time_limit: str
    time_left: str
    nodes: str
    partition: str
    account: str
    qos: str
    reason: str

    @property
    def live(self) -> bool:
        return self.state not in _ENDED


_COLUMNS = "JobArrayID UserID State RestartCnt PreemptTime TimeLimit TimeLeft NumNodes Partition Account QOS Reason"


def this_job() -> str | None:
    """The id of the job that we are in. For an array's last task, SLURM_JOB_ID would name the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def sbatch(script: str, *options: str, variables: Mapping[str, str] | None = None) -> str:
    """Queue a script, and give the job's id."""
    # A variable such as SBATCH_PARTITION in the user's profile would beat the script's own line.
    beaten = {_VARIABLES.get(name, f"SBATCH_{name.upper().replace('-', '_')}") for name in option_names(script)}
    environment = {name: value for name, value in os.environ.items() if name not in beaten}
    if this_job():
        stale = {name for name in environment if name.startswith(("SLURM_", "SLURMD_"))} - _CLUSTER_VARIABLES
        environment = {name: value for name, value in environment.items() if name not in stale}
    try:
        answer = call("sbatch", "--parsable", *options, stdin=script, environment={**environment, **(variables or {})})
    except Failure as refusal:
        raise UserError(refusal) from None
    # A site's wrapper may print a notice first.
    return answer.splitlines()[-1].partition(";")[0]


def jobs(ids: Iterable[str]) -> dict[str, SlurmJob]:
    """Those that Slurm still knows. It forgets a job some minutes after its end."""
    if not (ids := list(ids)):
        return {}
    columns = ",".join(f"{column}:|" for column in _COLUMNS.split())
    # Variables such as SQUEUE_PARTITION would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    options = "--noheader", "--all", "--array", "--states=all", f"--jobs={','.join(ids)}", f"--Format={columns}"
    try:
        lines = call("squeue", *options, environment=environment).splitlines()
    except Failure as failure:
        if "Invalid job id" not in str(failure):
            raise
        lines = []
    rows = [line.removesuffix("|").split("|", len(SlurmJob._fields) - 1) for line in lines if "|" in line]
    return {row[0]: SlurmJob(*("" if cell in ("(null)", "N/A", "None") else cell for cell in row)) for row in rows}


def requeue(job: str) -> bool:
    """False if the cluster forbids it. `Incomplete` leaves alone a job that has just been cancelled."""
    try:
        call("scontrol", "requeue", "Incomplete", job)
    except Failure:
        return False
    return True


def call(*command: str, stdin: str = "", environment: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command, input=stdin, env=environment, capture_output=True, encoding="utf-8", errors="surrogateescape"
        )
    except FileNotFoundError:
        raise UserError(f"there is no {command[0]} here; use a login node of a Slurm cluster") from None
    if done.returncode:
        raise Failure(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout.strip()
