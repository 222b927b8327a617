"""The `sweep` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..configs import Failure, UserError
from ..configs.sizing import TOKENS_PER_PARAMETER
from .arguments import ConfigArguments, split_arguments
from .output import JsonFlag, emit, print_table
from .submit import emit_jobs
from .train import Ranks


def sweep(
    out: Annotated[Path, typer.Option(help="The sweep's folder. Alone, this carries on the sweep that is there.")],
    arguments: ConfigArguments = None,
    budgets: Annotated[str, typer.Option(metavar="FLOPS,...", help="Budgets, as in 1e13,3e13.")] = "",
    sizes: Annotated[str, typer.Option(metavar="N,...", help="Sizes for all budgets, as in 1M,2M,4M.")] = "",
    count: Annotated[int, typer.Option(help="Without --sizes: how many sizes each budget starts with.")] = 5,
    ratio: Annotated[float, typer.Option(help="The middle size's tokens a parameter.")] = TOKENS_PER_PARAMETER,
    arm: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: KEY=VALUE ...'", help="A variant to compare with the baseline. Repeatable."),
    ] = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Train with each of these values. Repeatable.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds, counting up from run.seed.")] = 1,
    decay: Annotated[float | None, typer.Option(help="The share of each run that decays. Default: 0.2.")] = None,
    widen: Annotated[bool, typer.Option(help="Add sizes where the best one lies at the edge.")] = True,
    slurm: Annotated[bool, typer.Option("--slurm", help="Queue job arrays, and return.")] = False,
    ranks: Ranks = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the runs and their cost, and stop.")] = False,
    after_wave: Annotated[bool, typer.Option("--after-wave", hidden=True)] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a scaling study: a range of sizes at each FLOP budget, or a grid over config keys."""
    from ..scaling import design, sweeping

    if after_wave:
        return _show(sweeping.after_wave(out), as_json)
    name, overrides = split_arguments(arguments) if arguments else (None, [])
    result = sweeping.sweep(
        name,
        overrides,
        out=out,
        budgets=budgets.replace(",", " ").split(),
        sizes=sizes.replace(",", " ").split(),
        count=count,
        ratio=ratio,
        arms=_unique(map(_arm, arm or []), "--arm"),
        grid=_unique(map(_axis, grid or []), "--grid"),
        seeds=seeds,
        decay=design.DECAY if decay is None else decay,
        widen=widen,
        slurm=slurm,
        ranks=ranks,
        dry_run=dry_run,
    )
    _show(result, as_json)
    if dry_run or result["pending"]:
        return
    if not result["finished"]:
        raise Failure("no run finished; each failed run's folder has the cause, in failure.txt or logs/train.log")
    if result["runs"][0]["budget"] and not as_json:
        print(f"\nNext: manyheads fit {shlex.quote(str(out))} --budget FLOPS", file=sys.stderr)


def _arm(text: str) -> tuple[str, list[str]]:
    """Without a name, an arm is named after its overrides."""
    name, colon, rest = text.partition(":")
    if not colon or "=" in name:
        name, rest = text, text
    try:
        return name.strip(), shlex.split(rest)
    except ValueError as error:
        raise UserError(f"--arm {text!r}: {error}") from None


def _axis(text: str) -> tuple[str, list[str]]:
    """Commas within brackets belong to a value."""
    key, equals, rest = text.partition("=")
    if not equals:
        raise UserError(f"--grid {text!r} is not KEY=A,B; it looks like optim.lr=1e-3,2e-3")
    values: list[str] = []
    for piece in rest.split(","):
        is_open = values and sum(map(values[-1].count, "[{")) > sum(map(values[-1].count, "]}"))
        values.append(f"{values.pop()},{piece}" if is_open else piece.strip())
    return key.strip(), [value for value in values if value]


def _unique(pairs: Any, option: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, values in pairs:
        if found.setdefault(name, values) is not values:
            raise UserError(f"{option} names {name} twice")
    return found


def _show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return emit(result, as_json)
    from ..scaling.units import scientific

    flops = "budget", "cost", "flops", "flops_without_branching"

    def cells(row: dict[str, Any], hidden: tuple[str, ...]) -> dict[str, Any]:
        shown = {name: value for name, value in row.items() if name not in hidden}
        return shown | {name: scientific(shown[name]) for name in flops if shown.get(name)}

    rows = [cells(row, ("run", "flops")) for row in result["runs"]]
    print_table({name: "-" if value is None else value for name, value in row.items()} for row in rows)
    print()
    emit_jobs(cells(result, ("runs", "warnings")), as_json)
