"""The `status` command."""

from datetime import timedelta
from typing import Annotated, Any

import typer

from .output import JsonFlag, emit, print_table


def status(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Runs, or folders of runs. Default: runs/.", show_default=False),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the state, step, loss, speed and time left of runs, with their Slurm jobs."""
    from .. import launch

    found = launch.run_status(runs or [])
    if as_json:
        emit({"runs": found}, as_json)
    elif found:
        print_table({name: "-" if cell is None else cell for name, cell in _cells(run).items()} for run in found)
    else:
        print("There are no runs in runs/.")


def _cells(run: dict[str, Any]) -> dict[str, Any]:
    job = run["job_id"]
    if run["job_state"]:
        detail = f"time left {run['job_time_left']}" if run["job_time_left"] else run["job_reason"]
        job += f" on {run['nodes']} node{'s' * (run['nodes'] > 1)}" + (f", {detail}" if detail else "")
    return {
        "run": run["run"] if run["run"].isprintable() else repr(run["run"]),
        "state": run["state"],
        "step": run["steps"] and f"{run['step']:,}/{run['steps']:,}",
        "loss": run["loss"],
        "tokens/s": run["tokens_per_s"] and round(run["tokens_per_s"]),
        "left": str(timedelta(seconds=round(run["seconds_left"]))) if run["seconds_left"] else None,
        "restarts": run["restarts"],
        "job": job,
    }
