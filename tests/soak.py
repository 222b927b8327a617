"""Kill a job with SIGKILL at random moments until it finishes, and compare it with an unbroken run.

    python tests/soak.py DATASET FOLDER [--kills 100] [--ranks 2] [--seed 0]

The run saves and prunes at every step, so that most kills land in a save or a pruning.
"""

import argparse
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from support import COMMAND, checkpoints, column, manyheads, read_tensors, tiny_arguments, wait_until


def soak(dataset, folder, kills, ranks, seed):
    """The killed run, the unbroken one, and how many kills left a checkpoint half written or half deleted."""
    rng, run, unbroken, torn = random.Random(seed), folder / "killed", folder / "unbroken", 0
    keys = ["train.steps=1000000", "model.dropout=0.1", "train.precision=bf16", "train.deterministic=true"]
    keys += ["checkpoint.keep=1", f"--ranks={ranks}"]
    log = run / "logs" / "train.log"

    def first_steps():
        return log.read_text().count(" tokens/s") if log.exists() else 0

    for _ in range(kills):
        seen = first_steps()
        arguments = [*COMMAND, "train", *tiny_arguments(dataset, run, *keys, "checkpoint.every=1")]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, process_group=0) as job:
            # One kill in five falls during start-up and loading.
            if rng.random() < 0.2:
                time.sleep(rng.uniform(0, 4))
            else:
                wait_until(lambda seen=seen, job=job: first_steps() > seen or job.poll() is not None)
                time.sleep(rng.uniform(0, 0.3))
            assert job.poll() is None, job.communicate()[1]
            os.killpg(job.pid, signal.SIGKILL)
            assert "damaged" not in job.communicate()[1]
        torn += any((run / "checkpoints").glob("*.partial"))

    end = f"train.stop_at={len(column(run, 'step')) + 2}"
    for path in run, unbroken:
        manyheads("train", *tiny_arguments(dataset, path, *keys, end))
    return run, unbroken, torn


def assert_unharmed(run, unbroken):
    import torch

    for name in "step", "loss", "grad_norm":
        assert column(run, name) == column(unbroken, name), name
    torch.testing.assert_close(*(read_tensors(checkpoints(path)[-1]) for path in (run, unbroken)), rtol=0, atol=0)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [checkpoints(run)[-1].name]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("folder", type=Path)
    for name, default in ("kills", 100), ("ranks", 2), ("seed", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    run, unbroken, torn = soak(**vars(options))
    assert_unharmed(run, unbroken)
    steps = len(column(run, "step"))
    print(f"bit-identical after {steps} steps and {options.kills} kills, {torn} of them within a save or a pruning")
