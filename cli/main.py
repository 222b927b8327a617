"""The `manyheads` program: its commands, and how errors become exit statuses."""

import logging
import sys
import traceback

import typer

from ..configs import Failure
from ..parallel.job import abort, find_job, host, leave
from .attention import attention
from .average import average
from .export import export
from .fit import fit
from .generate import generate
from .inspect import inspect
from .plan import plan
from .predict import predict
from .prepare import prepare
from .status import status
from .submit import selftest, submit, supervise
from .sweep import sweep
from .train import evaluate, train

app = typer.Typer(
    help="Train Transformers on anything from a laptop to a Slurm cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(train)
app.command()(prepare)
app.command()(inspect)
app.command("eval")(evaluate)
app.command()(generate)
app.command()(predict)
app.command()(attention)
app.command()(average)
app.command()(export)
app.command()(submit)
app.command()(status)
app.command()(plan)
app.command()(sweep)
app.command()(fit)
app.command()(selftest)
app.command()(supervise)


@app.callback()
def _log_to_stderr() -> None:
    log = logging.getLogger("manyheads")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)


def main() -> None:
    try:
        app(prog_name="manyheads")
    except SystemExit as end:
        if not end.code and "torch.distributed" in sys.modules:
            leave()
        raise
    except OSError as error:
        _exit(Failure(error))
    except Failure as failure:
        _exit(failure)
    except Exception as error:
        if not (job := find_job()):
            raise
        traceback.print_exc()
        _exit(Failure(f"rank {job.rank} on {host()} failed: {type(error).__name__}: {error}"))


def _exit(failure: Failure) -> None:
    sys.stdout.flush()
    abort(failure)
