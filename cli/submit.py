"""The commands that queue and run Slurm jobs: `submit`, `supervise` and `selftest`."""

from typing import Annotated, Any

import typer

from ..configs import Failure, load_config
from .arguments import ConfigArguments, split_arguments
from .output import JsonFlag, emit


def submit(
    arguments: ConfigArguments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script, and stop.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Queue a Slurm job that trains or resumes the run, and goes on until it is finished."""
    from .. import launch

    config = load_config(*split_arguments(arguments))
    if not dry_run:
        emit_jobs(launch.submit(config), as_json)
    elif as_json:
        emit({"job_id": None, "script": launch.job_script(config)}, as_json)
    else:
        print(launch.job_script(config), end="")


def emit_jobs(result: dict[str, Any], as_json: bool) -> None:
    """With job ids free of thousands separators, so that they can be pasted after scancel."""
    ids = {name: str(value) for name, value in result.items() if name.endswith("job_id") and value}
    emit(result if as_json else result | ids, as_json)


def supervise(arguments: ConfigArguments = None) -> None:
    """In a batch script: start the ranks, and restart or requeue them until the run ends."""
    from .. import launch

    raise typer.Exit(launch.supervise(*split_arguments(arguments)))


def selftest(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    as_json: JsonFlag = False,
) -> None:
    """Prove a cluster: train briefly on slurm.nodes nodes, interrupt and resume, and compare with one GPU."""
    from .. import launch

    result = launch.self_test(overrides or [])
    emit(result, as_json)
    if not result["resumed_from_step"]:
        raise Failure("the run ended without hearing the signal to save; try again with more train.steps")
    if not result["passed"]:
        raise Failure(f"{result['ranks']} ranks and one differ by more than rounding explains")
