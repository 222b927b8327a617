"""Arguments that several commands take."""

from typing import Annotated, Any

import typer

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...", help="A preset or YAML file, then overrides.", show_default=False
    ),
]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run directory, one checkpoint, or a Hugging Face name or folder.")
]
TrustFlag = Annotated[bool, typer.Option("--trust-code", help="Import the plug-ins that the checkpoint names.")]


def text_option(help: str) -> Any:
    """For what a model is to read. Python keeps an argument's undecodable bytes, which no tokenizer takes."""

    def check(given: str | list[str] | None) -> str | list[str] | None:
        try:
            "".join(given or ()).encode()
        except UnicodeEncodeError:
            raise typer.BadParameter("it is not UTF-8 text") from None
        return given

    return typer.Option(help=help, callback=check)


def split_arguments(arguments: list[str] | None) -> tuple[str, list[str]]:
    """The config's name and the overrides."""
    first, *rest = arguments or ["demo"]
    is_override = "=" in first and "/" not in first.partition("=")[0]
    return ("demo", [first, *rest]) if is_override else (first, rest)
