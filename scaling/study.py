"""A sweep's runs: which there are, given the losses so far, and which checkpoint each goes on from.

Under a warm-up, stable, decay schedule, a run up to its decay is also the start of every longer run. So each run
of a size branches from the one before it, at the checkpoint where that one began to decay.
"""

import csv
import io
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint import store
from ..configs import Config, UserError, config_from_dict
from ..configs.arithmetic import parameters
from ..train import rundir
from ..train.inspection import last_row
from ..train.schedule import last_step_before_decay
from .design import RESULTS, Arm, Design, for_budget, step_flops, step_tokens
from .units import scientific, short

FAILURE = "failure.txt"

# Five sizes to a decade, so that neighbouring budgets share most of theirs.
_LADDER = [tenths * 10**power for power in range(2, 13) for tenths in (10, 16, 25, 40, 63)]
_NEAR = 1.25
_MOST_WIDENINGS = 3
_FEWEST_STEPS = 10


class Run(NamedTuple):
    arm: str
    seed: int
    size: int | None
    budget: float | None
    config: Config

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)

    @property
    def state(self) -> str:
        """`finished`, `diverged`, `failed` or `pending`."""
        ending = rundir.read_record(self.folder).get("ending")
        if ending == "diverged":
            return ending
        if ending == "finished" or store.folder_for(self.folder, self.config.train.steps).exists():
            row = last_row(self.folder)
            if row.get("step") == self.config.train.steps:
                return "finished" if row.get("valid_loss") else "diverged"
        return "failed" if (self.folder / FAILURE).exists() else "pending"

    @property
    def loss(self) -> float | None:
        return last_row(self.folder)["valid_loss"] if self.state == "finished" else None

    def fail(self, why: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / FAILURE).write_text(f"{why}\n", errors="backslashreplace")


class Study:
    def __init__(self, design: Design, folder: Path) -> None:
        self.design, self.folder = design, folder
        self._sized: dict[tuple[str, int], Config | None] = {}

    def runs(self) -> list[Run]:
        """The smallest budgets first."""
        if not self.design.budgets:
            return [run for arm in self.design.arms for run in self._seeded(arm, None, None)]
        return [run for budget in self.design.budgets for arm in self.design.arms for run in self._widened(arm, budget)]

    def ready(self) -> list[Run]:
        """The runs that can start now, as they have no shorter run of their size to wait for."""
        runs = self.runs()
        pending = [run for run in runs if run.state == "pending"]
        return [self.branched(run, runs) for run in pending if not _shorter(run, pending)]

    def branched(self, run: Run, runs: list[Run]) -> Run:
        """With the latest checkpoint there is to start from. Without any, the same run starts from scratch."""
        if not run.budget:
            return run
        if saved := list(store.readable_checkpoints(run.folder).values()):
            start = saved[-1].config["run"]["branch_from"]
        else:
            forks = [store.folder_for(other.folder, _fork(other)) for other in _shorter(run, runs)]
            start = next((str(fork) for fork in reversed(forks) if fork.exists()), None)
        return run._replace(config=run.config.replace({"run.branch_from": start}))

    def rows(self) -> list[dict[str, Any]]:
        """`flops` is what a run's loss stands for, and `cost` what it takes beyond the run that it branches from."""
        runs, rows = self.runs(), []
        for run in runs:
            config, steps = run.config, run.config.train.steps
            start = max(map(_fork, _shorter(run, runs)), default=0)
            rows.append(
                {
                    "arm": run.arm,
                    "seed": run.seed,
                    "budget": run.budget,
                    "parameters": parameters(config.model),
                    "layers": config.model.layers,
                    "width": config.model.width,
                    "batch": config.train.batch,
                    "lr": config.optim.lr,
                    "steps": steps,
                    "tokens": steps * step_tokens(config),
                    "flops": float(steps * step_flops(config)),
                    "cost": float((steps - start) * step_flops(config)),
                    "state": run.state,
                    "loss": run.loss,
                    "run": str(run.folder.relative_to(self.folder)),
                }
            )
        return rows

    def write_results(self) -> None:
        rows, text = self.rows(), io.StringIO()
        writer = csv.DictWriter(text, [name for name in rows[0] if name != "state"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row for row in rows if row["state"] == "finished")
        store.write_durably(self.folder / RESULTS, text.getvalue().encode(errors="replace"))

    def edges(self) -> Iterator[str]:
        """The budgets whose best size may lie outside the range that was trained."""
        for budget in self.design.budgets:
            for arm in self.design.arms:
                if side := _edge(self._widened(arm, budget)):
                    end = "largest" if side > 0 else "smallest"
                    yield f"at {scientific(budget)} FLOPs the best size of {arm.name} is the {end} that was trained"

    def _widened(self, arm: Arm, budget: float) -> list[Run]:
        runs = [run for size in self._first_sizes(arm, budget) for run in self._seeded(arm, size, budget)]
        for _ in range(_MOST_WIDENINGS if self.design.widen else 0):
            if not (side := _edge(runs)):
                break
            end = runs[-1 if side > 0 else 0].size or 0
            beyond = [size for size in _LADDER[::side] if _NEAR < (size / end) ** side < _NEAR**5]
            if not (size := next((size for size in beyond if self._can_train(arm, size, budget)), None)):
                break
            runs = sorted([*runs, *self._seeded(arm, size, budget)], key=lambda run: run.size or 0)
        return runs

    def _first_sizes(self, arm: Arm, budget: float) -> list[int]:
        design = self.design
        if design.sizes:
            if absent := [size for size in design.sizes if not self._at_size(arm, size)]:
                raise UserError(f"--sizes: {arm.name} has no shape of about {short(absent[0])} parameters")
            sizes = [size for size in design.sizes if self._can_train(arm, size, budget)]
        else:
            guess = math.sqrt(budget / (6 * design.ratio))
            near = sorted(_LADDER, key=lambda size: abs(math.log(size / guess)))[: 2 * design.count + 4]
            sizes = [size for size in near if self._can_train(arm, size, budget)]
            sizes = sorted(sizes, key=lambda size: self._off_ratio(arm, size, budget))[: design.count]
        if len(sizes) < (1 if design.sizes else 3):
            raise UserError(
                f"--budgets: at {scientific(budget)} FLOPs only {len(sizes)} sizes of {arm.name} can be built and "
                "trained past their warm-up; raise the budget, or use a smaller vocabulary or batch"
            )
        return sorted(sizes)

    def _off_ratio(self, arm: Arm, size: int, budget: float) -> float:
        config = self._config(arm, size, budget)
        return abs(math.log(config.train.steps * step_tokens(config) / size / self.design.ratio))

    def _can_train(self, arm: Arm, size: int, budget: float) -> bool:
        if not self._at_size(arm, size):
            return False
        config = self._config(arm, size, budget)
        return config.train.steps - config.optim.decay_steps >= max(_FEWEST_STEPS, config.optim.warmup_steps)

    def _at_size(self, arm: Arm, size: int) -> Config | None:
        """None if no shape comes near, as when the embeddings alone are larger."""
        if (arm.name, size) not in self._sized:
            config = arm.at_size(size)
            self._sized[arm.name, size] = config if 1 / _NEAR < parameters(config.model) / size < _NEAR else None
        return self._sized[arm.name, size]

    def _config(self, arm: Arm, size: int | None, budget: float | None) -> Config:
        if size and budget and (config := self._at_size(arm, size)):
            return for_budget(config, budget, self.design.decay)
        return config_from_dict(arm.config).replace({"train.stop_at": None})

    def _seeded(self, arm: Arm, size: int | None, budget: float | None) -> list[Run]:
        config, runs = self._config(arm, size, budget), []
        prefix = f"size-{short(size)}-flops-{scientific(budget)}-" if size and budget else ""
        for seed in range(config.run.seed, config.run.seed + self.design.seeds):
            values = {"run.dir": str(self.folder / "runs" / arm.folder / f"{prefix}seed-{seed}"), "run.seed": seed}
            runs.append(Run(arm.name, seed, size, budget, config.replace(values | {"eval.prompt": None})))
        return runs


def _fork(run: Run) -> int:
    return last_step_before_decay(run.config) or 0


def _shorter(run: Run, runs: list[Run]) -> list[Run]:
    """The runs that this one could branch from."""
    return [
        other for other in runs if other[:3] == run[:3] and _fork(other) and (other.budget or 0) < (run.budget or 0)
    ]


def _edge(runs: list[Run]) -> int:
    """Once one budget's runs have all ended: -1 if the smallest size is best, 1 if the largest is, and else 0."""
    losses: dict[int | None, list[float]] = {}
    for run in runs:
        if run.state == "pending":
            return 0
        if (loss := run.loss) is not None:
            losses.setdefault(run.size, []).append(loss)
    if len(losses) < 2:
        return 0
    best = min(losses, key=lambda size: statistics.mean(losses[size]))
    return (best == runs[-1].size) - (best == runs[0].size)
