"""Functions that look inside a trainer. Ranks import them by name, so they cannot live in a test module."""

import atexit
import gc
import os
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from manyheads.configs import config_from_dict
from manyheads.configs.memory import rank_memory
from manyheads.parallel import norms, passes
from manyheads.train import preflight, train
from manyheads.train.machine import open_machine
from manyheads.train.resume import Start
from manyheads.train.state import RunState
from manyheads.train.task import share
from manyheads.train.tasks import make_task
from manyheads.train.trainer import Trainer


@contextmanager
def opened(config):
    """The machine, a function that makes the trainer, and one that makes this rank's batch of a step."""
    config, corpus = preflight.check_training(config_from_dict(config))
    with open_machine(config) as machine:
        task, batches, layout = (
            make_task(config, corpus, machine),
            RunState().batches(config, corpus),
            machine.layout,
        )
        rows, size = share(range(config.train.batch), machine.mesh.data), layout.micro_batch * layout.micro_batches
        yield (
            config,
            machine,
            lambda: Trainer(config, machine, task, Start(RunState())),
            lambda step: task.batch(batches.rows(step, rows), size),
        )


def train_with_faults(tied, replicated):
    """Train one run without the sum over a tied weight's uses, and one that counts replicated weights twice."""

    def receive_nothing(tensor, *arguments):
        dist.recv(tensor, *arguments)
        if tensor.dtype == torch.float32 and dist.get_rank() == 0:
            tensor.zero_()

    with mock.patch.object(passes, "dist", mock.Mock(wraps=dist, recv=receive_nothing)):
        train(config_from_dict(tied))

    honest = norms.LayerNorms.__init__

    def count_everywhere(self, partition, network, mesh):
        honest(self, partition, network, mock.Mock(tensor=mesh.tensor._replace(rank=0)))
        self._mesh = mesh

    with mock.patch.object(norms.LayerNorms, "__init__", count_everywhere):
        train(config_from_dict(replicated))


def weights_after_three_steps(config):
    """For each rank: its coordinates, a draw from its generator, and each weight's split and values."""
    with opened(config) as (_, machine, make_trainer, batch):
        trainer, mesh = make_trainer(), machine.mesh
        for step in range(3):
            trainer.step(step + 1, batch(step), 0.01)
        held = (trainer.part.weights | trainer.part.copies).items()
        weights = {shard.name: (shard.dim, weight.float().flatten().tolist()) for shard, weight in held}
        trainer.zero.close()
        return mesh.gather((mesh.tensor.rank, torch.rand((), device=mesh.device).item(), weights))


def accumulated_gradient_errors(configs):
    """The optimizer's gradient against the float64 sum of each micro-batch's own 16-bit gradient."""
    errors = []
    for config in configs:
        with opened(config) as (_, machine, make_trainer, batch):
            trainer, sums = make_trainer(), {}
            for shard, weight in trainer.part.weights.items():
                sums[shard] = torch.zeros(shard.shape, dtype=torch.float64, device=machine.mesh.device)
                weight.register_hook(partial(_add_to, sums[shard]))
            outcome = trainer.step(1, batch(0), 0.0)
            squares = 0
            for total in sums.values():
                dist.all_reduce(total, group=machine.mesh.data.group)
                squares += total.square().sum()
            dist.all_reduce(squares, group=machine.mesh.pipeline.group)
            expected = float(squares.sqrt()) / (machine.layout.data if machine.layout.zero == 3 else 1)
            errors.append(abs(outcome.grad_norm / expected - 1))
            trainer.zero.close()
    return errors


def _add_to(total, gradient):
    total += gradient


def graph_breaks(config):
    """Dynamo's reasons for breaking graphs in a run, and its count of graphs."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    train(config_from_dict(config))
    return {"breaks": list(counters["graph_break"]), "graphs": counters["stats"]["unique_graphs"]}


def graph_breaks_of_each(configs):
    return [graph_breaks(config) for config in configs]


def _allocations(function):
    """The result, and the bytes that torch's allocator has handed out at the end and at the peak."""
    gc.collect()
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return function(), torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    levels = torch.tensor([0, *(event.nbytes() for event in events)]).cumsum(0)
    return result, int(levels[-1]), int(levels.max())


def _live_bytes():
    gc.collect()
    tensors = [
        item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter) and not item.is_meta
    ]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def memory_of_each(configs):
    return [_memory(config) for config in configs]


def _memory(config):
    """For each rank: bytes held while gradients accumulate, the arithmetic, and start-up's peak."""
    with opened(config) as (config, machine, make_trainer, batch):
        before = _live_bytes()
        trainer, _, peak = _allocations(make_trainer)
        trainer.step(1, batch(0), 0.01)
        one = torch.ones((), device=machine.mesh.device)
        rows = trainer.task.prepare(batch(1), trainer.passes)
        if machine.layout.pipeline == 1:
            trainer.zero.forward_backward(rows, one, last=False)
            held = _live_bytes() - before
        trainer.passes.train(rows, one, trainer.zero)
        if machine.layout.pipeline > 1:
            held = _live_bytes() - before
        trainer.zero.step()
        # Every optimizer step also holds this rank's share of the gradient once more, flattened.
        flattened = trainer.zero.master.nbytes
        trainer.zero.close()
        expected = rank_memory(config, machine.layout, machine.mesh.pipeline.rank, machine.dtype.itemsize)
        return machine.mesh.gather(
            {
                "stage": machine.mesh.pipeline.rank,
                "held": held,
                "expected": sum(expected[:3]),
                "start": peak,
                "flattened": flattened,
            }
        )


def weights_kept_for_backward(config):
    """How many blocks' gathered weights are still alive when the forward pass ends, and how many there were."""
    with opened(config) as (_, _, make_trainer, batch):
        trainer, storages, alive = make_trainer(), [], []
        network = trainer.part.network
        for block in network.blocks.values():
            block.register_forward_pre_hook(
                lambda block, _: storages.append(
                    torch.multiprocessing.reductions.StorageWeakRef(block.ffn.up.weight.untyped_storage())
                )
            )
        network.head.register_forward_hook(lambda *_: alive.append(sum(not storage.expired() for storage in storages)))
        trainer.step(1, batch(0), 0.01)
        trainer.zero.close()
        return alive[0], len(storages)


class _AbortsWhenFreed:
    def __del__(self, abort=os.abort):
        abort()


def finish_before_a_fatal_teardown(marker):
    sys.freed_at_teardown = _AbortsWhenFreed()
    atexit.register(Path(marker).touch)
    return "done"


def all_gathers_in_a_backlog():
    """Behind two large ones, both of gloo's workers find a full queue. Its own all-gather then aborts in seconds."""
    from manyheads.parallel import mesh, tensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    axis, large, small = mesh.Axis(dist.group.WORLD, 0, 1), torch.ones(20_000_000), torch.ones(1)
    wait = tensor.collectives.wait_tensor
    with mock.patch.object(tensor, "collectives", SimpleNamespace(wait_tensor=lambda pending: pending)):
        for _ in range(8):
            last = [wait(y) for y in [tensor._all_gather(x, axis) for x in [large] * 2 + [small] * 3000]][-1]
    return last.tolist()
