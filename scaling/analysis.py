"""All that is learnt from one arm's runs, and how two arms compare."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..configs import UserError
from . import curves
from .law import EXPONENT_BOUNDS, Law, Problem, interval
from .table import Runs
from .units import scientific

DRAWS = 1000
_HELD_OUT = 0.2
_POOR_PREDICTION = 0.03


class Analysis:
    def __init__(self, runs: Runs, seed: int = 0) -> None:
        problem, rng = Problem(runs.parameters, runs.tokens, runs.loss), np.random.default_rng(seed)
        self.runs, self.cost, self.law, self.objective = runs, runs.cost, problem.law, problem.objective
        self.draws = problem.bootstrap(DRAWS, rng)
        self.isoflop = curves.isoflop(runs, DRAWS, rng)
        self.kaplan = {
            name: curves.power_law(getattr(runs, name), runs.loss, DRAWS, rng)
            for name in ("parameters", "tokens", "flops")
        }
        self.check = _predict_the_largest(runs)

    def to_dict(self) -> dict[str, Any]:
        intervals = {name: interval(values) for name, values in zip(Law._fields, self.draws, strict=True)}
        return {
            **self.law._asdict(),
            "size_exponent": self.law.size_exponent(self.cost),
            "intervals": intervals | {"size_exponent": interval(self.draws.size_exponent(self.cost))},
            "objective": self.objective,
            "runs": len(self.runs.loss),
            "isoflop": self.isoflop,
            "kaplan": self.kaplan,
            "check": self.check,
        }

    def warnings(self) -> Iterator[str]:
        for name in "alpha", "beta":
            low, high = interval(getattr(self.draws, name))
            if high > 4 * low or getattr(self.law, name) in EXPONENT_BOUNDS:
                yield f"these runs hardly determine {name}; add budgets and sizes before relying on the law"
        if 0.01 * self.runs.loss.min() > self.law.E:
            yield "the runs show no floor yet, so E is about 0 and far predictions are too hopeful"
        if not self.check:
            yield "there are too few runs to check the law by predicting the largest from the rest"
        elif self.check["mean_error"] > _POOR_PREDICTION:
            yield f"the smaller runs predict the largest only to {self.check['mean_error']:.1%}"
        if edges := [scientific(row["flops"]) for row in self.isoflop["minima"] if row["at_edge"]]:
            yield f"the best size lies outside the sizes trained at {', '.join(edges)} FLOPs"

    def saving_over(self, baseline: "Analysis") -> dict[str, Any]:
        """Each at its best size, at the lowest loss that both reach within their budgets: neither is extrapolated."""
        loss = max(arm.law.best_loss(arm.runs.flops.max(), arm.cost) for arm in (self, baseline))
        with np.errstate(all="ignore"):
            share = self.law.flops_to_reach(loss, self.cost) / baseline.law.flops_to_reach(loss, baseline.cost)
            shares = self.draws.flops_to_reach(loss, self.cost) / baseline.draws.flops_to_reach(loss, baseline.cost)
        return {
            "at_loss": float(loss),
            "compute_saved": float(1 - share),
            "compute_saved_interval": interval(1 - shares),
            "compute_multiplier": float(1 / share),
        }


def _predict_the_largest(runs: Runs) -> dict[str, Any] | None:
    """Fit without the largest budgets, about a fifth of the runs. None if the rest are too few."""
    groups, held = runs.by_budget(), 0
    while held < _HELD_OUT * len(runs.loss):
        held += len((last := groups.pop()).loss)
    largest = runs.flops >= last.flops.min()  # pyright: ignore[reportPossiblyUnboundVariable]
    small, large = runs.where(~largest), runs.where(largest)
    try:
        law = Problem(small.parameters, small.tokens, small.loss).law
    except UserError:
        return None
    predicted = np.asarray(law.loss(large.parameters, large.tokens))
    errors = np.abs(predicted / large.loss - 1)
    return {
        "fitted_runs": len(small.loss),
        "reach": float(large.flops.max() / small.flops.max()),
        "mean_error": float(errors.mean()),
        "worst_error": float(errors.max()),
        "measured": large.loss.tolist(),
        "predicted": predicted.tolist(),
    }
