"""Prove a cluster: one short run on many ranks, interrupted and resumed, against the same run on one."""

import json
import logging
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..configs import Config, Failure, UserError, load_config
from ..configs.fields import user_path
from ..train import demo
from . import history, slurm
from .overview import run_status
from .script import quote
from .submission import submit, train_log

log = logging.getLogger("manyheads")

# Rounding differs between layouts, and grows over the steps. A wrong sum over ranks is off by far more.
_TOLERANCE = {"fp32": 1e-3, "16-bit": 3e-2}
_ON_GPUS = ["model.layers=8", "model.width=1024", "data.seq_len=1024"]
_ON_CPUS = ["model.layers=4", "model.width=128", "data.seq_len=128"]
_SEQUENCES_PER_RANK = 8
_POLL_SECONDS = 2


def self_test(overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Submit both runs and wait for them. `passed` says whether they agree."""
    many, one = _configs(overrides)
    runs: list[Path] = []
    try:
        for config in many, one:
            runs.append(Path(submit(config)["run"]))
        _wait(runs)
    finally:
        live = [job.id for run in runs for job in history.known_jobs(history.read(run)).values() if job.live]
        if live:
            with suppress(Failure):
                slurm.call("scancel", *live)

    ranks = many.slurm.nodes * many.slurm.tasks_per_node
    tolerance = _TOLERANCE["fp32" if many.train.precision == "fp32" else "16-bit"]
    stops = [event["step"] for event in history.read(runs[0]) if event["event"] == "interrupted"]
    result = compare(_rows(runs[0]), _rows(runs[1]), ranks, tolerance)
    return {
        "passed": result.pop("agree") and bool(stops),
        "ranks": ranks,
        "resumed_from_step": stops[0] if stops else None,
        **result,
        "log": str(train_log(runs[0])),
    }


def compare(many: list[dict[str, Any]], one: list[dict[str, Any]], ranks: int, tolerance: float) -> dict[str, Any]:
    """Of two runs' metrics. The optimizer hides a wrong scale of the gradients, so their first norms count too."""

    def difference(name: str, steps: int) -> float:
        pairs = [(ours[name], theirs[name]) for ours, theirs in zip(many[:steps], one[:steps], strict=True)]
        return max(abs(a - b) / abs(b) if a and b else 0 if a == b == 0 else math.inf for a, b in pairs)

    loss, norm = difference("loss", len(one)), difference("grad_norm", 3)
    speed, single = (statistics.median(row["tokens_per_s"] for row in rows) for rows in (many, one))
    return {
        "agree": max(loss, norm) <= tolerance,
        "loss_difference": loss,
        "grad_norm_difference": norm,
        "tolerance": tolerance,
        "tokens_per_s": speed,
        "one_rank_tokens_per_s": single,
        "scaling_efficiency": speed / (ranks * single),
    }


def _configs(overrides: Sequence[str]) -> tuple[Config, Config]:
    request = load_config("decoder", overrides).slurm
    defaults = [
        *(_ON_GPUS if request.gpus_per_node else _ON_CPUS),
        f"run.dir={time.strftime('runs/selftest-%Y%m%d-%H%M%S')}",
        f"data.path={demo.NAME}",
        f"train.batch={_SEQUENCES_PER_RANK * request.nodes * request.tasks_per_node}",
        *("train.steps=40", "train.compile=false", "model.init=gpt2", "optim.lr=3e-4", "eval.tokens=50k"),
        *("slurm.time=20", "slurm.warning_seconds=60", "slurm.restarts=1"),
    ]
    config = load_config("decoder", [*defaults, *overrides])
    folder = user_path(config.run.dir).absolute()
    if (folder / "many").exists():
        raise UserError(f"run.dir={folder} holds an earlier self-test; remove it, or choose another")

    # Sent from the job itself as soon as training begins: seen from a login node, a short run may be over by then.
    metrics = quote(str(folder / "many" / "metrics.jsonl"))
    begun = f"until [ -e {metrics} ]; do kill -0 $$ || exit; sleep 0.05; done"
    interrupt = f'[ -e {metrics} ] || ({begun}; scancel --signal=USR1 "$SLURM_JOB_ID") &'
    many = config.replace({"run.dir": str(folder / "many"), "slurm.setup": [*config.slurm.setup, interrupt]})
    alone = {"slurm.nodes": 1, "slurm.gpus_per_node": min(1, request.gpus_per_node), "slurm.ranks_per_node": None}
    return many, config.replace({"run.dir": str(folder / "one"), "parallel.tensor": 1, "parallel.pipeline": 1, **alone})


def _wait(runs: list[Path]) -> None:
    shown = None
    while True:
        states = run_status(runs)
        for run, state in zip(runs, states, strict=True):
            if not state["job_state"] and state["state"] != "finished":
                ending = "".join(train_log(run).read_text().splitlines(True)[-15:]) if train_log(run).exists() else ""
                raise Failure(f"job {state['job_id']} did not finish its run. The end of {train_log(run)}:\n{ending}")
        if all(state["state"] == "finished" for state in states):
            return
        if (line := "; ".join(f"job {state['job_id']} is {state['state']}" for state in states)) != shown:
            log.info(shown := line)
        time.sleep(_POLL_SECONDS)


def _rows(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
