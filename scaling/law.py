"""L(N, D) = E + A / N^alpha + B / D^beta: its robust fit, its bootstrap, and the optimum that it implies."""

import itertools
from typing import NamedTuple

import numpy as np

from ..configs import UserError

HUBER_DELTA = 1e-3
FEWEST_RUNS = 7
EXPONENT_BOUNDS = (0.01, 3.0)

# One value, or one for each draw of the bootstrap.
Values = np.ndarray | float

_START_EXPONENTS = np.geomspace(0.05, 2, 8)
_START_FLOORS = (0.05, 0.5, 0.9)
_ITERATIONS = 200
# Starts x runs that are fitted at once.
_CELLS = 2**15


class Cost(NamedTuple):
    """A model of N parameters takes `factor` x N^`exponent` FLOPs a token."""

    factor: float = 6
    exponent: float = 1

    def __call__(self, parameters: Values) -> Values:
        return self.factor * parameters**self.exponent


class Law(NamedTuple):
    E: Values
    A: Values
    B: Values
    alpha: Values
    beta: Values

    def loss(self, parameters: Values, tokens: Values) -> Values:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def size_exponent(self, cost: Cost) -> Values:
        """The best size grows as the budget to this power."""
        return self.beta / (self.alpha + cost.exponent * self.beta)

    def optimum(self, flops: Values, cost: Cost) -> tuple[Values, Values]:
        """The parameters and tokens with the lowest loss for a budget."""
        balance = self.alpha * self.A / (cost.exponent * self.beta * self.B)
        parameters = (balance ** (1 / self.beta) * flops / cost.factor) ** self.size_exponent(cost)
        return parameters, flops / cost(parameters)

    def best_loss(self, flops: Values, cost: Cost) -> Values:
        return self.loss(*self.optimum(flops, cost))

    def flops_to_reach(self, loss: Values, cost: Cost) -> Values:
        """The inverse of `best_loss`, and infinite at or below E. There the two terms keep a fixed ratio."""
        ratio, excess = self.alpha / (cost.exponent * self.beta), np.maximum(loss - self.E, 0)
        parameters = (self.A * (1 + ratio) / excess) ** (1 / self.alpha)
        return cost(parameters) * (self.B * (1 + 1 / ratio) / excess) ** (1 / self.beta)


class Problem:
    """The summed Huber loss of log L, over rows of (log E, log A, log B, alpha, beta) in centred units."""

    def __init__(self, parameters: np.ndarray, tokens: np.ndarray, loss: np.ndarray) -> None:
        _require_spread(parameters, tokens)
        logs = np.log([parameters, tokens])
        self._centre = logs.mean(1)
        (self._n, self._d), self._y = logs - self._centre[:, None], np.log(loss)
        floor = self._y.min() - 20
        self._bounds = (
            [floor] * 3 + [EXPONENT_BOUNDS[0]] * 2,
            [self._y.max() + 1] * 3 + [EXPONENT_BOUNDS[1]] * 2,
        )
        starts = self._starts()
        found, objectives = self._descend(starts, np.ones((len(starts), len(loss))))
        self._best = found[objectives.argmin()]
        self.objective = float(objectives.min())
        self.law = Law(*(float(value[0]) for value in self._laws(self._best[None])))  # pyright: ignore[reportIndexIssue]
        self._require_both_terms()

    def bootstrap(self, draws: int, rng: np.random.Generator) -> Law:
        """The laws under random weights of the runs (Rubin, 1981). Unlike resampling, that never loses a size."""
        weights = rng.exponential(size=(draws, len(self._y)))
        return self._laws(self._descend(np.tile(self._best, (draws, 1)), weights)[0])

    def _laws(self, rows: np.ndarray) -> Law:
        e, a, b, alpha, beta = rows.T
        return Law(np.exp(e), np.exp(a + alpha * self._centre[0]), np.exp(b + beta * self._centre[1]), alpha, beta)

    def _starts(self) -> np.ndarray:
        """A grid over both exponents and E, with the rest of the median loss split evenly between the terms."""
        rows = []
        for alpha, beta, share in itertools.product(_START_EXPONENTS, _START_EXPONENTS, _START_FLOORS):
            floor = share * np.exp(self._y.min())
            half = np.log((np.exp(np.median(self._y)) - floor) / 2)
            rows.append([np.log(floor), half, half, alpha, beta])
        return np.array(rows)

    def _terms(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        e, a, b, alpha, beta = rows.T[:, :, None]
        return np.exp(e), np.exp(a - alpha * self._n), np.exp(b - beta * self._d)

    def _objective(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        size = np.abs(np.log(sum(self._terms(rows))) - self._y)
        inside = np.minimum(size, HUBER_DELTA)
        return (weights * inside * (size - inside / 2)).sum(1)

    def _descend(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A local minimum from each row, each under its own weights of the runs."""
        rows, objectives = rows.copy(), self._objective(rows, weights)
        damping, active = np.ones(len(rows)), np.arange(len(rows))
        for _ in range(_ITERATIONS):
            unsettled = []
            for some in np.array_split(active, min(len(active), -(-len(active) * len(self._y) // _CELLS))):
                trial = np.clip(rows[some] + self._step(rows[some], weights[some], damping[some]), *self._bounds)
                gain = objectives[some] - self._objective(trial, weights[some])
                better = gain > 0
                rows[some[better]] = trial[better]
                objectives[some[better]] -= gain[better]
                settled = (np.abs(gain) <= 1e-9 * objectives[some] + 1e-20) | (damping[some] > 1e8)
                damping[some] = np.where(better, np.maximum(damping[some] / 3, 1e-6), damping[some] * 5)
                unsettled.append(some[~settled])
            if not len(active := np.concatenate(unsettled)):
                break
        return rows, objectives

    def _step(self, rows: np.ndarray, weights: np.ndarray, damping: np.ndarray) -> np.ndarray:
        """Gauss-Newton. Outliers have no curvature, so `damping` lends them some: at 1, reweighted least squares."""
        floor, by_size, by_tokens = self._terms(rows)
        total = floor + by_size + by_tokens
        jacobian = np.stack(
            [floor / total, a := by_size / total, b := by_tokens / total, -a * self._n, -b * self._d], 1
        )
        residual = np.log(total) - self._y
        secant = HUBER_DELTA / np.maximum(np.abs(residual), HUBER_DELTA)
        gradient = (jacobian @ (weights * secant * residual)[:, :, None])[:, :, 0]
        curvature = weights * np.where(secant < 1, secant * np.minimum(damping, 1)[:, None], 1)
        hessian = (jacobian * curvature[:, None]) @ jacobian.transpose(0, 2, 1)
        ridge = 1e-7 * damping**2 * np.trace(hessian, axis1=1, axis2=2) + 1e-14
        # What presses against a bound stays there, and the rest moves as if it were a constant.
        held = ((rows <= self._bounds[0]) & (gradient > 0)) | ((rows >= self._bounds[1]) & (gradient < 0))
        hessian += np.eye(5) * (ridge[:, None] + 1e12 * held)[:, None]
        return -np.linalg.solve(hessian, gradient[:, :, None])[:, :, 0]

    def _require_both_terms(self) -> None:
        floor, *terms = (term[0] for term in self._terms(self._best[None]))
        total = floor + sum(terms)
        scatter = np.median(np.abs(np.log(total) - self._y))
        for term, what in zip(terms, ("the size of the model", "the number of tokens"), strict=True):
            if np.ptp(term) / np.median(total) <= max(2 * scatter, 1e-4):
                raise UserError(
                    f"the loss does not fall with {what} by more than it scatters, so these runs show no scaling "
                    "law; train a wider range, and for longer"
                )


def _require_spread(parameters: np.ndarray, tokens: np.ndarray) -> None:
    if (runs := len(set(zip(parameters, tokens, strict=True)))) < FEWEST_RUNS:
        raise UserError(
            f"too few runs: the law has 5 constants and needs at least {FEWEST_RUNS} different pairs of size and "
            f"tokens, but there {'is' if runs == 1 else 'are'} {runs}"
        )
    logs = np.log([parameters, tokens])
    for values, what in zip(logs, ("model sizes", "token counts"), strict=True):
        if len(set(values)) < 3 or np.ptp(values) < np.log(1.5):
            raise UserError(f"too few {what}: a power law needs at least 3, the largest 1.5 times the smallest or more")
    slope, intercept = np.polyfit(logs[0], logs[1], 1)
    if np.std(logs[1] - slope * logs[0] - intercept) < 0.05:
        cause = "have one FLOP budget" if slope < 0 else "give each size its own number of tokens"
        raise UserError(
            f"the runs are degenerate: they all {cause}, so the effects of size and of tokens cannot be told apart; "
            "train some sizes for other lengths"
        )


def interval(draws: Values) -> list[float]:
    """The central 95% of a bootstrap's draws."""
    ordered = np.sort(np.asarray(draws)[~np.isnan(draws)])
    tail = int(0.025 * len(ordered))
    return [float(ordered[tail]), float(ordered[-1 - tail])]
