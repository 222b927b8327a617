"""The `export` command."""

from typing import Annotated

import typer

from .arguments import ModelArgument
from .output import JsonFlag, emit


def export(
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: as stored.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a folder that Hugging Face transformers loads."""
    from ..checkpoint.export import export as write

    emit(write(model, out, dtype), as_json)
