"""The `export` command."""

from typing import Annotated

import typer

from .arguments import ModelArgument
from .output import JsonFlag, emit


def export(
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: as stored.")] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's adapters alone, for peft, instead of merging them.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a folder that Hugging Face transformers loads."""
    from ..checkpoint.export import export as write

    emit(write(model, out, dtype, adapter=adapter), as_json)
