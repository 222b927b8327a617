import importlib
import json
import math
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support import column, manyheads

from manyheads.configs import UserError, load_config
from manyheads.configs.arithmetic import parameters
from manyheads.scaling import fit, local, plots, sweep
from manyheads.scaling.design import step_tokens
from manyheads.train import rundir, train

BUDGETS = [1e14, 2e14, 4e14, 8e14, 16e14]


def law(n, d):
    return 1.7 + 400 / n**0.34 + 2000 / d**0.37


@pytest.fixture
def study(dataset, tmp_path, monkeypatch):
    """Sweeps in which a run takes no time, and ends at the loss that the law gives it."""

    def pretend(study, _):
        while ready := study.ready():
            run = ready[0]
            config, tokens = run.config, run.config.train.steps * step_tokens(run.config)
            loss = law(parameters(config.model), tokens * (2 if config.model.position == "alibi" else 1))
            run.folder.mkdir(parents=True)
            rundir.write_config(config)
            rundir.update_record(run.folder, ending="finished")
            (run.folder / "metrics.jsonl").write_text(
                json.dumps({"step": config.train.steps, "valid_loss": loss}) + "\n"
            )

    monkeypatch.setattr(local, "train_here", pretend)
    monkeypatch.setattr(plots, "draw", lambda path, *_: path.touch())
    return lambda *keys, name="decoder", **options: sweep(
        name, [f"data.path={dataset}", *keys], out=tmp_path / "sweep", ranks=1, **options
    )


def test_a_dry_run_shows_the_runs_and_writes_nothing(study, tmp_path):
    result = study(budgets=BUDGETS, dry_run=True)
    assert len(result["runs"]) == result["pending"] == 25 and not (tmp_path / "sweep").exists()
    assert [run["flops"] for run in result["runs"]] == pytest.approx(
        [run["budget"] for run in result["runs"]], rel=0.01
    )
    assert "data will repeat" in result["warnings"][0]


@pytest.mark.parametrize("name", ["decoder", "gpt2"])
def test_five_doubling_budgets_cost_under_65_percent_and_share_their_settings(study, name):
    result = study(name=name, budgets=BUDGETS, sizes=["1M"], dry_run=True)
    assert result["flops"] / result["flops_without_branching"] == pytest.approx((16 * 0.8 + 31 * 0.2) / 31, rel=0.01)
    assert len({(run["batch"], run["lr"]) for run in result["runs"]}) == 1


def test_the_range_widens_until_the_best_size_is_inside(study):
    # The law's optimum is near 65 tokens a parameter.
    narrow = study(budgets=[1e15], count=3, ratio=3000, widen=False)
    assert len(narrow["runs"]) == 3 and "is the largest that was trained" in narrow["warnings"][-1]
    result = study(budgets=[1e15], count=3, ratio=400)
    losses = [run["loss"] for run in result["runs"]]
    assert len(losses) > 3 and min(losses) not in (losses[0], losses[-1])
    assert not any("trained" in warning for warning in result["warnings"])


def test_fit_compares_a_sweeps_arms_and_recommends_from_its_config(study, tmp_path):
    result = study("data.seq_len=128", budgets=BUDGETS[::2], arms={"a/li bi": ["model.position=alibi"]}, seeds=2)
    assert {run["seed"] for run in result["runs"]} == {0, 1} and sweep(out=tmp_path / "sweep") == result
    found = fit(tmp_path / "sweep", budget=1e16)
    assert (found["E"], found["alpha"], found["beta"]) == pytest.approx((1.7, 0.34, 0.37), rel=1e-3)
    assert found["arms"]["a/li bi"]["compute_saved"] == pytest.approx(0.5, abs=1e-3)
    best, config = found["recommended"], load_config(found["recommended"]["config"])
    assert (parameters(config.model), config.train.steps * step_tokens(config)) == (best["parameters"], best["tokens"])
    assert best["loss"] == pytest.approx(law(best["parameters"], best["tokens"]), rel=1e-4)
    assert config.data.seq_len == 128 and config.optim.decay_steps == round(config.train.steps / 5)


def test_a_grid_without_budgets_trains_the_config_as_it_is(study):
    grid = {"optim.lr": [1e-3, 2e-3], "model.parameters": ["1M", "4M"]}
    runs = study("train.steps=70", grid=grid, dry_run=True)["runs"]
    assert [(run["lr"], run["steps"]) for run in runs] == [(1e-3, 70)] * 2 + [(2e-3, 70)] * 2
    assert [run["parameters"] for run in runs] == pytest.approx([1e6, 4e6] * 2, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ([], {}, "nothing to sweep"),
        ([], {"budgets": ["lots"]}, "'lots' is not a positive number"),
        ([], {"budgets": [math.nan]}, "not a positive number"),
        ([], {"budgets": [1e6]}, "only 0 sizes"),
        ([], {"budgets": BUDGETS, "sizes": [10]}, "no shape of about 10"),
        ([], {"budgets": BUDGETS, "decay": 1}, "between 0 and 1"),
        (["train.steps=5"], {"budgets": BUDGETS}, "sets train.steps itself"),
        (["model.layers=2", "model.width=64"], {"budgets": BUDGETS}, "not both"),
        ([], {"arms": {"x": ["model.widht=3"]}}, "did you mean model.width"),
        ([], {"arms": {"=cmd()": []}}, "starts with a letter"),
        ([], {"grid": {"optim.lr": [1, 1]}}, "different values"),
        (["parallel.tensor=2"], {"budgets": BUDGETS}, "multiple of 2 ranks"),
    ],
)
def test_a_study_that_cannot_work_is_refused_before_it_starts(study, tmp_path, keys, options, message):
    with pytest.raises(UserError, match=message):
        study(*keys, **options)
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_takes_more_budgets_but_not_other_settings(study):
    first = study(budgets=BUDGETS[:1], sizes=["1M"])["runs"]
    assert study(budgets=BUDGETS[:2], sizes=["1M"])["runs"][:1] == first
    with pytest.raises(UserError, match=r"has ended with eval\.tokens=None"):
        study("eval.tokens=100", budgets=BUDGETS, sizes=["1M"])


def test_a_sweep_from_before_muon_had_bands_goes_on_without_them(study, tmp_path):
    folder = tmp_path / "sweep"
    first, second = (Path(run["run"]) for run in study("optim.muon_rows=0", seeds=2)["runs"])
    shutil.rmtree(folder / second)
    for file in folder / "sweep.json", folder / first / "config.yaml":
        file.write_text(re.sub(r'(?m)^ *"?muon_rows.*\n|,\s*"optim.muon_rows"', "", file.read_text()))
        assert "muon_rows" not in file.read_text()
    assert sweep(out=folder, ranks=1)["finished"] == 2
    assert load_config(folder / second).optim.muon_rows == 0


def test_a_folder_of_a_later_format_is_refused(study, tmp_path):
    study(seeds=2)
    stored = tmp_path / "sweep" / "sweep.json"
    stored.write_text(stored.read_text().replace('"format": 1', '"format": 2'))
    for command in (lambda: study(seeds=2)), (lambda: fit(stored.parent)):
        with pytest.raises(UserError, match="has format 2"):
            command()


# Once in each process, takes the next of the signals that a file lists, and sends it to itself.
PLUGIN = """
import os, pathlib, torch

class Fragile(torch.nn.Linear):
    def __init__(self, config, layer):
        super().__init__(config.width, config.width)

    def forward(self, x, context):
        if not hasattr(Fragile, "warned"):
            Fragile.warned, path = True, pathlib.Path("signals")
            first, *rest = path.read_text().split()
            path.write_text(" ".join(rest))
            os.kill(os.getpid(), int(first))
        return super().forward(x)
"""


@pytest.mark.slow
def test_a_sweep_survives_a_crash_resumes_and_its_branches_equal_separate_runs(dataset, tmp_path, monkeypatch):
    (tmp_path / "fragile.py").write_text(PLUGIN)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    keys = [f"data.path={dataset}", "data.seq_len=16", "train.batch=4", "train.precision=fp32", "optim.warmup_steps=3"]
    command = ["sweep", "decoder", *keys, "--sizes=16k", "--budgets=8e7,1.6e8", "--ranks=1", "--out=s", "--json"]
    command += ["model.ffn=fragile:Fragile", "--arm=noisy: model.dropout=0.1"]

    (tmp_path / "signals").write_text(f"{signal.SIGKILL.value} {signal.SIGTERM.value} 0")
    assert "failed, and the sweep goes on" in manyheads(*command, status=75, **options).stderr
    runs = json.loads(manyheads(*command, "--dry-run", **options).stdout)["runs"]
    assert [run["state"] for run in runs] == ["failed", "pending", "pending", "pending"]
    assert "SIGKILL" in (tmp_path / "s" / runs[0]["run"] / "failure.txt").read_text()
    assert column(tmp_path / "s" / runs[1]["run"], "step") == [1]

    runs = json.loads(manyheads("sweep", "--out=s", "--ranks=1", "--json", **options).stdout)["runs"]
    assert [run["state"] for run in runs] == ["finished"] * 4
    assert len((tmp_path / "s" / "results.csv").read_text().splitlines()) == 5
    refusal = manyheads(*command, "optim.clip=3", status=2, **options).stderr
    assert "optim.clip was 1" in refusal

    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("fragile").Fragile.warned = True
    first, branch = (tmp_path / "s" / run["run"] for run in runs[1::2])
    train(load_config(branch, ["run.branch_from=", f"run.dir={tmp_path / 'alone'}"]))
    fork = column(branch, "step")[0] - 1
    assert fork == round(0.8 * runs[1]["steps"])
    assert column(first, "loss")[:fork] + column(branch, "loss") == column(tmp_path / "alone", "loss")
    assert runs[3]["loss"] == column(tmp_path / "alone", "valid_loss")[-1]


@pytest.mark.parametrize("name", ["albert", "electra", "jamba"])
def test_a_family_that_the_dial_cannot_size_is_swept_only_without_budgets(study, name):
    with pytest.raises(UserError, match="cannot size a model that has"):
        study(name=name, budgets=BUDGETS)
    assert len(study(name=name, grid={"model.layers": [8, 16]}, dry_run=True)["runs"]) == 2
