"""Run a rank's rows through its part of the model as micro-batches, with or without a pipeline."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..configs import Config
from ..configs.arithmetic import slice_size
from ..configs.layout import Layout
from ..model import Batch, Network, State
from .mesh import Mesh
from .part import Part
from .zero import Zero


class Passes:
    """Each method returns the summed loss if this rank holds the head, and zero if not."""

    def __init__(self, part: Part, layout: Layout, mesh: Mesh) -> None:
        self.part, self.layout, self.mesh = part, layout, mesh
        self.evaluation_rows = layout.micro_batch

    def train(self, batch: Batch, scale: Tensor, zero: Zero) -> Tensor:
        """Accumulate the gradient of `scale` x loss."""
        size, count = self.layout.micro_batch, self.layout.micro_batches
        losses = []
        for index in range(count):
            rows = slice(index * size, (index + 1) * size)
            micro_batch = Batch._make(None if field is None else field[rows] for field in batch)
            losses.append(zero.forward_backward(micro_batch, scale, last=index == count - 1))
        return torch.stack(losses).sum()

    def evaluate(self, batch: Batch) -> Tensor:
        """Score `evaluation_rows` rows."""
        return self.part.network(batch)

    def update_copies(self) -> None:
        """Call after the weights changed."""


class Pipeline(Passes):
    """Every stage reads the batch itself, so only the hidden state travels between them."""

    def __init__(self, part: Part, layout: Layout, mesh: Mesh, config: Config, dtype: torch.dtype) -> None:
        super().__init__(part, layout, mesh)
        self.evaluation_rows = layout.micro_batch * layout.micro_batches
        tokens = (layout.micro_batch, config.data.seq_len)
        if layout.tensor > 1:
            tokens = (slice_size(tokens[0] * tokens[1], layout.tensor),)
        self._state = State(torch.empty(*tokens, config.model.width, dtype=dtype, device="meta", requires_grad=True))
        self._scale = torch.ones(())
        # NCCL connects a group at its first use, for which all its ranks must be there.
        dist.all_reduce(torch.zeros(1, device=mesh.device), group=mesh.pipeline.group)
        # A schedule keeps its buffers only as long as it stays with training, or with evaluation.
        self._training = self._schedule(lambda loss, _: loss * self._scale)
        self._evaluation = self._schedule(None)
        # Shared weights are owned by the first stage and copied on the last.
        last = mesh.pipeline.size - 1
        self._peer = dist.get_global_rank(mesh.pipeline.group, last - mesh.pipeline.rank)
        self._lent = [weight for shard, weight in part.weights.items() if shard.name in part.network.shared.values()]

    def train(self, batch: Batch, scale: Tensor, zero: Zero) -> Tensor:
        self._scale = scale * zero.loss_scale
        losses = self._training.step(target=batch.targets_BT, **_tensors(batch))
        for copy in self.part.copies.values():
            assert copy.grad is not None
            dist.send(copy.grad, self._peer, self.mesh.pipeline.group)
            copy.grad = None
        for weight in self._lent:
            assert weight.grad is not None
            gradient = torch.empty_like(weight.grad)
            dist.recv(gradient, self._peer, self.mesh.pipeline.group)
            weight.grad += gradient
        return self._total(losses)

    def evaluate(self, batch: Batch) -> Tensor:
        return self._total(self._evaluation.step(**_tensors(batch)))

    def update_copies(self) -> None:
        for weight in self._lent:
            dist.send(weight.detach(), self._peer, self.mesh.pipeline.group)
        for copy in self.part.copies.values():
            dist.recv(copy.detach(), self._peer, self.mesh.pipeline.group)

    def _total(self, losses: Tensor | None) -> Tensor:
        return torch.zeros((), device=self.mesh.device) if losses is None else losses.detach().sum()

    def _schedule(self, loss_fn: Any) -> Any:
        from torch.distributed import pipelining

        layout, axis = self.layout, self.mesh.pipeline
        count, loss = len(layout.stages), torch.empty(1, device="meta", requires_grad=True)
        stages: Any = [
            # Given the shapes, a stage does not run an extra forward pass to find them.
            pipelining.PipelineStage(
                _Stage(self.part.network, layout.stages[index]),
                index,
                count,
                self.mesh.device,
                input_args=tuple(self._state) if index else (),
                output_args=tuple(self._state) if index < count - 1 else (loss,),
                group=axis.group,
            )
            for index in range(axis.rank, count, axis.size)
        ]
        if layout.schedule == "interleaved":
            return pipelining.ScheduleInterleaved1F1B(stages, layout.micro_batches, loss_fn, scale_grads=False)
        kind = pipelining.Schedule1F1B if layout.schedule == "1f1b" and loss_fn else pipelining.ScheduleGPipe
        return kind(stages[0], layout.micro_batches, loss_fn, scale_grads=False)


class _Stage(nn.Module):
    def __init__(self, network: Network, layers: range) -> None:
        super().__init__()
        self.network, self.layers = network, layers

    def forward(self, *state: Tensor, **batch: Tensor) -> tuple[Tensor, ...] | Tensor:
        output = self.network(Batch(**batch), self.layers, State(*state) if state else None)
        return tuple(output) if isinstance(output, State) else output.unsqueeze(0).clone()


def _tensors(batch: Batch) -> dict[str, Tensor]:
    return {name: field for name, field in batch._asdict().items() if field is not None}


def make_passes(part: Part, layout: Layout, mesh: Mesh, config: Config, dtype: torch.dtype) -> Passes:
    return Pipeline(part, layout, mesh, config, dtype) if layout.pipeline > 1 else Passes(part, layout, mesh)
