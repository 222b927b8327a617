"""The `manyheads` program: its commands, and how errors become exit statuses."""

import logging
import sys

import typer

from ..configs import Failure
from .prepare import prepare

app = typer.Typer(
    help="Train Transformers on anything from a laptop to a Slurm cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(prepare)


@app.callback()
def _log_to_stderr() -> None:
    log = logging.getLogger("manyheads")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)


def main() -> None:
    try:
        app(prog_name="manyheads")
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.status)
