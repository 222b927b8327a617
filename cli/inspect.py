"""The `inspect` command."""

import json
from typing import Annotated

import typer

from ..configs import UserError, hub
from ..configs.fields import user_path
from ..configs.load import is_run
from ..configs.translate import CONFIG_FILE
from .output import JsonFlag, emit


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A dataset, run, checkpoint or Hugging Face model.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every hash.")] = False,
    dump: Annotated[str | None, typer.Option(metavar="SPLIT", help="Print a dataset's records as JSON Lines.")] = None,
    step: Annotated[int | None, typer.Option(min=1, help="Print the batch of this step of a run as text.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe a dataset, run, checkpoint or Hugging Face model."""
    from .. import data
    from ..checkpoint.imported import Imported
    from ..checkpoint.source import open_source
    from ..checkpoint.store import is_checkpoint
    from ..train import inspection

    folder = user_path(path)
    foreign = hub.is_name(path) or ((folder / CONFIG_FILE).exists() and not data.is_dataset(path))
    if step and not is_run(folder):
        raise UserError(f"--step shows a batch of a run, and {path} is not a run directory")
    if dump and (is_run(folder) or is_checkpoint(folder)):
        raise UserError(f"--dump prints a dataset's records, and {path} is not a dataset")

    if step and as_json:
        emit({"step": step, "texts": inspection.batch_text(folder, step)}, as_json)
    elif step:
        for row, text in enumerate(inspection.batch_text(folder, step)):
            print(f"--- step {step}, sequence {row}\n{text}")
    elif is_run(folder):
        emit(inspection.describe_run(folder, verify), as_json)
    elif is_checkpoint(folder):
        emit(inspection.describe_checkpoint(folder, verify), as_json)
    elif dump:
        for record in data.dump(path, dump):
            print(json.dumps(record))
    elif foreign and isinstance(source := open_source(path), Imported):
        emit(inspection.describe_imported(source, verify), as_json)
    else:
        emit(data.describe(path, verify), as_json)
