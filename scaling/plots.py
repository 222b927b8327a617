"""A fit in pictures."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .analysis import Analysis
from .curves import frontier, profiles
from .law import interval
from .units import scientific, short

# Names are the user's text, in which a $ is no formula.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.framealpha": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
}
_LABELS = {"parameters": "parameters N", "tokens": "tokens D", "flops": "FLOPs C"}


def draw(path: Path, arms: dict[str, Analysis], name: str, recommended: dict[str, Any] | None) -> None:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, arm = Figure(figsize=(13, 7.6), dpi=110), arms[name]
        top, bottom = figure.subplots(2, 3)
        figure.subplots_adjust(left=0.05, right=0.98, bottom=0.07, top=0.96, wspace=0.22, hspace=0.27)
        _isoflop(top[0], arm)
        _best_loss(top[1], arms, name, recommended)
        _best_size(top[2], arm, recommended)
        _single_law(bottom[0], arm, "parameters")
        _single_law(bottom[1], arm, "tokens")
        _check(bottom[2], arm)
        figure.savefig(path)


def _isoflop(axes: Axes, arm: Analysis) -> None:
    minima = arm.isoflop["minima"]
    groups = profiles(arm.runs)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(minima)))
    axes.plot(arm.runs.parameters, arm.runs.loss, ".", color="0.8", markersize=4)
    for index, (group, row, colour) in enumerate(zip(groups, minima, colours, strict=True)):
        sizes = np.geomspace(group.parameters.min(), group.parameters.max())
        label = scientific(row["flops"], 2) if index % (1 + len(minima) // 13) == 0 else None
        axes.plot(group.parameters, group.loss, "o", color=colour, markersize=3.5, label=label)
        axes.plot(sizes, np.polyval(row["parabola"], np.log(sizes)), color=colour, linewidth=1)
        if not row["at_edge"]:
            axes.plot(row["parameters"], row["loss"], "x", color="black", markersize=6)
    if minima:
        axes.legend(title="FLOPs", ncols=1 + len(minima) // 7, handletextpad=0, columnspacing=0.5)
    _frame(axes, "Each budget's best size (x)", "parameters")


def _best_loss(axes: Axes, arms: dict[str, Analysis], name: str, recommended: dict[str, Any] | None) -> None:
    for index, (title, arm) in enumerate(arms.items()):
        budgets, colour = _budgets(arm, recommended), f"C{index}"
        axes.plot(arm.runs.flops, arm.runs.loss, ".", color=colour, alpha=0.35, markersize=4)
        label = f" {title[:40]}" if len(arms) > 1 else "the law, with its 95% interval"
        axes.plot(budgets, arm.law.best_loss(budgets, arm.cost), color=colour, label=label)
        band = np.array([interval(arm.draws.best_loss(budget, arm.cost)) for budget in budgets])
        axes.fill_between(budgets, band[:, 0], band[:, 1], color=colour, alpha=0.2, linewidth=0)
    _power_law(axes, arms[name], "flops")
    _star(axes, recommended, "loss")
    axes.legend()
    _frame(axes, "The loss that a budget buys", "flops")


def _best_size(axes: Axes, arm: Analysis, recommended: dict[str, Any] | None) -> None:
    budgets = _budgets(arm, recommended)
    sizes = arm.law.optimum(budgets, arm.cost)[0]
    axes.plot(arm.runs.flops, arm.runs.parameters, ".", color="0.8", markersize=4, label="runs")
    axes.plot(budgets, sizes, label=f"the law: N ~ C^{arm.law.size_exponent(arm.cost):.2f}")
    band = np.array([interval(arm.draws.optimum(budget, arm.cost)[0]) for budget in budgets])
    axes.fill_between(budgets, band[:, 0], band[:, 1], alpha=0.2, linewidth=0)
    if minima := [(row["flops"], row["parameters"]) for row in arm.isoflop["minima"] if not row["at_edge"]]:
        axes.plot(*zip(*minima, strict=True), "x", color="black", label="IsoFLOP minima")
    _star(axes, recommended, "parameters")
    axes.legend()
    _frame(axes, "The size that a budget should buy", "flops")
    axes.set(yscale="log", ylabel=_LABELS["parameters"])
    _ticks(axes.yaxis, "parameters")


def _single_law(axes: Axes, arm: Analysis, name: str) -> None:
    values = getattr(arm.runs, name)
    best = frontier(values, arm.runs.loss)
    axes.plot(values, arm.runs.loss, ".", color="0.8", markersize=4)
    axes.plot(values[best], arm.runs.loss[best], "o", markersize=3.5, label="best so far")
    _power_law(axes, arm, name)
    axes.legend()
    _frame(axes, f"Loss against {name} alone", name)


def _power_law(axes: Axes, arm: Analysis, name: str) -> None:
    if law := arm.kaplan[name]:
        values = getattr(arm.runs, name)
        values = values[frontier(values, arm.runs.loss)]
        x, label = np.geomspace(values[0], values[-1]), f"Kaplan: L ~ {_LABELS[name][-1]}^-{law['exponent']:.3f}"
        axes.plot(x, law["coefficient"] / x ** law["exponent"], "--", color="black", linewidth=1, label=label)


def _check(axes: Axes, arm: Analysis) -> None:
    runs = arm.runs
    axes.axhline(0, color="black", linewidth=0.8)
    errors = 100 * (arm.law.loss(runs.parameters, runs.tokens) / runs.loss - 1)
    axes.plot(runs.loss, errors, ".", color="0.65", markersize=4, label="fitted to all runs")
    if arm.check:
        errors = 100 * (np.divide(arm.check["predicted"], arm.check["measured"]) - 1)
        label = "the largest, predicted from the smaller"
        axes.plot(arm.check["measured"], errors, "o", color="C3", markersize=3.5, label=label)
    axes.legend()
    axes.set(title="The law's errors", xlabel="measured loss", ylabel="error, %")


def _budgets(arm: Analysis, recommended: dict[str, Any] | None) -> np.ndarray:
    ends = [*arm.runs.flops, *([recommended["flops"]] if recommended else [])]
    return np.geomspace(min(ends), max(ends), 30)


def _star(axes: Axes, recommended: dict[str, Any] | None, name: str) -> None:
    if recommended:
        axes.plot(recommended["flops"], recommended[name], "*", color="C3", markersize=11, label="recommended")


def _frame(axes: Axes, title: str, x: str) -> None:
    axes.set(title=title, xscale="log", xlabel=_LABELS[x], ylabel="loss")
    _ticks(axes.xaxis, x)


def _ticks(axis: Any, name: str) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 200 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: (scientific if name == "flops" else short)(value)))
    axis.set_minor_formatter(NullFormatter())
