"""The `generate` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..configs import UserError
from .arguments import ModelArgument, TrustFlag
from .output import JsonFlag, emit


def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Option(help="The text to continue or translate.")] = None,
    prompts_file: Annotated[Path | None, typer.Option("--input", help="A UTF-8 file with one prompt a line.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="Most new tokens for each prompt.")] = 200,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: 0.8 for a decoder.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Sample among the likeliest tokens that add up to this.")
    ] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Another seed gives other samples.")] = 0,
    beams: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Search instead of sampling. Default: 4 for an encoder-decoder.")
    ] = None,
    length_penalty: Annotated[float | None, typer.Option(min=0, max=10, help="Of beam search. Default: 0.6.")] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue or translate a prompt."""
    from ..checkpoint.source import open_source

    if (prompt is None) == (prompts_file is None):
        raise UserError("give either --prompt TEXT or --input FILE")
    prompts = _read_prompts(prompts_file) if prompts_file else [prompt or ""]
    source = open_source(model)

    from ..infer import load

    loaded, texts = load(source, trust_code=trust_code), []
    translates = loaded.config.model.encoder_blocks > 0
    if prompts_file:
        # Translations stay aligned with their lines.
        prompts = [line if line.strip() else "" for line in prompts if translates or line.strip()]
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "beams": beams}
    generated = loaded.generate_each(prompts, max_tokens, length_penalty=length_penalty, **options)
    for start, text in zip(prompts, generated, strict=True):
        texts.append(text)
        if not as_json:
            print(text.replace("\n", " ") if translates else start + text, flush=True)
    if as_json:
        emit({"texts": texts}, as_json)


def _read_prompts(path: Path) -> list[str]:
    try:
        prompts = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not any(map(str.strip, prompts)):
        raise UserError(f"{path} has no prompts")
    return prompts
