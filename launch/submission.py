"""`submit`: check a run on the login node, freeze its config and code, and queue its job."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..configs import Config, UserError
from ..configs.fields import user_path
from ..configs.gpus import GPUS, find_gpu
from ..configs.layout import check_layout
from ..configs.load import SITE_VARIABLE
from ..configs.memory import HEADROOM, device_bytes, fit_layout, fullest, weight_bytes
from ..train import lease, preflight, pretrained, rundir
from ..train.dry_run import assume_vocabulary
from . import history, slurm
from .container import rank_command
from .freeze import copy_path, freeze
from .script import batch_script, command_line, interpreter, output_path, training_options

log = logging.getLogger("manyheads")

SCRIPT = "job.sbatch"


def submit(config: Config) -> dict[str, Any]:
    """Queue a job that trains or resumes the run. `job_id` is None if there is nothing left to train."""
    config = _check(config)
    run = Path(config.run.dir)
    if _is_done(config):
        log.warning(f"{run} has already reached step {history.saved_step(run):,}; there is nothing to submit")
        return {"job_id": None, "run": str(run)}
    with staged(config) as code:
        job = queue(_script(config, code), run / SCRIPT)
        note_submission(config, job, code)
    return {"job_id": int(job), "run": str(run), "script": str(run / SCRIPT), "log": str(train_log(run))}


def submit_array(configs: Sequence[Config], folder: Path) -> dict[str, str]:
    """Queue runs that share one `slurm` section as a job array, whose script goes to `folder`. Gives each run's job."""
    if any(config.slurm != configs[0].slurm for config in configs):
        raise UserError("the runs of one job array must have the same slurm section")
    if not (configs := [config for config in map(_check, configs) if not _is_done(config)]):
        return {}
    folder, request = folder.absolute(), configs[0].slurm
    output, options = output_path(folder / "slurm.log"), {**training_options(request), "array": f"0-{len(configs) - 1}"}
    with ExitStack() as stack:
        copies = [(config, stack.enter_context(staged(config))) for config in configs]
        cases = [f"  {task}) {_command(*copy)} ;;" for task, copy in enumerate(copies)]
        body = ['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"]
        array = queue(batch_script(request, folder.name, output, options, body), folder / SCRIPT)
        for task, (config, code) in enumerate(copies):
            note_submission(config, f"{array}_{task}", code)
    return {config.run.dir: f"{array}_{task}" for task, config in enumerate(configs)}


def job_script(config: Config) -> str:
    """What `submit` would queue. Nothing is written, and no dataset need be named yet."""
    if config.data.sources:
        config = _check(config)
    else:
        config = config.replace({"run.dir": str(user_path(config.run.dir).absolute())})
        _check_request(config)
        _warn_if_too_large(assume_vocabulary(config)[0])
    return _script(config, copy_path(config))


@contextmanager
def staged(config: Config) -> Iterator[Path]:
    """Freeze a checked config, the model that it starts from and the code, and give the code's folder.

    Until the block ends nobody else can.
    """
    run = Path(config.run.dir)
    refuse_second_job(run)
    preflight.check_weights(config)
    train_log(run).parent.mkdir(parents=True, exist_ok=True)
    with lease.hold(run):
        # Another `submit` may have come and gone since the first look.
        refuse_second_job(run)
        rundir.write_config(config)
        # They hold code, and the run may have come from someone else.
        shutil.rmtree(run / history.COMPILED, ignore_errors=True)
        pretrained.keep_with_run(config)
        if not _is_done(config):
            rundir.update_record(run, ending=None)
        yield freeze(config)


def refuse_second_job(run: Path) -> None:
    for job in history.known_jobs(history.read(run)).values():
        if job.live and job.id != slurm.this_job():
            raise UserError(
                f"{run} already has job {job.id}, which is {job.state.lower()}; wait for it, "
                f"or end it with `scancel {job.id}`"
            )


def queue(script: str, path: Path, *options: str) -> str:
    """Keep the script where its user can read it, and give it to sbatch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script, encoding="utf-8", errors="surrogateescape")
    try:
        return slurm.sbatch(script, *options)
    except UserError as refusal:
        raise UserError(f"{refusal}\nThe slurm.* keys made this request: {path}") from None


def note_submission(config: Config, job: str, code: Path, event: str = "submitted") -> None:
    """With what a later start of the job needs to know beyond the run's config.yaml."""
    history.record(Path(config.run.dir), job, event, code=str(code), stop_at=config.train.stop_at)


def train_log(run: Path) -> Path:
    return run / "logs" / "train.log"


def _check(config: Config) -> Config:
    _check_request(config)
    config, _ = preflight.check_training(config)
    output_path(Path(config.run.dir))
    if (image := config.slurm.container) and user_path(image).exists():
        config = config.replace({"slurm.container": str(user_path(image).absolute())})
    rank_command(config.slurm, [config.run.dir, *config.data.sources])
    _warn_if_too_large(config)
    return config


def _warn_if_too_large(config: Config) -> None:
    """Where the cluster's GPUs are not named, they are taken to be H100s."""
    request = config.slurm
    if not request.gpus_per_node:
        return
    named = find_gpu(f"{request.gpu_type or ''} {request.constraint or ''} {request.partition or ''}")
    kind, gpus = named or "h100", request.nodes * request.gpus_per_node
    room = int(GPUS[kind].memory_gib * 2**30)
    layout = fit_layout(config, gpus, weight_bytes(config), room)
    if (needed := device_bytes(config, fullest(config, layout, weight_bytes(config)))) > HEADROOM * room:
        log.warning(
            f"warning: this job {'cannot' if needed > room else 'may not'} fit: it needs about {needed / 2**30:,.0f} "
            f"GiB a GPU, and the {kind}{'' if named else ', which is assumed,'} has {room / 2**30:.0f}; "
            f"`manyheads plan CONFIG --gpus {gpus} --gpu {kind}` lists the layouts that do"
        )


def _check_request(config: Config) -> None:
    request = config.slurm
    request.check()
    try:
        check_layout(config, request.nodes * request.tasks_per_node)
    except UserError as error:
        raise UserError(
            f"with slurm.nodes={request.nodes} and {request.tasks_per_node} ranks a node: {error}"
        ) from None
    if request.gpus_per_node % config.parallel.tensor:
        log.warning(f"warning: parallel.tensor={config.parallel.tensor} spans nodes, which is much slower than one")


def _is_done(config: Config) -> bool:
    return history.saved_step(Path(config.run.dir)) >= config.train.last_step


def _script(config: Config, code: Path) -> str:
    run = Path(config.run.dir)
    body = ["# Starts the ranks with srun, and restarts or requeues them until the run ends.", _command(config, code)]
    return batch_script(config.slurm, run.name, output_path(train_log(run)), training_options(config.slurm), body)


def _command(config: Config, code: Path) -> str:
    """The site file has had its say, and may be edited or broken by the time that the job starts."""
    stop = [f"train.stop_at={config.train.stop_at}"] if config.train.stop_at else []
    words = [interpreter(config.slurm), code, "supervise", Path(config.run.dir, "config.yaml"), *stop]
    return f"{SITE_VARIABLE}= exec {command_line(words)}"
