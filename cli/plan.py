"""The `plan` command."""

from typing import Annotated, Any

import typer

from ..configs import UserError, load_config
from ..configs.load import values_of
from .arguments import ConfigArguments, split_arguments
from .output import JsonFlag, emit, print_table


def plan(
    gpus: Annotated[int, typer.Option(min=1, help="How many GPUs.")],
    arguments: ConfigArguments = None,
    gpu: Annotated[str | None, typer.Option(help="Their kind. Default: slurm.gpu_type, or h100.")] = None,
    assume: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="Change one of the assumptions. Repeatable.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many layouts the table shows. --json has them all.")] = 8,
    as_json: JsonFlag = False,
) -> None:
    """Rank the layouts that fit, with memory, time and energy. Layout keys that you override stay as they are."""
    from .. import scaling

    name, overrides = split_arguments(arguments)
    config, assumed = load_config(name, overrides), dict(map(_assumption, assume or []))
    result = scaling.plan(config, gpus, gpu, fixed=values_of(overrides), assume=assumed)
    if as_json:
        return emit(result, as_json)

    best = result["layouts"][0]
    emit({name: result[name] for name in ("gpu", "gpus", "parameters", "tokens", "flops")}, as_json)
    print()
    print_table(map(_cells, result["layouts"][:top]))
    print(f"\nGiB: {' + '.join(best['memory_parts_gib'])}, on the fullest GPU.")
    seconds = sum(best["step_seconds"].values())
    shares = [f"{part.replace('_', ' ')} {time / seconds:.0%}" for part, time in best["step_seconds"].items() if time]
    print(f"The best takes {seconds:.3g} s a step: {', '.join(shares)}. To use it:\n  {' '.join(best['overrides'])}")
    figures = " ".join(f"{name}={value:g}" for name, value in result["assumptions"].items())
    print(f"\nThese are estimates. They assume {' and '.join([*result['notes'], 'these figures'])} (see --assume):")
    print(f"  {figures}")


def _assumption(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().lower(), float(value)
    except ValueError:
        raise UserError(f"--assume {text!r} is not NAME=NUMBER; it looks like network_gbps=25") from None


def _cells(layout: dict[str, Any]) -> dict[str, Any]:
    parts = " + ".join(f"{size:.1f}" for size in layout["memory_parts_gib"].values())
    return {
        "tensor": layout["tensor"],
        "pipeline": f"{layout['pipeline']} {layout['schedule'] or ''}",
        "data": layout["data"],
        "zero": f"{layout['zero']}{' offload' * layout['offload']}",
        "micro": layout["micro_batch"],
        "recompute": layout["recompute"],
        "GiB": f"{layout['memory_gib']:.1f} = {parts}",
        "tokens/s": round(layout["tokens_per_s"]),
        "MFU": f"{layout['mfu']:.0%}",
        **{
            heading: round(value) if (value := layout[name]) >= 100 else float(f"{value:.3g}")
            for heading, name in {"days": "days", "GPU-hours": "gpu_hours", "kWh": "kwh", "kg CO2": "co2_kg"}.items()
        },
    }
