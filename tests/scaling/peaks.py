"""The most memory that tensors take during a training step. Ranks import this by name."""

import weakref

import probes
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from manyheads.configs import load_config
from manyheads.configs.memory import rank_memory

SHAPE = "model.layers=6 model.width=128 model.heads=4 model.vocab_size=2048 data.seq_len=64 train.batch=16"
COMMON = f"{SHAPE} train.micro_batch=4 train.precision=fp32 train.compile=false"
BF16 = "train.precision=bf16"
# By the number of ranks.
LAYOUTS = {
    1: [f"decoder train.compile=true {BF16}"],
    2: [
        "decoder parallel.zero=1",
        f"decoder parallel.zero=2 optim.name=adamw {BF16}",
        "decoder parallel.zero=3",
        "decoder parallel.zero=1 train.recompute=full",
        "gpt2 parallel.tensor=2 train.micro_batch=8",
        f"decoder parallel.pipeline=2 model.tie_embeddings=true {BF16}",
        "decoder parallel.pipeline=2 parallel.schedule=gpipe train.recompute=selective",
        "decoder parallel.pipeline=2 parallel.schedule=interleaved train.micro_batch=2",
        "transformer-xl model.memory=96",
    ],
    4: [
        f"decoder parallel.zero=1 {BF16}",
        "decoder parallel.zero=3 train.recompute=selective",
        f"decoder parallel.tensor=4 train.micro_batch=16 {BF16}",
        "decoder parallel.tensor=2 parallel.zero=2",
        "decoder parallel.pipeline=4 train.micro_batch=2",
        f"decoder parallel.tensor=2 parallel.pipeline=2 {BF16}",
    ],
}

# Freeing an earlier trainer's tensors during a measurement would count against it.
_trainers = []


def configure(layout, dataset, run):
    name, *overrides = layout.split()
    return load_config(name, [*COMMON.split(), f"data.path={dataset}", f"run.dir={run}", *overrides]).to_dict()


def measure_each(configs):
    """For each config and pipeline stage: the measured peak of its fullest rank, and the memory model's."""
    return [_measure(config) for config in configs]


def _measure(config):
    with probes.opened(config) as (config, machine, make_trainer, batch):

        def train():
            _trainers.append(trainer := make_trainer())
            for step in 1, 2:
                trainer.step(step, batch(step), 0.01)

        mesh, gpu = machine.mesh, machine.mesh.device.type == "cuda"
        if gpu or machine.compiled:
            peak = probes._allocations(train)[2]
        else:
            with _LiveBytes() as live:
                train()
            peak = live.peak
        ranks = mesh.gather((mesh.pipeline.rank, peak))
        _trainers[-1].zero.close()
        return [
            (
                max(peak for stage, peak in ranks if stage == index),
                sum(rank_memory(config, machine.layout, index, machine.dtype.itemsize, gpu)),
            )
            for index in range(mesh.pipeline.size)
        ]


class _LiveBytes(TorchDispatchMode):
    """Follows each storage from the operation that makes it until it is freed.

    The CPU's profiler misses what gloo's threads free, but serves for compiled code, which hides its operations.
    """

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                if id(storage := tensor.untyped_storage()) not in self.sizes:
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result
