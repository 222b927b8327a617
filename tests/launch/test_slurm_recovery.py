"""On a real Slurm: whatever happens to a job, its run ends as the unbroken one does, or stops for a reason."""

import json
import os
import signal

import psutil
import pytest
from support import ROOT, assert_same_run, checkpoints, manyheads, tiny_arguments, wait_until

from .slurm_cluster import CPUS
from .submitted import Submitted

pytestmark = pytest.mark.slow


def edit_plugin(home):
    (home / "gate.py").write_text((home / "gate.py").read_text().replace("SCALE = 1", "SCALE = 2"))


def preempt(cluster, submitted):
    nodes = cluster.field(submitted.job, "NodeList")
    cluster.run("sbatch", "--partition=urgent", f"--nodelist={nodes}", f"--cpus-per-task={CPUS}", "--wrap=true")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def resumed_from(submitted):
    return [int(line[-8:]) for line in submitted.log.splitlines() if "resuming from" in line]


def test_a_job_warned_of_its_time_limit_and_one_that_hangs_finish_on_frozen_code(
    cluster, submit, home, gated_reference
):
    """Both spend most of their time waiting for a clock, so they wait together."""
    warned = submit("slurm.nodes=2", "slurm.time=60", name="warned", gated=True)
    hung = submit("parallel.timeout=10", name="hung", gated=True)
    edit_plugin(home)
    warned.held(2)
    # Slurm itself sends the warning, when it next looks at the time.
    cluster.run("scontrol", "update", f"JobId={warned.job}", "TimeLimit=5")
    wait_until(lambda: cluster.field(warned.job, "RestartCnt") == "1", seconds=300)
    cluster.run("scontrol", "update", f"JobId={warned.job}", "TimeLimit=60")
    cluster.drain()
    assert_same_run(warned.run, gated_reference)
    assert resumed_from(warned) == [4]
    assert "other code" not in warned.log
    assert_same_run(hung.run, gated_reference)
    assert "no progress for 10 s" in hung.log


def test_a_preempted_job_saves_and_finishes(cluster, submit, gated_reference):
    submitted = submit("slurm.nodes=2", "slurm.restarts=0", "checkpoint.every=3", gated=True)
    submitted.held(2)
    preempt(cluster, submitted)
    cluster.drain()
    assert_same_run(submitted.run, gated_reference)
    assert resumed_from(submitted) == [4]
    assert f"job {submitted.job} preempted" in submitted.log


def test_a_job_that_preemption_cancels_submits_its_successor(cluster, submit, gated_reference):
    submitted = submit("slurm.partition=scavenge", gated=True)
    submitted.held(1)
    preempt(cluster, submitted)
    cluster.drain()
    assert_same_run(submitted.run, gated_reference)
    assert cluster.field(submitted.job, "State") == "PREEMPTED"
    assert cluster.field(submitted.status["job_id"], "Partition") == "scavenge"


def test_a_killed_rank_is_named_and_the_job_restarts_in_place(cluster, submit, gated_reference):
    submitted = submit("slurm.nodes=2", gated=True)
    os.kill(submitted.held(2)[1], signal.SIGKILL)
    cluster.drain()
    assert_same_run(submitted.run, gated_reference)
    assert resumed_from(submitted) == [2]
    assert "n2: task 1: Killed" in submitted.log
    assert cluster.field(submitted.job, "RestartCnt") == "0"


def test_jobs_whose_node_goes_down_finish_on_others(cluster, submit, gated_reference):
    """One loses a rank, and the other its batch script too."""
    wide, narrow = submit("slurm.nodes=2", gated=True), submit("slurm.exclude=n[1,3-4]", name="narrow", gated=True)
    pids = [*wide.held(2).values(), *narrow.held(1).values()]
    assert [cluster.field(each.job, "NodeList") for each in (wide, narrow)] == ["n[1-2]", "n2"]
    cluster.power_off("n2")
    # The rank that is left notices long before the controller would.
    wide.release()
    wait_until(lambda: not any(map(is_running, pids)))
    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=not responding")
    wait_until(lambda: cluster.field(narrow.job, "State") == "PENDING")
    cluster.run("scontrol", "update", f"JobId={narrow.job}", "ExcNodeList=")
    cluster.drain()
    for each in wide, narrow:
        assert_same_run(each.run, gated_reference)
        assert resumed_from(each) == [2]
        assert "n2" not in cluster.run("scontrol", "show", "hostnames", cluster.field(each.job, "NodeList"))


def test_a_cancelled_job_stays_so_and_resumes_on_fewer_nodes(cluster, submit, home, gated_reference):
    submitted = submit("slurm.nodes=3", gated=True)
    submitted.held(3)
    cluster.run("scancel", submitted.job)
    cluster.drain()
    assert (cluster.field(submitted.job, "State"), submitted.status["state"]) == ("CANCELLED", "cancelled")
    assert checkpoints(submitted.run)[-1].name == "step-00000004"

    with (home / "gate.py").open("a") as plugin:
        plugin.write("# An edit that changes nothing.\n")
    manyheads("submit", submitted.run, "slurm.nodes=1")
    cluster.drain()
    assert_same_run(submitted.run, gated_reference)
    assert "resumes on other code than it was trained with: plug-ins" in submitted.log
    assert [entry["from_step"] for entry in json.loads((submitted.run / "run.json").read_text())["versions"]] == [1, 5]


def test_where_requeueing_is_forbidden_a_shipped_script_submits_its_successor(cluster, home, dataset, gated_reference):
    request = "--no-requeue", "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1", f"--export=ALL,GATE={home}"
    arguments = tiny_arguments(dataset, "run", "model.ffn=gate:Gate", "checkpoint.every=2")
    job = cluster.run("sbatch", "--parsable", *request, ROOT / "launch" / "multi-node.sbatch", *arguments)
    submitted = Submitted(job, home / "run", home)
    submitted.held(2)
    edit_plugin(home)
    cluster.run("scancel", "--signal=USR1", job)
    cluster.drain()
    assert_same_run(submitted.run, gated_reference)
    successor = submitted.status["job_id"]
    assert f"job {job} cannot be requeued, so job {successor} follows it" in submitted.log
    assert [cluster.field(successor, name) for name in ("State", "NumTasks")] == ["COMPLETED", "2"]


def test_a_mistake_that_only_the_ranks_can_see_is_not_requeued(cluster, submit):
    submitted = submit("model.ffn=gate:Missing")
    cluster.drain()
    assert "gate has no torch.nn.Module class named Missing" in submitted.log
    assert [cluster.field(submitted.job, name) for name in ("State", "RestartCnt")] == ["FAILED", "0"]
    assert (submitted.status["state"], submitted.status["restarts"]) == ("failed", 0)


def test_restarts_without_progress_are_bounded(cluster, submit, home):
    (home / "broken").write_text(
        '#!/bin/sh\n[ "$2" = supervise ] && exec python "$@"\necho >>starts; echo no libpython; exit 1\n'
    )
    (home / "broken").chmod(0o755)
    submitted = submit(f"slurm.python={home / 'broken'}", "slurm.restarts=2")
    cluster.drain()
    assert (home / "starts").read_text() == "\n" * 3
    assert [cluster.field(submitted.job, name) for name in ("State", "RestartCnt")] == ["FAILED", "1"]
    assert "no libpython" in submitted.log and "slurm.restarts=2 allows no more starts" in submitted.log


def test_a_failing_setup_line_ends_the_job_and_is_in_the_log(cluster, submit):
    submitted = submit("slurm.setup=no-such-program load cuda", name="back\\slash %j")
    cluster.drain()
    assert "no-such-program: command not found" in submitted.log
    assert submitted.status["state"] == "failed"
