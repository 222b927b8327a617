"""Local ranks start together and end together, whatever ends them."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import probes
import psutil
import pytest
from support import (
    COMMAND,
    ROOT,
    assert_same_run,
    checkpoints,
    column,
    need_devices,
    on_ranks,
    read_metrics,
    tiny,
    tiny_arguments,
    wait_until,
)

from manyheads.train import train

pytestmark = pytest.mark.slow


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def training(dataset, run, ranks, *overrides):
    """The command and its ranks, once it has taken a step. None of them may outlive it."""
    need_devices(ranks)
    arguments = [*COMMAND, "train", *tiny_arguments(dataset, run, "train.steps=100000", *overrides), f"--ranks={ranks}"]
    rows = len(read_metrics(run))
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, cwd=ROOT / "tests", process_group=0) as process:
        try:
            wait_until(lambda: len(read_metrics(run)) > rows or process.poll() is not None)
            children = psutil.Process(process.pid).children() if process.returncode is None else []
            yield process, children
            wait_until(lambda: not any(map(alive, children)), seconds=10)
        finally:
            process.kill()


def test_signals_save_at_a_step_boundary_and_exit_75(dataset, tmp_path):
    ways = [
        (1, lambda process, _: process.send_signal(signal.SIGUSR1)),
        (2, lambda process, _: process.send_signal(signal.SIGTERM)),
        (2, lambda process, _: os.killpg(process.pid, signal.SIGINT)),
        (2, lambda _, ranks: ranks[1].send_signal(signal.SIGUSR1)),
    ]
    for ranks, send in ways:
        with training(dataset, tmp_path / "run", ranks) as (process, children):
            send(process, children)
            error = process.communicate(timeout=120)[1]
        step = len(read_metrics(tmp_path / "run"))
        assert (process.returncode, error.count(f"saved at step {step} and stopped")) == (75, 1), error
        assert checkpoints(tmp_path / "run")[-1].name == f"step-{step:08d}"
    train(tiny(dataset, tmp_path / "unbroken", "train.steps=100000", f"train.stop_at={step}"))
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), rel=1e-4)


def test_one_ranks_error_stops_all_and_is_shown_once(dataset, tmp_path):
    faulty = "model.mixer=mylab:Faulty", "model.mixer_options={fault: raise, rank: 1, after: 20}"
    with training(dataset, tmp_path, 3, *faulty) as (process, _):
        error = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert [error.count(text) for text in ("rank 1 failed", "Traceback", "RuntimeError: the cable fell out")] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "rank 1 was killed by SIGKILL"), (signal.SIGSTOP, "rank 1 on .* not respond")],
)
def test_a_rank_that_dies_or_freezes_is_named(dataset, tmp_path, number, message):
    with training(dataset, tmp_path, 2, "parallel.timeout=12") as (process, ranks):
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").send_signal(number)
        error = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert len(re.findall(message, error)) == 1, error
    assert "Traceback" not in error


def test_a_rank_that_hangs_is_named_by_the_time_out(dataset, tmp_path):
    faulty = "model.mixer=mylab:Faulty", "model.mixer_options={fault: hang, rank: 1, after: 20}"
    with training(dataset, tmp_path, 4, *faulty, "parallel.pipeline=2", "parallel.timeout=25") as (process, _):
        last_line = process.communicate(timeout=120)[1].splitlines()[-1]
    assert process.returncode == 1
    assert "rank 1 on" in last_line and "mylab.py" in last_line and last_line.count("rank ") == 1, last_line


def test_finished_ranks_run_their_exit_handlers_and_cannot_fail_in_teardown(tmp_path):
    assert on_ranks(2, probes.finish_before_a_fatal_teardown, str(tmp_path / "handled")) == "done"
    assert (tmp_path / "handled").exists()


def test_ranks_die_with_their_launcher(dataset, tmp_path):
    with training(dataset, tmp_path, 2) as (process, ranks):
        assert len(ranks) == 2
        process.kill()


def test_the_command_joins_a_torchrun_job(dataset, tmp_path):
    need_devices(2)
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", "-m", "manyheads", "train", *tiny_arguments(dataset, tmp_path / "run"), "--json"]
    done = subprocess.run([*launcher, *arguments], capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert json.loads(done.stdout)["step"] == 10, done.stderr
    train(tiny(dataset, tmp_path / "one"))
    assert_same_run(tmp_path / "run", tmp_path / "one")


def test_ctrl_c_while_compiling_is_an_orderly_stop(dataset, tmp_path):
    arguments = [*COMMAND, "train", *tiny_arguments(dataset, tmp_path / "run", "train.compile=true"), "--ranks=1"]
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment, process_group=0) as process:
        wait_until(lambda: any((tmp_path / "cache").rglob("*.main.cpp")) and psutil.Process(process.pid).children())
        os.killpg(process.pid, signal.SIGINT)
        error = process.communicate(timeout=300)[1]
    assert process.returncode == 75, error
    assert "Traceback" not in error
