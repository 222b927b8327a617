"""The `generate` command."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from ..configs import UserError
from .arguments import ModelArgument, TrustFlag, text_option
from .output import JsonFlag, emit


def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, text_option("The text to continue, answer or translate.")] = None,
    prompts_file: Annotated[Path | None, typer.Option("--input", help="A UTF-8 file with one prompt a line.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="Most new tokens for each prompt.")] = 200,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: 0.8 for a decoder.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Sample among the likeliest tokens that add up to this. Default: 0.95."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Another seed gives other samples.")] = 0,
    beams: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Search instead of sampling. Default: 4 for an encoder-decoder.")
    ] = None,
    length_penalty: Annotated[float | None, typer.Option(min=0, max=10, help="Of beam search. Default: 0.6.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Answer each prompt as a user's turn. Default: if the run was tuned on chats.")
    ] = None,
    system: Annotated[str | None, text_option("A system message. It implies --chat.")] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue, answer or translate a prompt."""
    from ..checkpoint.source import open_source

    if (prompt is None) == (prompts_file is None):
        raise UserError("give either --prompt TEXT or --input FILE")
    prompts = read_prompts(prompts_file) if prompts_file else [prompt or ""]
    source = open_source(model)

    from ..infer import load
    from ..infer.abilities import is_chat, require_generation

    require_generation(source.config.model)
    translates, chat = source.config.model.translates, is_chat(source.config.model, chat, system)
    loaded = load(source, trust_code=trust_code)
    if prompts_file:
        # Translations stay aligned with their lines.
        prompts = [line if line.strip() else "" for line in prompts if translates or line.strip()]
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "beams": beams}
    options |= {"length_penalty": length_penalty, "chat": chat, "system": system}
    if as_json:
        emit({"texts": list(loaded.generate_each(prompts, max_tokens, **options))}, as_json)
        return
    if len(prompts) == 1:
        texts = [loaded.stream(prompts[0], max_tokens, **options)]
    else:
        texts = ([text] for text in loaded.generate_each(prompts, max_tokens, **options))
    for start, pieces in zip(prompts, texts, strict=True):
        for piece in chain([] if translates or chat else [start], pieces):
            print(piece.replace("\n", " ") if translates else piece, end="", flush=True)
        print(flush=True)


def read_prompts(path: Path) -> list[str]:
    try:
        prompts = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not any(map(str.strip, prompts)):
        raise UserError(f"{path} has no prompts")
    return prompts
