"""A fit in words: the same tables for the terminal and for a one-page report."""

import base64
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from .units import scientific, short

Table = tuple[str, list[dict[str, Any]]]

_STYLE = """
body { font: 13px/1.35 system-ui, sans-serif; max-width: 64em; margin: 1.5em auto; padding: 0 1em; color: #222 }
h1 { font-size: 1.5em } h2 { font-size: 1em; margin: 0 0 .3em } img { width: 100% }
main { columns: 2; column-gap: 2em } section { break-inside: avoid; padding-bottom: 1em }
table { border-collapse: collapse } th, td { text-align: left; padding: 0 1em 0 0; overflow-wrap: anywhere }
th { border-bottom: 1px solid #999; font-weight: normal; color: #666 } li { color: #a40 }
"""


def tables(result: dict[str, Any]) -> Iterator[Table]:
    of_arm = f" of {result['arm']}" if "arm" in result else ""
    constants = [_estimate(name, result[name], bounds) for name, bounds in result["intervals"].items()]
    constants[-1][""] = "a, in best N ~ C^a"
    yield f"L = E + A / N^alpha + B / D^beta, from {result['runs']} runs{of_arm}", constants

    if best := result.get("recommended"):
        shown = {"parameters": short, "tokens": short, "loss": _digits}
        rows = [_estimate(name, best[name], best["intervals"][name], show) for name, show in shown.items()]
        yield f"Recommended for {scientific(best['flops'])} FLOPs", rows
    if "arms" in result:
        rows = [
            _estimate(name, arm["compute_saved"], arm["compute_saved_interval"], "{:.1%}".format)
            | {"at loss": _digits(arm["at_loss"])}
            for name, arm in result["arms"].items()
            if name != result["arm"]
        ]
        yield f"Compute saved over {result['arm']}", rows
    if check := result["check"]:
        row = {
            "runs predicted": len(check["measured"]),
            "compute": f"up to {check['reach']:.3g} times",
            "mean error": f"{check['mean_error']:.2%}",
            "worst": f"{check['worst_error']:.2%}",
        }
        yield f"Check: the largest runs, predicted from the {check['fitted_runs']} smaller", [row]
    if (isoflop := result["isoflop"])["minima"]:
        yield f"IsoFLOP minima{_trend(isoflop)}", [_minimum(row) for row in isoflop["minima"]]
    if laws := {name: law for name, law in result["kaplan"].items() if law}:
        rows = [
            _estimate(name, law["exponent"], law["exponent_interval"]) | {"k": _digits(law["coefficient"])}
            for name, law in laws.items()
        ]
        yield "Kaplan's single laws: the exponent p of L = k / x^p", rows


def page(title: str, result: dict[str, Any], picture: bytes) -> str:
    def cells(tag: str, values: Any) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(value))}</{tag}>" for value in values) + "</tr>"

    sections = "\n".join(
        f"<section><h2>{escape(heading)}</h2><table>{cells('th', rows[0])}"
        f"{''.join(cells('td', row.values()) for row in rows)}</table></section>"
        for heading, rows in tables(result)
    )
    warnings = "".join(f"<li>{escape(warning)}</li>" for warning in result["warnings"])
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>\n'
        f"<style>{_STYLE}</style>\n<h1>Scaling law: {escape(title)}</h1>\n<ul>{warnings}</ul>\n"
        f'<main>{sections}</main>\n<img alt="The runs and the fitted laws" '
        f'src="data:image/png;base64,{base64.b64encode(picture).decode()}">\n</html>\n'
    )


def _digits(value: float) -> str:
    return scientific(value, 4)


def _estimate(
    name: str, value: float, bounds: Sequence[float], show: Callable[[float], str] = _digits
) -> dict[str, str]:
    return {"": name, "estimate": show(value), "95% interval": f"{show(bounds[0])} to {show(bounds[1])}"}


def _minimum(row: dict[str, Any]) -> dict[str, str]:
    return {
        "FLOPs": scientific(row["flops"]),
        "parameters": short(row["parameters"]) + " (at the edge)" * row["at_edge"],
        "tokens": short(row["tokens"]),
        "loss": _digits(row["loss"]),
    }


def _trend(isoflop: dict[str, Any]) -> str:
    if isoflop["size_exponent"] is None:
        return ""
    bounds = isoflop["size_exponent_interval"]
    return f": best N ~ C^{isoflop['size_exponent']:.3f}" + (f" ({bounds[0]:.3f} to {bounds[1]:.3f})" if bounds else "")
