"""The `predict` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..configs import UserError
from .arguments import ModelArgument, TrustFlag, text_option
from .generate import read_prompts
from .output import JsonFlag, emit, in_line

_SHOWN = 5


def predict(
    model: ModelArgument,
    prompt: Annotated[str | None, text_option("A text. In it, [MASK] hides a token.")] = None,
    texts_file: Annotated[Path | None, typer.Option("--input", help="A UTF-8 file with one text a line.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image file. More may follow it.")] = None,
    more_images: Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", hidden=True)] = None,
    label: Annotated[list[str] | None, text_option("A caption for CLIP to choose. Repeat it.")] = None,
    answer: Annotated[list[str] | None, text_option("An answer to --prompt, to reward. May be repeated.")] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Classify, tag or reward texts, fill in their masks, or classify images."""
    if (prompt is not None) + (texts_file is not None) + bool(image) != 1 or (more_images and not image):
        raise UserError("give one of --prompt TEXT, --input FILE and --image FILE...")
    if answer and prompt is None:
        raise UserError("--answer goes with --prompt")
    texts = read_prompts(texts_file) if texts_file else [] if prompt is None else [prompt] * len(answer or [prompt])
    images = [*(image or ()), *(more_images or ())]

    from ..infer import load

    found = load(model, trust_code=trust_code).predict(texts, images=images, labels=label or (), answers=answer or ())
    if as_json:
        emit({"predictions": found}, as_json)
        return
    for name, prediction in zip(images or answer or texts, found, strict=True):
        print(f"{in_line(str(name))}\t{_line(prediction)}" if images[1:] or (answer or [])[1:] else _line(prediction))


def _line(prediction: dict[str, Any]) -> str:
    match prediction:
        case {"probabilities": chances}:
            return "\t".join(f"{in_line(name)} {chance:.3f}" for name, chance in list(chances.items())[:_SHOWN])
        case {"words": words, "tags": tags}:
            return in_line(" ".join(f"{word}/{tag}" for word, tag in zip(words, tags, strict=True)))
        case {"tokens": tokens, "replaced": chances}:
            return "\t".join(f"{token!r} {chance:.3f}" for token, chance in zip(tokens, chances, strict=True))
        case {"masks": masks}:
            return "\t".join(", ".join(f"{one['token']!r} {one['probability']:.3f}" for one in mask) for mask in masks)
        case _:
            return f"{prediction['reward']:.4f}"
