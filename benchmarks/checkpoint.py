"""How long training pauses for a save, and how soon a resumed run takes its first step.

    python benchmarks/checkpoint.py DATASET [--folder DIR] [KEY=VALUE ...]

The pause is compared with DeepSpeed's `save_checkpoint` of the same engine, given AdamW's two moments, and
with `torch.distributed.checkpoint.async_save` of the same tensors. Neither of those syncs or hashes its files.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from manyheads.checkpoint import store
from manyheads.configs import Config, load_config
from manyheads.train import preflight
from manyheads.train.checkpoints import Checkpoints
from manyheads.train.machine import open_machine
from manyheads.train.metrics import Metrics
from manyheads.train.resume import Start
from manyheads.train.state import RunState
from manyheads.train.task import Task
from manyheads.train.trainer import Trainer

KEYS = ["model.vocab_size=50257", "data.seq_len=64", "train.batch=2", "train.steps=2M", "train.compile=false"]
PAUSE_TARGET = 0.5


def timed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def pauses(config: Config) -> None:
    """Leaves a checkpoint at step 10."""
    (config, corpus), run = preflight.check_training(config), Path(config.run.dir)
    run.mkdir()
    with open_machine(config) as machine:
        task, batches = Task(config, corpus, machine, None), RunState().batches(config, corpus)
        trainer, batch = Trainer(config, machine, task, Start(RunState())), task.batch(batches.rows(0, range(2)), 2)
        checkpoints = Checkpoints(config, corpus, batches, trainer, Metrics(run, {}))
        engine, master = trainer.zero._engine, trainer.zero.master
        moments = {name: torch.rand_like(master) for name in ("exp_avg", "exp_avg_sq")}
        trainer.optimizer.state[master] = moments
        seconds: dict[str, list[float]] = {}

        def note(name: str, function: Callable[[], object]) -> None:
            seconds.setdefault(name, []).append(timed(function))

        for step in 8, 9, 10:
            trainer.step(step, batch, 1e-4)
            note("a step alone", lambda step=step: trainer.step(step, batch, 1e-4))
            note("manyheads: pause", lambda step=step: checkpoints.save(RunState(step=step, updates=1)))
            note("a step while it writes", lambda step=step: trainer.step(step, batch, 1e-4))
            note("manyheads: then until durable", checkpoints._saver.wait)
            note("DeepSpeed save_checkpoint: pause", lambda: engine.save_checkpoint(run / "peer", "deepspeed"))
            futures, tensors = [], {"master": master.detach(), **moments}
            note(
                "async_save: pause",
                lambda f=futures, t=tensors: f.append(
                    dcp.async_save(t, checkpoint_id=run / "peer" / "dcp", no_dist=True)
                ),
            )
            futures[0].result()
            shutil.rmtree(run / "peer")
        checkpoints.close()
    store.prune(run, 1)
    print(f"{master.numel():,} parameters on {machine}")
    for name, values in seconds.items():
        print(f"{name:36} {statistics.median(values):.3f} s")
    ratio = statistics.median(seconds["manyheads: pause"]) / statistics.median(
        seconds["DeepSpeed save_checkpoint: pause"]
    )
    print(f"=> {ratio:.2f} x DeepSpeed's pause (target {PAUSE_TARGET})")


def age(run: Path, step: int) -> None:
    """Relabel the run's checkpoint as that of `step`, after as many rows of metrics."""
    old = store.list_checkpoints(run)[0]
    manifest = store.read_manifest(old)
    row = json.dumps({"step": 1, "tokens": 1, "loss": 1 / 3, "grad_norm": 1 / 3, "lr": 1 / 3, "seconds": 1 / 3}) + "\n"
    size = (run / "metrics.jsonl").write_text(row * step)
    store.sync(run / "metrics.jsonl")
    state = {**manifest.state, "step": step, "log_sizes": {"metrics.jsonl": size}}
    old.rename(store.partial(store.folder_for(run, step)))
    store.commit(store.folder_for(run, step), manifest.model_copy(update={"step": step, "state": state}))


def time_to_first_step(arguments: list[str]) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "manyheads", "train", *arguments, "--ranks=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        next(line for line in process.stderr if line.startswith("step "))
        seconds = time.perf_counter() - started
        process.kill()
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--folder", help="on the file system to measure")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        run = Path(folder, "run")
        keys = [*KEYS, f"data.path={options.dataset}", f"run.dir={run}", *options.overrides]
        pauses(load_config("gpt2", keys))
        starts: dict[int, list[float]] = {10: [], 1_000_000: []}
        for step in list(starts) * 5:
            age(run, step)
            starts[step].append(time_to_first_step(["gpt2", *keys]))
        for step, seconds in starts.items():
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(f"from the command to the end of step {step + 1:,}: {statistics.median(seconds):.2f} s ({spread})")
