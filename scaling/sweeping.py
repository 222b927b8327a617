"""`sweep`: check a whole study before any of it starts, and then train it here or through Slurm."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs import Config, Overrides, UserError, load_config
from ..configs.fields import user_path
from ..configs.layout import check_layout
from ..configs.sizing import TOKENS_PER_PARAMETER
from ..launch import job_script
from ..launch.submission import refuse_second_job
from ..train import lease, preflight, rundir
from . import cluster, local
from .design import DECAY, FILE, RESULTS, Design, load_design, make_arms, repeats, step_tokens
from .study import FAILURE, Study
from .units import positive

log = logging.getLogger("manyheads")

_DECIDE_THE_LOSS = ("model.", "optim.", "train.steps", "train.batch", "data.seq_len", "eval.tokens")


def sweep(
    name: str | Path | None = None,
    overrides: Overrides = (),
    *,
    out: str | Path,
    budgets: Sequence[float | str] = (),
    sizes: Sequence[float | str] = (),
    count: int = 5,
    ratio: float = TOKENS_PER_PARAMETER,
    arms: Mapping[str, Overrides] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 1,
    decay: float = DECAY,
    widen: bool = True,
    slurm: bool = False,
    ranks: int | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run a scaling study of the config `name`, or carry on the one in `out`. Failed runs are tried again.

    With only `out`, the study is the one that is stored there.
    """
    folder = user_path(out).resolve()
    if slurm and ranks:
        raise UserError("--ranks is for a sweep on this machine; with --slurm, set slurm.nodes and slurm.gpus_per_node")
    if budgets or arms or grid or seeds != 1:
        design = Design(
            arms=make_arms(name or "demo", overrides, arms or {}, grid or {}),
            budgets=_distinct(budgets, "--budgets"),
            sizes=[round(size) for size in _distinct(sizes, "--sizes")],
            count=count,
            ratio=positive(ratio, "--ratio"),
            seeds=seeds,
            decay=decay,
            widen=widen,
        )
    elif name or overrides or sizes or not (folder / FILE).exists():
        raise UserError("there is nothing to sweep; add --budgets 1e13,3e13, or --grid KEY=A,B")
    else:
        design = load_design(folder)
    study = Study(design, folder)
    known = _check(study, slurm, ranks)
    if dry_run:
        return _summary(study, known)

    for path in folder, *(run.folder for run in study.runs()):
        refuse_second_job(path)
    folder.mkdir(parents=True, exist_ok=True)
    if who := lease.holder(folder):
        raise UserError(f"the sweep in {folder} is being run by {who}; wait for it, or choose another --out")
    with lease.hold(folder):
        if not slurm and not ranks and any(run.state in ("pending", "failed") for run in study.runs()):
            _check_ranks(study, ranks := local.default_ranks(study))
        design.save(folder)
        for failure in folder.glob(f"runs/*/*/{FAILURE}"):
            failure.unlink()
        try:
            jobs = cluster.queue_wave(study) if slurm else local.train_here(study, ranks or 1)
        finally:
            study.write_results()
    return _summary(study, known) | (jobs or {})


def after_wave(out: str | Path) -> dict[str, Any]:
    """What the job does that follows each of a sweep's job arrays."""
    study = Study(load_design(Path(out)), Path(out))
    study.write_results()
    jobs = cluster.after_wave(study)
    return _summary(study, []) | jobs


def _distinct(values: Sequence[float | str], option: str) -> list[float]:
    """To three digits, which name a run's folder."""
    return sorted({float(f"{positive(value, option):.3g}") for value in values})


def _check(study: Study, slurm: bool, ranks: int | None) -> list[str]:
    """Refuse what cannot work, such as a folder whose runs are those of another study. Gives the warnings."""
    study.design.check()
    existing = next(path for path in (study.folder, *study.folder.parents) if path.exists())
    if not existing.is_dir():
        raise UserError(f"--out {study.folder} cannot be made, as {existing} is a file")
    if (study.folder / FILE).exists():
        load_design(study.folder)
    elif (study.folder / RESULTS).exists():
        raise UserError(f"--out {study.folder} is not a sweep, and its {RESULTS} would be overwritten")
    runs = study.runs()
    if slurm and any(run.config.slurm != runs[0].config.slurm for run in runs):
        raise UserError("the runs of one job array must have the same slurm section; do not sweep over slurm.* keys")
    if ranks:
        _check_ranks(study, ranks)
    for run in runs:
        config = study.branched(run, runs).config
        if not slurm or run.state == "finished":
            preflight.check_training(config)
        else:
            job_script(config)
        if rundir.read_record(run.folder).get("ending") in ("finished", "diverged"):
            _require_same_result(config)
    warnings = list(_data_warnings(study))
    for warning in warnings:
        log.warning(f"warning: {warning}")
    return warnings


def _require_same_result(config: Config) -> None:
    """A run may be made longer or scored differently, but the loss that it has ended with would then be stale."""
    before = load_config(config.run.dir).by_key()
    for key, now in config.by_key().items():
        # A config.yaml of 0.1.0 does not say what its bands were. The run's checkpoint does, and has been checked.
        if key.startswith(_DECIDE_THE_LOSS) and key != "optim.muon_rows" and before[key] != now:
            raise UserError(
                f"{config.run.dir} has ended with {key}={before[key]}, which is now {now}; choose another --out"
            )


def _check_ranks(study: Study, ranks: int) -> None:
    for run in study.runs():
        check_layout(run.config, ranks)


def _data_warnings(study: Study) -> Iterator[str]:
    runs, tokenizers = study.runs(), set()
    for arm in study.design.arms:
        configs = [run.config for run in runs if run.arm == arm.name]
        _, corpus = preflight.open_data(configs[0])
        tokenizers.add(corpus.tokenizer_fingerprint)
        if not any(dataset.manifest.splits["valid"].tokens for dataset in corpus.datasets):
            raise UserError(f"{corpus.datasets[0].path} has no validation split to score; prepare it with --valid")
        longest = max(configs, key=lambda config: config.train.steps * step_tokens(config))
        yield from repeats(longest, f"the longest run of {arm.name}")
    if len(tokenizers) > 1:
        yield "the arms have different tokenizers, so their losses per token cannot be compared"


def _summary(study: Study, known: list[str]) -> dict[str, Any]:
    rows, warnings = study.rows(), [*_data_warnings(study), *study.edges()]
    warnings += [f"{row['run']} {row['state']}" for row in rows if row["state"] in ("failed", "diverged")]
    for warning in warnings:
        if warning not in known:
            log.warning(f"warning: {warning}")
    return {
        "sweep": str(study.folder),
        "runs": rows,
        **dict.fromkeys(("finished", "pending", "failed", "diverged"), 0),
        **Counter(row["state"] for row in rows),
        "flops": sum(row["cost"] for row in rows),
        "flops_without_branching": sum(row["flops"] for row in rows),
        "warnings": warnings,
    }
