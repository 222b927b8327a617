"""On a real Slurm: jobs of several shapes train the run that one process trains."""

import json
import shlex
import subprocess
import sys

import psutil
import pytest
from support import COMMAND, ROOT, assert_same_run, column, manyheads, tiny, tiny_arguments, wait_until

from manyheads import launch

pytestmark = pytest.mark.slow

AWKWARD = """my "run's" $(touch pwned) `touch pwned` %j #1"""

# Stands in for a rank's Python. It says which GPU the rank would take, of those that Slurm shows it.
PROBE = """
import os, pathlib
from manyheads.parallel.job import find_job, host
job, shown = find_job(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
index = job.gpu(len(shown))
pathlib.Path(f"rank-{job.rank}.gpu").write_text(f"{job.ranks} {host()} {shown[index]} {len(shown)}")
"""


@pytest.fixture
def probe(home):
    path, python = home / "probe", shlex.quote(sys.executable)
    path.write_text(f'#!/bin/sh\n[ "$2" = supervise ] && exec {python} "$@"\nexec {python} -Pc {shlex.quote(PROBE)}\n')
    path.chmod(0o755)
    return path


def assert_a_gpu_each(home, nodes, shown):
    reports = [(home / f"rank-{rank}.gpu").read_text().split() for rank in range(8 * nodes)]
    expected = [[str(8 * nodes), f"n{node + 1}", str(gpu), str(shown)] for node in range(nodes) for gpu in range(8)]
    assert sorted(reports) == expected


def test_three_nodes_match_one_process(cluster, submit, reference, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2-is-a-secret")
    submitted = submit("slurm.nodes=3")
    cluster.drain()
    assert_same_run(submitted.run, reference)
    assert cluster.field(submitted.job, "State") == "COMPLETED"
    for line in "n1: rank 0 on CPU", "n3: rank 2 on CPU", "an all-reduce of 1 MiB took", "finished at step 10":
        assert line in submitted.log
    assert {path.name for path in (submitted.run / "logs").iterdir()} == {
        "train.log",
        *(f"rank-{n}.log" for n in range(3)),
    }
    assert not [path for path in submitted.run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    status = submitted.status
    assert (status["state"], status["step"], status["job_id"]) == ("finished", 10, submitted.job)
    assert status["loss"] == column(submitted.run, "loss")[-1]
    assert json.loads(manyheads("submit", submitted.run, "--json").stdout)["job_id"] is None


def test_tensor_and_pipeline_on_two_nodes_match_one_process(cluster, submit, reference):
    submitted = submit("slurm.nodes=2", "slurm.ranks_per_node=2", "parallel.tensor=2", "parallel.pipeline=2")
    cluster.drain()
    assert_same_run(submitted.run, reference)
    assert "n2: ranks 2-3 on CPU" in submitted.log


def test_two_jobs_share_nodes_and_an_awkward_name_is_only_a_name(cluster, submit, home, gated_reference):
    both = [submit("slurm.nodes=2", "slurm.options=--nodelist=n1,n2", name=name, gated=True) for name in ("a", AWKWARD)]
    ranks = [psutil.Process(pid) for each in both for pid in each.held(2).values()]
    listening = {link.laddr.ip for rank in ranks for link in rank.net_connections() if link.status == "LISTEN"}
    assert listening and all(address.startswith("127.") for address in listening)
    for each in both:
        assert {"state": "running", "step": 3, "job_id": each.job, "nodes": 2}.items() <= each.status.items()
        assert f"already has job {each.job}, which is running" in manyheads("submit", each.run, status=2).stderr
        each.release()
    cluster.drain()
    for each in both:
        assert_same_run(each.run, gated_reference)
    assert AWKWARD in manyheads("status", home).stdout
    assert {path.name for path in home.iterdir() if "gate" not in path.name} == {"a", AWKWARD}


@pytest.mark.parametrize("nodes", [1, 4])
def test_each_rank_gets_its_own_gpu(cluster, submit, home, probe, nodes):
    submit(f"slurm.nodes={nodes}", "slurm.gpus_per_node=null", f"slurm.python={probe}")
    cluster.drain()
    assert_a_gpu_each(home, nodes, shown=8)


def test_each_rank_gets_its_own_gpu_when_shown_no_other(cluster, home):
    cluster.run("srun", "--nodelist=n1", "--ntasks=8", "--gpus-per-task=1", sys.executable, "-Pc", PROBE)
    assert_a_gpu_each(home, 1, shown=1)


def test_the_shipped_one_node_script_trains_on_eight_ranks(cluster, home, dataset, reference):
    cluster.run("sbatch", ROOT / "launch" / "one-node.sbatch", *tiny_arguments(dataset, "run"))
    cluster.drain()
    assert_same_run(home / "run", reference)
    assert "ranks 0-7 on CPU" in (log := (home / "run" / "logs" / "train.log").read_text())
    assert "the job has GPUs but torch sees none" in log


def test_the_shipped_multi_node_script_gives_each_rank_a_gpu(cluster, home, dataset, probe, monkeypatch):
    """Even if it is queued from the shell of an `srun --pty`."""
    for name in "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_PTY_PORT":
        monkeypatch.setenv(name, "2")
    arguments = tiny_arguments(dataset, "run", f"slurm.python={probe}")
    job = cluster.run("sbatch", "--parsable", ROOT / "launch" / "multi-node.sbatch", *arguments)
    cluster.drain()
    assert cluster.field(job, "State") == "COMPLETED"
    assert_a_gpu_each(home, 4, shown=8)


@pytest.mark.parametrize(
    "launcher",
    [
        ["srun", "--nodes=2", *COMMAND],
        ["salloc", "--nodes=2", "--gpus-per-node=1", *COMMAND],
        [
            "srun",
            sys.executable,
            "-Pm",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--standalone",
            "-m",
            "manyheads",
        ],
    ],
    ids=["srun", "salloc", "torchrun"],
)
def test_train_joins_the_users_own_job(cluster, home, dataset, reference, launcher):
    if "--standalone" in launcher:
        # torchrun's own store listens on every interface, so it gets a network with nothing but loopback.
        isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*isolate, "true"], capture_output=True).returncode:
            pytest.skip("needs unshare --net and ip, to keep torchrun on loopback")
        launcher = [launcher[0], *isolate, *launcher[1:]]
    result = json.loads(cluster.run(*launcher, "train", *tiny_arguments(dataset, "run"), "--json"))
    assert result["step"] == 10
    assert_same_run(home / "run", reference)
    assert "data 2 x pipeline 1 x tensor 1" in (home / "run" / "logs" / "train.log").read_text()


def test_the_self_test_interrupts_compares_and_times(cluster, dataset):
    small = ["model.layers=2", "model.width=32", "data.seq_len=32", "train.precision=fp32", f"data.path={dataset}"]
    result = json.loads(manyheads("selftest", "slurm.nodes=2", "slurm.gpus_per_node=0", *small, "--json").stdout)
    assert result["passed"] and result["ranks"] == 2 and result["loss_difference"] < 1e-4
    assert 0 < result["resumed_from_step"] < 40
    assert result["scaling_efficiency"] == pytest.approx(result["tokens_per_s"] / 2 / result["one_rank_tokens_per_s"])


def test_an_array_task_requeues_only_itself(cluster, home, dataset, gated_reference):
    """Slurm gives the last task the id of the whole array."""
    gate = 'export GATE="$PWD/gate-$SLURM_ARRAY_TASK_ID"; mkdir -p "$GATE"'
    options = "slurm.gpus_per_node=0", "model.ffn=gate:Gate", f"slurm.setup={gate}"
    jobs = launch.submit_array([tiny(dataset, name, *options) for name in "ab"], home / "sweep")
    first, last = jobs[str(home / "a")], jobs[str(home / "b")]
    wait_until(lambda: len(list(home.glob("gate-?/held-*"))) == 2, seconds=300)
    cluster.run("scancel", "--signal=USR1", last)
    wait_until(lambda: cluster.field(last, "RestartCnt") == "1")
    (home / "gate-0" / "open").touch()
    cluster.drain()
    assert cluster.field(first, "RestartCnt") == "0"
    for name in "ab":
        assert_same_run(home / name, gated_reference)
