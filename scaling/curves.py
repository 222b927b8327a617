"""The two analyses that need no joint law: the best size at each budget, and Kaplan's single power laws."""

import math
from typing import Any

import numpy as np

from .law import interval
from .table import Runs, alike


def profiles(runs: Runs) -> list[Runs]:
    """The budgets at which a range of sizes was trained. A few runs that are only near each other are chance."""
    groups = [group for group in runs.by_budget() if len(alike(group.parameters)) >= 3]
    most = max((len(group.loss) for group in groups), default=0)
    return [group for group in groups if 2 * len(group.loss) >= most or np.ptp(np.log(group.flops)) < 0.02]


def isoflop(runs: Runs, draws: int, rng: np.random.Generator) -> dict[str, Any]:
    """A parabola of loss against log size for each budget, and the power of the budget that their minima follow."""
    groups = profiles(runs)
    minima = [_minimum(group) for group in groups]
    inside = [(group, row) for group, row in zip(groups, minima, strict=True) if not row["at_edge"]]
    result: dict[str, Any] = {"minima": minima, "size_exponent": None, "size_exponent_interval": None}
    if len(inside) < 2:
        return result
    budgets = np.log([row["flops"] for _, row in inside])
    result["size_exponent"] = float(np.polyfit(budgets, np.log([row["parameters"] for _, row in inside]), 1)[0])

    # A budget has too few runs to draw from, so the parabolas' residuals are pooled and drawn instead.
    sizes = [np.log(group.parameters) for group, _ in inside]
    fitted = [np.polyval(row["parabola"], x) for x, (_, row) in zip(sizes, inside, strict=True)]
    residuals = np.concatenate([group.loss - y for y, (group, _) in zip(fitted, inside, strict=True)])
    if (freedom := len(residuals) - 3 * len(inside)) > 0:
        residuals *= math.sqrt(len(residuals) / freedom)
        vertices = []
        for x, y in zip(sizes, fitted, strict=True):
            square, linear, _ = np.polyfit(x, y[:, None] + rng.choice(residuals, (len(y), draws)), 2)
            vertices.append(np.clip(-linear / (2 * np.maximum(square, 1e-12)), x.min(), x.max()))
        result["size_exponent_interval"] = interval(np.polyfit(budgets, np.array(vertices), 1)[0])
    return result


def _minimum(group: Runs) -> dict[str, Any]:
    """If the parabola has no minimum among the sizes trained, the best run stands in, marked `at_edge`."""
    x, best = np.log(group.parameters), group.loss.argmin()
    parabola = np.polyfit(x, group.loss, 2)
    vertex = -parabola[1] / (2 * parabola[0]) if parabola[0] > 0 else math.inf
    inside = bool(x.min() < vertex < x.max())
    size = vertex if inside else x[best]
    return {
        "flops": float(np.median(group.flops)),
        "runs": len(x),
        "parameters": math.exp(size),
        "tokens": math.exp(np.polyval(np.polyfit(x, np.log(group.tokens), 1), size)),
        "loss": float(np.polyval(parabola, vertex) if inside else group.loss[best]),
        "at_edge": not inside,
        "parabola": parabola.tolist(),
    }


def frontier(values: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """The runs that are best for their value, and that no smaller value beats."""
    best = np.array([group[loss[group].argmin()] for group in alike(values)])
    return best[loss[best] <= np.minimum.accumulate(loss[best])]


def power_law(values: np.ndarray, loss: np.ndarray, draws: int, rng: np.random.Generator) -> dict[str, Any] | None:
    """L = coefficient / value^exponent along the frontier (Kaplan et al., 2020). None with under three points."""
    if len(chosen := frontier(values, loss)) < 3:
        return None
    x, y = np.log(values[chosen]), np.log(loss[chosen])
    slope, intercept = np.polyfit(x, y, 1)
    picks = rng.integers(len(x), size=(draws, len(x)))
    picks = picks[np.ptp(picks, axis=1) > 0]
    centred = x[picks] - x[picks].mean(1, keepdims=True)
    slopes = (centred * y[picks]).sum(1) / (centred**2).sum(1)
    return {
        "coefficient": math.exp(intercept),
        "exponent": -float(slope),
        "exponent_interval": interval(-slopes),
        "runs": len(x),
    }
