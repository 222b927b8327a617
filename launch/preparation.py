"""`prepare --slurm`: write a dataset's parts in a job array, and join them in a job that follows it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import data
from ..configs import load_config
from ..configs.fields import user_path
from . import history, slurm
from .freeze import freeze
from .script import batch_script, command_line, interpreter, output_path
from .submission import queue, refuse_second_job

_MOST_TASKS = 32
_CPUS_PER_TASK = 8


def submit_preparation(
    inputs: Sequence[str | Path], out: str | Path, overrides: Sequence[str] = (), **options: Any
) -> dict[str, Any]:
    """The tokenizer and the parts are fixed here, with the `options` of `plan_parts`. `overrides` set slurm.* keys.

    Scripts and logs go to a folder beside the dataset, whose own bytes do not depend on how it was made.
    """
    out = user_path(out).absolute()
    folder = out.with_name(f"{out.name}.jobs")
    config = load_config("decoder", [f"slurm.nodes={_MOST_TASKS}", *overrides]).replace({"run.dir": str(folder)})
    request, logs = config.slurm, output_path(folder)
    # Without a cluster this fails now, and not after a tokenizer has been trained.
    slurm.call("sbatch", "--version")
    refuse_second_job(folder)
    if not (tasks := min(request.nodes, data.plan_parts(inputs, out, **options))):
        return {"job_id": None, **data.finish_parts(out)}

    prepare = f"exec {command_line([interpreter(request), freeze(config), 'prepare', '--out', out])}"
    write = f'{prepare} --task "$SLURM_ARRAY_TASK_ID/{tasks}" --workers "$SLURM_CPUS_PER_TASK"'
    needs = {"array": f"0-{tasks - 1}", "cpus-per-task": request.cpus_per_rank or _CPUS_PER_TASK}
    script = batch_script(request, f"prepare-{out.name}", f"{logs}/task-%a.log", needs, [write])
    array = queue(script, folder / "parts.sbatch")
    for task in range(tasks):
        history.record(folder, f"{array}_{task}", "submitted")

    # Also after a task has failed: it then names the part that is missing, rather than wait in the queue for ever.
    script = batch_script(request, f"finish-{out.name}", f"{logs}/finish.log", {}, [f"{prepare} --finish"])
    last = queue(script, folder / "finish.sbatch", f"--dependency=afterany:{array}")
    history.record(folder, last, "submitted")
    return {"job_id": int(last), "array_job_id": int(array), "tasks": tasks, "path": str(out), "logs": str(folder)}
