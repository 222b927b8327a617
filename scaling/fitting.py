"""`fit`: from a sweep or a table to the law, a recommendation, plots and a report."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import Config, Overrides, UserError, config_from_dict, load_config, to_yaml
from ..configs.fields import DERIVED, user_path
from ..configs.jsontext import to_json
from ..train import preflight
from ..train.dry_run import assume_vocabulary
from .analysis import Analysis
from .design import BASELINE, DECAY, RESULTS, Arm, Design, as_text, given_keys, load_design, repeats
from .recommendation import recommend
from .table import Runs, read_table
from .units import positive, scientific

log = logging.getLogger("manyheads")

_FAR = 100


def fit(
    source: str | Path,
    overrides: Overrides = (),
    *,
    budget: float | str | None = None,
    out: str | Path | None = None,
    drop_highest: int = 0,
    columns: Mapping[str, str] | None = None,
    arm: str | None = None,
    config: str | Path | None = None,
) -> dict[str, Any]:
    """Fit a sweep's folder or a CSV file. The result's own constants are those of `arm`, by default the first.

    `overrides` go into the recommended config. For a table, that config starts from `config`, by default `decoder`.
    """
    path, budget = user_path(source), None if budget is None else positive(budget, "--budget")
    if (overrides or config) and not budget:
        raise UserError("--config and KEY=VALUE are for the recommended config, so they need --budget")
    design = load_design(path) if path.is_dir() else None
    if design and config:
        raise UserError("--config is for a table; a sweep recommends its own config")
    runs = _without_highest(read_table(path / RESULTS if design else path, columns or {}), drop_highest)
    arms, warnings = _analyse(runs, arm, design)
    name = arm or next(iter(arms))
    chosen = arms[name]

    result = chosen.to_dict()
    if len(arms) > 1:
        result["arm"], result["arms"] = name, {}
        for title, other in arms.items():
            result["arms"][title] = other.to_dict() | ({} if other is chosen else other.saving_over(chosen))
    recommended = None
    if budget:
        recipe = _recipe(design, name, config, as_text(overrides), budget)
        result["recommended"], recommended = recommend(
            chosen.law, chosen.draws, chosen.cost, budget, recipe, design.decay if design else DECAY, bool(design)
        )
        warnings += _doubts(budget / chosen.runs.flops.max(), recommended, bool(design))
    result["warnings"] = warnings
    for warning in warnings:
        log.warning(f"warning: {warning}")

    folder = user_path(out) if out else path / "fit" if design else Path("runs", f"fit-{path.stem}")
    _write(folder, path.resolve().name, result, arms, name, recommended)
    return result


def _without_highest(runs: Runs, count: int) -> Runs:
    if count < 0:
        raise UserError(f"--drop-highest should be 0 or more, not {count}")
    return runs.where(np.sort(np.argsort(-runs.loss, kind="stable")[count:]))


def _analyse(runs: Runs, wanted: str | None, design: Design | None) -> tuple[dict[str, Analysis], list[str]]:
    """The arm that was asked for must have a law. The others are left out if they have none."""
    names = [arm.name for arm in design.arms] if design else list(dict.fromkeys(runs.arm)) or [""]
    names.sort(key=lambda name: name != BASELINE)
    if wanted is not None and wanted not in names:
        raise UserError(f"--arm: there is no arm {wanted!r}; there are {', '.join(map(repr, names))}")
    arms, warnings = {}, []
    for seed, name in enumerate(names):
        prefix = f"{name}: " * (len(names) > 1)
        try:
            arms[name] = Analysis(runs.where(runs.arm == name), seed)
        except UserError as error:
            if name == (wanted or names[0]):
                raise UserError(f"{prefix}{error}") from None
            warnings.append(f"{prefix}{error}")
        else:
            warnings += [prefix + warning for warning in arms[name].warnings()]
    return arms, warnings


def _recipe(design: Design | None, name: str, config: str | Path | None, overrides: list[str], budget: float) -> Arm:
    given = given_keys(overrides)
    if design:
        own = next(arm for arm in design.arms if arm.name == name)
        base, given = config_from_dict(own.config, overrides), [*own.given, *given]
    else:
        base = load_config(config or "decoder", overrides)
    base = preflight.open_data(base)[0] if base.data.sources else assume_vocabulary(base)[0]
    if "run.dir" not in given:
        base = base.replace({"run.dir": str(Path("runs", f"recommended-{scientific(budget)}"))})
    arm = Arm(name=name, config=base.to_dict(), given=given)
    arm.check([], budgeted=True)
    return arm


def _doubts(reach: float, config: Config, own_law: bool) -> list[str]:
    doubts = []
    if reach > _FAR:
        doubts.append(f"the budget is {reach:,.0f} times the largest run, and the intervals assume that the law holds")
    if not own_law:
        doubts.append("the expected loss holds for the table's own data and recipe, which the config does not know")
    if not config.data.sources:
        return [*doubts, "the config names no data yet; add data.path=DIR to this command, or when you submit it"]
    return doubts + repeats(config, "the recommended run")


def _write(
    folder: Path, title: str, result: dict[str, Any], arms: dict[str, Analysis], name: str, config: Config | None
) -> None:
    from . import plots, report

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out: cannot make {folder}: {error.strerror}") from None
    files = {"report": folder / "report.html", "plot": folder / "fit.png", "json": folder / "fit.json"}
    if config:
        files["config"] = folder / "recommended.yaml"
        # The vocabulary is left to the dataset, which may be named only when the run is submitted.
        config = config if config.data.sources else config.replace({"model.vocab_size": DERIVED})
        files["config"].write_text(to_yaml(config), encoding="utf-8")
        result["recommended"]["config"] = str(files["config"])
    result["files"] = {kind: str(path) for kind, path in files.items()}
    plots.draw(files["plot"], arms, name, result.get("recommended"))
    files["report"].write_text(report.page(title, result, files["plot"].read_bytes()), "utf-8", "replace")
    files["json"].write_text(to_json(result))
