"""What many tests share: a tiny run, ways to start it, and ways to read what it left."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from manyheads.configs import config_from_dict, load_config

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
COMMAND = [sys.executable, "-P", "-m", "manyheads"]
KINDS = "weights", "first_moments", "second_moments"

# Every weight has a gradient from the first step, and the clip is low enough to act at every step.
TINY = [
    "model.layers=2",
    "model.width=32",
    "model.heads=4",
    "model.ffn_width=50",
    "model.init=gpt2",
    "data.seq_len=15",
    "train.batch=7",
    "train.steps=10",
    "train.precision=fp32",
    "train.compile=false",
    "optim.lr=0.01",
    "optim.clip=0.1",
]
# A memory that is longer than a sequence and no multiple of it, and another that is longer still to evaluate with.
XL = "transformer-xl model.dropout=0 model.memory=20 eval.memory=25 eval.max_distance=18 eval.streams=3"
ADAPTIVE = "model.adaptive_cutoffs=[100,110] model.adaptive_shrink=2"
TRANSFORMER = "transformer model.dropout=0 data.source_len=13"


def tiny_arguments(dataset, run, *overrides):
    """For `manyheads train`. One of the overrides may be a preset instead."""
    preset = next((word for word in overrides if "=" not in word), "decoder")
    overrides = [word for word in overrides if word != preset]
    return [preset, *TINY, f"data.path={dataset}", f"run.dir={run}", *overrides]


def tiny(dataset, run, *overrides):
    name, *rest = tiny_arguments(dataset, run, *overrides)
    return load_config(name, rest)


def manyheads(*arguments, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    return done


def need_devices(ranks):
    import torch

    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")


def on_ranks(ranks, function, *arguments):
    """Call a function of a module in tests/ on this many new ranks."""
    from manyheads.launch.local import run_ranks

    need_devices(ranks)
    return run_ranks(f"{function.__module__}:{function.__name__}", list(arguments), ranks)


def train_each(configs):
    from manyheads.train import train

    return [train(config_from_dict(config)) for config in configs]


def train_all(ranks, configs):
    """Starting ranks costs seconds, so one set of them trains all these runs in turn."""
    configs = [config.to_dict() for config in configs]
    return train_each(configs) if ranks == 1 else on_ranks(ranks, train_each, configs)


def read_metrics(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(run, name):
    return [row.get(name) for row in read_metrics(run)]


def checkpoints(run):
    return sorted(Path(run, "checkpoints").glob("step-????????"))


def read_tensors(checkpoint, kind="weights"):
    """Whole tensors, put together as docs/checkpoint-format.md describes and without our loader."""
    import torch
    from safetensors.torch import load_file

    index = json.loads((checkpoint / "tensors.json").read_text())[kind]
    tensors = {name: torch.full(entry["shape"], torch.nan) for name, entry in index.items()}
    for path in checkpoint.glob(f"{kind}-*.safetensors"):
        for key, piece in load_file(path).items():
            name, corner = key.split("@")
            starts = [int(start) for start in corner.split(",") if start]
            tensors[name][tuple(slice(a, a + n) for a, n in zip(starts, piece.shape, strict=True))] = piece
    return tensors


def assert_same_run(run, reference, tolerance=1e-4, weights=True):
    """Adam and Muon hide a wrong gradient scale, so the norms are compared as well as the losses."""
    assert column(run, "step") == column(reference, "step") != []
    for name in "loss", "grad_norm", "lr", "tokens":
        assert column(run, name) == pytest.approx(column(reference, name), rel=tolerance, abs=0), name
    assert column(run, "valid_loss")[-1] == pytest.approx(column(reference, "valid_loss")[-1], rel=tolerance, abs=0)
    if weights:
        ours, theirs = (read_tensors(checkpoints(path)[-1]) for path in (run, reference))
        assert ours.keys() == theirs.keys()
        difference = sum(float((ours[name] - theirs[name]).square().sum()) for name in theirs)
        assert difference**0.5 <= tolerance * sum(float(weight.square().sum()) for weight in theirs.values()) ** 0.5


def assert_identical(run, reference):
    for name in "step", "tokens", "loss", "grad_norm", "lr", "loss_scale":
        assert column(run, name) == column(reference, name), name
    assert_same_tensors(checkpoints(run)[-1], checkpoints(reference)[-1])


def assert_same_tensors(checkpoint, reference):
    import torch

    for kind in KINDS:
        torch.testing.assert_close(read_tensors(checkpoint, kind), read_tensors(reference, kind), rtol=0, atol=0)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
