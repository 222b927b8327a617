"""The `attention` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..configs import UserError
from .arguments import ModelArgument, TrustFlag, text_option
from .output import JsonFlag, emit


def attention(
    model: ModelArgument,
    prompt: Annotated[str, text_option("The text; for an encoder-decoder, the source.")],
    out: Annotated[Path, typer.Option(help="The picture: .png, .svg or .pdf.")],
    target: Annotated[str | None, text_option("An encoder-decoder's target. Default: its translation.")] = None,
    layer: Annotated[list[int] | None, typer.Option(help="Only this layer, from 0. May be repeated.")] = None,
    head: Annotated[list[int] | None, typer.Option(help="Only this head, from 0. May be repeated.")] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw the attention weights, by layer and head."""
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out {out} should end in .png, .svg or .pdf")

    from ..infer import load
    from ..infer.maps import attention_maps, draw_maps

    maps = attention_maps(load(model, trust_code=trust_code), prompt, target)
    out.parent.mkdir(parents=True, exist_ok=True)
    draw_maps(maps, out, layer or (), head or ())
    emit({"out": str(out)}, as_json)
