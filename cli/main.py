"""The `manyheads` program: its commands, and how errors become exit statuses."""

import logging
import os
import sys

import typer

from ..configs import Diverged, Failure, Interrupted
from ..parallel.job import abort, find_job
from .generate import generate
from .inspect import inspect
from .prepare import prepare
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


@app.callback()
def _log_to_stderr() -> None:
    log = logging.getLogger("manyheads")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)


def main() -> None:
    try:
        app(prog_name="manyheads")
    except OSError as error:
        _exit(Failure(error))
    except Failure as failure:
        _exit(failure)


def _exit(failure: Failure) -> None:
    sys.stdout.flush()
    # Every rank reaches these two ends together, and one of them says so.
    if isinstance(failure, Interrupted | Diverged) and (job := find_job()) and job.rank:
        os._exit(failure.status)
    abort(failure)
