"""Arguments that several commands take."""

from typing import Annotated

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


def split_arguments(arguments: list[str] | None) -> tuple[str, list[str]]:
    """The config's name and the overrides."""
    first, *rest = arguments or ["demo"]
    is_override = "=" in first and "/" not in first.partition("=")[0]
    return ("demo", [first, *rest]) if is_override else (first, rest)
