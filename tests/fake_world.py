"""One rank's training step on torch's fake process group and the meta device."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from manyheads.configs import load_config
from manyheads.configs.memory import fit_layout, rank_parameters
from manyheads.model import Batch
from manyheads.parallel.mesh import Mesh
from manyheads.parallel.part import build_part, recompute_blocks
from manyheads.parallel.passes import make_passes
from manyheads.train.optimizer import Optimizer


def trace(preset, ranks, rank):
    """DeepSpeed's engine reads tensors' values, so a flat tensor of its partition's size stands in for it."""
    config, device, dtype = load_config(preset, ["optim.name=muon"]), torch.device("meta"), torch.bfloat16
    layout = fit_layout(config, ranks, 2, 80 * 2**30)
    dist.Backend.backend_capability["fake"] = ["cpu", "meta"]
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    mesh = Mesh(layout, device, 60)
    layers = layout.layers(mesh.pipeline.rank)
    part = build_part(config, device, dtype, layers=layers, tensor=mesh.tensor)
    recompute_blocks(part.network, config.train.recompute)

    tokens = torch.empty(layout.micro_batch * layout.micro_batches, config.data.seq_len, dtype=int, device=device)
    passes = make_passes(part, layout, mesh, config, dtype)
    # The stages vote on whether all know their shapes, and read the result: here that is a yes.
    with mock.patch.object(torch.Tensor, "item", return_value=1):
        passes.train(Batch(tokens, tokens), torch.ones((), device=device), SimpleNamespace(loss_scale=1))

    optimizer = Optimizer(part, config, mesh, dtype)
    master = torch.empty(optimizer._partition.size, device=device)
    optimizer.attach(master)
    optimizer._norms.squares(master)
    optimizer.update(torch.empty_like(master))
    dist.destroy_process_group()
    weights = part.weights.values()
    return {
        "layers": [layers[0], layers[-1]],
        "parameters": sum(weight.numel() for weight in weights),
        "with_gradients": sum(weight.grad.numel() for weight in weights),
        "arithmetic": sum(rank_parameters(config, layout, mesh.pipeline.rank)),
        "updated": master.numel(),
    }
