"""What `submit` freezes and refuses, and what `status` and the restart count make of a run's jobs."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COMMAND, ROOT, manyheads, tiny, tiny_arguments

from manyheads import launch
from manyheads.configs import UserError
from manyheads.launch.freeze import copy_path, freeze
from manyheads.launch.history import fruitless_starts
from manyheads.launch.selftest import compare
from manyheads.train import lease

HOLD = "slurm.options=--hold"


def test_the_copy_is_the_whole_package_and_is_what_runs(home, dataset):
    copy = freeze(tiny(dataset, home / "a:b"))
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert all((copy / package.replace(".", "/") / "__init__.py").exists() for package in packages)
    (copy / "manyheads" / "configs" / "presets" / "decoder.yaml").write_text("slurm: {partition: from-the-copy}")
    assert b"from-the-copy" in subprocess.check_output([sys.executable, copy, "submit", "decoder", "--dry-run"])


def test_a_plugin_is_frozen_with_the_modules_beside_it_that_it_imports(home, dataset):
    files = {
        "mine/__init__.py": "",
        "mine/layers.py": "import torch, json\nfrom tables import X",
        "mine/table.json": "{}",
        "mine/weights.bin": "0" * 2**23,
        "mine/runs/old/run.json": "{}",
        "mine/.env": "TOKEN=secret",
        "tables.py": "def f():\n    import deeper.module",
        "deeper/module.py": "",
        "unrelated.py": "",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    config = tiny(dataset, home / "run", "model.ffn=mine.layers:Layer")
    copy = freeze(config)
    assert {name for name in files if not (copy / name).exists()} == {
        "mine/runs/old/run.json",
        "mine/.env",
        "unrelated.py",
    }
    assert [name for name in files if (copy / name).is_symlink()] == ["mine/weights.bin"]
    assert copy_path(config) == copy

    (home / "deeper" / "module.py").write_text("X = 2")
    assert freeze(config) != copy
    assert (copy / "deeper" / "module.py").read_text() == ""


@pytest.mark.slow
def test_of_several_submits_of_one_run_only_one_is_queued(cluster, home, dataset):
    command = [*COMMAND, "submit", *tiny_arguments(dataset, "run", HOLD)]
    attempts = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(3)]
    assert sorted(attempt.wait() for attempt in attempts) == [0, 2, 2]
    (job,) = cluster.run("squeue", "--noheader", "--format=%i").split()

    frozen = (home / "run" / "config.yaml").read_text()
    with pytest.raises(UserError, match=f"already has job {job}, which is pending"):
        launch.submit(tiny(dataset, "run", "optim.lr=1"))
    assert (home / "run" / "config.yaml").read_text() == frozen
    assert manyheads("status", "run").stdout.splitlines()[1].split()[:3] == ["run", "queued", "0/10"]

    shutil.copytree(home / "run", home / "copy")
    assert launch.submit(tiny(dataset, "copy", HOLD))["job_id"]
    cluster.run("scancel", job)
    assert launch.run_status(["run"])[0]["state"] == "cancelled"
    assert launch.submit(tiny(dataset, "run", HOLD))["job_id"] > int(job)


def test_a_run_that_is_being_trained_is_refused_and_shown_as_running(home, dataset, reference):
    shutil.copytree(reference, run := home / "runs" / "sweep" / "a")
    with lease.hold(run):
        with pytest.raises(UserError, match="is in use by process"):
            launch.submit(tiny(dataset, run, "train.steps=20"))
        assert launch.run_status()[0]["state"] == "running"
    (status,) = json.loads(manyheads("status", "--json").stdout)["runs"]
    assert {"run": "runs/sweep/a", "state": "finished", "step": 10, "seconds_left": 0}.items() <= status.items()
    assert "is not a run directory" in manyheads("status", "nowhere", status=2).stderr


@pytest.mark.slow
def test_the_config_beats_the_users_sbatch_variables(cluster, dataset, monkeypatch):
    for name, value in {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "5", "SQUEUE_PARTITION": "urgent"}.items():
        monkeypatch.setenv(name, value)
    job = launch.submit(tiny(dataset, "run", HOLD, "slurm.partition=main", "slurm.time=2-0"))["job_id"]
    assert launch.run_status(["run"])[0]["state"] == "queued"
    monkeypatch.delenv("SQUEUE_PARTITION")
    assert [cluster.field(job, name) for name in ("Partition", "TimeLimit")] == ["main", "2-00:00:00"]


@pytest.mark.slow
def test_what_slurm_refuses_is_the_users_mistake(cluster, dataset):
    refusal = manyheads("submit", *tiny_arguments(dataset, "run", "slurm.partition=absent"), status=2).stderr
    assert "invalid partition specified: absent" in refusal and "job.sbatch" in refusal


def test_supervise_outside_a_batch_job_is_refused(home):
    assert "belongs in a batch script" in manyheads("supervise", "decoder", status=2).stderr


@given(st.lists(st.sampled_from(["crash", "vanish", "preempt", "progress", "resubmit"])))
def test_only_starts_since_the_last_checkpoint_or_submit_count_against_a_run(fates):
    events, step, expected = [{"event": "submitted", "step": 0}], 0, 0
    for fate in fates:
        events.append({"event": "started", "step": step})
        step += fate == "progress"
        ending = {"crash": "crashed", "preempt": "preempted", "progress": "crashed", "resubmit": "submitted"}.get(fate)
        events += [{"event": ending, "step": step}] * bool(ending)
        expected = 0 if fate in ("progress", "resubmit") else expected + (fate != "preempt")
    assert fruitless_starts(events, step) == expected


@pytest.mark.parametrize(
    ("change", "agree"),
    [({"loss": 4.002}, True), ({"loss": 4.1}, False), ({"grad_norm": 2.0}, False), ({"loss": None}, False)],
)
def test_the_self_test_tells_rounding_from_a_fault(change, agree):
    row = {"loss": 4.0, "grad_norm": 1.0, "tokens_per_s": 100}
    result = compare([row | {"tokens_per_s": 600} | change] * 5, [row] * 5, ranks=8, tolerance=1e-3)
    assert (result["agree"], result["scaling_efficiency"]) == (agree, 0.75)
