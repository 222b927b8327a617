"""The `average` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..checkpoint import store
from ..configs import UserError
from ..configs.fields import user_path
from .output import JsonFlag, emit


def average(
    models: Annotated[list[str], typer.Argument(metavar="RUN | CHECKPOINT...", help="A run, or several checkpoints.")],
    out: Annotated[Path, typer.Option(help="The new checkpoint, which works as any MODEL.")],
    last: Annotated[int, typer.Option(min=1, help="How many of a run's newest checkpoints to average.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Average the weights of checkpoints."""
    folders = [store.find_checkpoint(model) for model in models]
    if len(models) == 1:
        folders = store.list_checkpoints(user_path(models[0]))[-last:] or folders
        if len(folders) < last:
            raise UserError(f"{models[0]} has {len(folders)} of {last} checkpoints; give --last {len(folders)}")

    from ..checkpoint.average import average_checkpoints

    emit({"out": str(out), "steps": average_checkpoints(folders, out)}, as_json)
