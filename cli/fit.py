"""The `fit` command."""

from pathlib import Path
from typing import Annotated

import typer

from .output import JsonFlag, emit, print_table

Column = Annotated[str | None, typer.Option(metavar="HEADING", help="Its heading, if that is not a usual one.")]


def fit(
    source: Annotated[Path, typer.Argument(metavar="SWEEP_DIR|TABLE.csv")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="For the recommended config.", show_default=False),
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="FLOPS", help="Recommend a model for this budget.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where the report goes. Default: SWEEP_DIR/fit, or runs/fit-TABLE.")
    ] = None,
    drop_highest: Annotated[int, typer.Option(metavar="K", help="Leave out the K highest losses.")] = 0,
    arm: Annotated[str | None, typer.Option(help="The arm to report and compare with. Default: the first.")] = None,
    config: Annotated[
        str | None, typer.Option(help="For a table: the preset or file to recommend. Default: decoder.")
    ] = None,
    parameters_column: Column = None,
    tokens_column: Column = None,
    flops_column: Column = None,
    loss_column: Column = None,
    arm_column: Column = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit the scaling law, draw it, and recommend a model for a budget."""
    from .. import scaling
    from ..scaling.report import tables

    columns = {
        "parameters": parameters_column,
        "tokens": tokens_column,
        "flops": flops_column,
        "loss": loss_column,
        "arm": arm_column,
    }
    result = scaling.fit(
        source,
        overrides or [],
        budget=budget,
        out=out,
        drop_highest=drop_highest,
        columns={role: heading for role, heading in columns.items() if heading},
        arm=arm,
        config=config,
    )
    if as_json:
        return emit(result, as_json)
    for heading, rows in tables(result):
        print(heading)
        print_table(rows)
        print()
    emit(result["files"], as_json)
