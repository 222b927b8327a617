"""Train on the nodes of the allocation that we are in, with one srun task for each rank."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..configs import Config, Failure, to_yaml
from ..configs.layout import check_layout, fewest_ranks
from ..configs.load import SITE_VARIABLE
from ..parallel.job import JOB_FOLDER, expand_nodes, first_failure, node_address
from ..train.signals import stop_requests
from . import slurm
from .container import rank_command
from .freeze import freeze
from .history import COMPILED, FOLDER

# Each task opens its own log, as srun's --output gives `%` and `\` in a path meanings.
_TO_LOG = 'exec >>"$0/rank-$SLURM_PROCID.log" 2>&1'
# The step id of salloc's own shell, on clusters that open it on the first node.
_INTERACTIVE_STEP = "4294967290"


def needs_srun() -> bool:
    """Whether this is the shell of an salloc or sbatch job that holds other nodes than this machine."""
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 0))
    in_shell = os.environ.get("SLURM_STEP_ID", _INTERACTIVE_STEP) == _INTERACTIVE_STEP
    return in_shell and nodes > ("SLURMD_NODENAME" in os.environ)


def train_on_allocation(
    config: Config,
    code: Path | None = None,
    terminal: Sequence[str] | None = None,
    on_signal: Callable[[], object] = lambda: None,
) -> None:
    """Raises the first failure of any rank. Stop signals are passed on to the ranks.

    With `terminal`, rank 0 writes to our output and not to its log, and gets these options of `manyheads train`.
    """
    run, ranks, submitted = Path(config.run.dir), _ranks(config), code is not None
    check_layout(config, ranks)
    code, logs, folder = code or freeze(config), run / "logs", run / FOLDER / f"job-{slurm.this_job()}"
    logs.mkdir(exist_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")

    cache = config.data.cache_dir if config.data.cache_dir and Path(config.data.cache_dir).exists() else None
    options, python = rank_command(config.slurm, [run, *config.data.sources, config.run.branch_from, cache])
    # Since Slurm 22.05 srun does not inherit this from its job.
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")
    shell = [_TO_LOG if terminal is None else f'[ "$SLURM_PROCID" = 0 ] || {_TO_LOG}', 'exec "$@"']
    # A requeued job may land on other nodes. Each has a folder of its own, as shared file systems dislike races.
    # torch's C++ builder does not quote paths.
    if submitted and re.fullmatch(r"[\w./-]+", str(run)):
        caches = f"{run / COMPILED}/$SLURM_NODEID"
        shell.insert(0, f'export TORCHINDUCTOR_CACHE_DIR="${{TORCHINDUCTOR_CACHE_DIR:-{caches}}}"')
    if not config.slurm.gpus_per_node:
        # Not every cluster hides the GPUs that a job did not ask for.
        shell.insert(0, "export CUDA_VISIBLE_DEVICES=")
    command = ["srun", f"--ntasks={ranks}", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", *options]
    command += ["sh", "-c", "; ".join(shell), logs, *python, code, "train", folder / "config.yaml"]

    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        errors = stack.enter_context((folder / "srun.log").open("w+", errors="replace"))
        # In a session of its own, so that Ctrl-C reaches the ranks as a request to save, not as srun's kill.
        srun = subprocess.Popen(
            [*command, *(terminal or ())],
            env=_environment(folder),
            stdin=subprocess.DEVNULL,
            stderr=errors if terminal is None else None,
            start_new_session=True,
        )
        stack.callback(srun.terminate)

        def pass_on() -> None:
            srun.send_signal(signal.SIGUSR1)
            on_signal()

        with stop_requests(pass_on):
            if status := srun.wait():
                errors.seek(0)
                raise _explain(status, first_failure(folder), errors.read(), logs)


def _ranks(config: Config) -> int:
    """The tasks that the job asked for; or else one for each GPU; or else the fewest that fill every node."""
    if tasks := os.environ.get("SLURM_NTASKS"):
        return int(tasks)
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    each = os.environ.get("SLURM_NTASKS_PER_NODE") or os.environ.get("SLURM_GPUS_ON_NODE")
    if not each and "SLURMD_NODENAME" not in os.environ:
        each = slurm.call("srun", "--nodes=1", "--ntasks=1", "sh", "-c", 'echo "$SLURM_GPUS_ON_NODE"')
    return nodes * int(each or -(-fewest_ranks(config) // nodes))


def _environment(folder: Path) -> dict[str, str]:
    """What a shell profile or an outer launcher says of ranks and their meeting point does not apply."""
    foreign = ("RANK", "WORLD_SIZE", "MASTER_PORT")
    return {
        "OMP_NUM_THREADS": os.environ.get("SLURM_CPUS_PER_TASK", "1"),
        **{name: value for name, value in os.environ.items() if name not in foreign},
        "MASTER_ADDR": node_address(expand_nodes(os.environ["SLURM_JOB_NODELIST"])[0]),
        JOB_FOLDER: str(folder),
        SITE_VARIABLE: "",
    }


def _explain(status: int, reported: Failure | None, errors: str, logs: Path) -> Failure:
    """srun's status is that of any rank, perhaps one that it killed, so the ranks' own reports decide."""
    if reported and type(reported) is not Failure:
        return reported
    # A rank that was killed leaves no report, but srun names it and its node before it ends the others.
    lines = errors.partition("Terminating StepId")[0].splitlines()
    lines = [line.replace(" error:", "") for line in lines if " error:" in line]
    lines = [line for line in lines if not (reported and "Exited with exit code" in line)][:3]
    if reported:
        lines.append(str(reported))
    elif exited := re.search(r"tasks? (\d+)\S*: Exited with", errors):
        # It never got as far as our code: its Python or its container did not start.
        with suppress(OSError):
            lines += (logs / f"rank-{exited[1]}.log").read_text(errors="replace").strip().splitlines()[-1:]
    return Failure("\n".join([*(lines or [f"srun exited with status {status}"]), f"Each rank's own log is in {logs}"]))
