"""Run a rank's rows through its part of the model as micro-batches, with or without a pipeline."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..configs import Config
from ..configs.arithmetic import slice_size
from ..configs.derive import for_evaluation
from ..configs.layout import Layout
from ..model import Batch, Network, State
from .mesh import Mesh
from .part import Part
from .zero import Zero


class Passes:
    """Each method returns the summed loss if this rank holds the head, and zero if not."""

    def __init__(self, part: Part, layout: Layout, mesh: Mesh, config: Config, dtype: torch.dtype) -> None:
        self.part, self.layout, self.mesh, self.dtype = part, layout, mesh, dtype
        count = layout.micro_batches if layout.pipeline > 1 else 1
        self.evaluation_rows = layout.micro_batch * count
        if for_evaluation(config).model.memory:
            self.evaluation_rows = min(self.evaluation_rows, slice_size(config.eval.streams, layout.data, count))

    def train(self, batch: Batch, scale: Tensor, zero: Zero) -> Tensor:
        """Accumulate the gradient of `scale` x loss."""
        parts = self._micro_batches(batch)
        return torch.stack([zero.forward_backward(part, scale, last=part is parts[-1]) for part in parts]).sum()

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        size = self.layout.micro_batch
        runs = [slice(first, first + size) for first in range(0, len(batch.inputs_BT), size)]
        return [Batch._make(None if field is None else field[rows] for field in batch) for rows in runs]

    def evaluate(self, batch: Batch) -> Tensor:
        """Score `evaluation_rows` rows, or those of a training batch."""
        return torch.stack([self.part.network(part) for part in self._micro_batches(batch)]).sum()

    def update_copies(self) -> None:
        """Call after the weights changed."""


class Pipeline(Passes):
    """Every stage reads the batch itself, so only the hidden state travels between them."""

    def __init__(self, part: Part, layout: Layout, mesh: Mesh, config: Config, dtype: torch.dtype) -> None:
        super().__init__(part, layout, mesh, config, dtype)
        self._scale = torch.ones(())
        # NCCL connects a group at its first use, for which all its ranks must be there.
        dist.all_reduce(torch.zeros(1, device=mesh.device), group=mesh.pipeline.group)
        # A schedule keeps its buffers only as long as it stays with training, or with evaluation.
        self._training = self._schedule(config, layout.micro_batch, lambda loss, _: loss * self._scale)
        self._evaluation = self._schedule(for_evaluation(config), self.evaluation_rows // layout.micro_batches, None)
        self._links = self._find_links()

    def train(self, batch: Batch, scale: Tensor, zero: Zero) -> Tensor:
        self._scale = scale * zero.loss_scale
        losses = self._training.step(target=batch.targets_BT, **_tensors(batch))
        for weight, peer, owned in self._links:
            assert weight.grad is not None
            if owned:
                gradient = torch.empty_like(weight.grad)
                dist.recv(gradient, peer, self.mesh.pipeline.group)
                weight.grad += gradient
            else:
                dist.send(weight.grad, peer, self.mesh.pipeline.group)
                weight.grad = None
        return self._total(losses)

    def evaluate(self, batch: Batch) -> Tensor:
        return self._total(self._evaluation.step(**_tensors(batch)))

    def update_copies(self) -> None:
        for weight, peer, owned in self._links:
            (dist.send if owned else dist.recv)(weight.detach(), peer, self.mesh.pipeline.group)

    def _find_links(self) -> list[tuple[nn.Parameter, int, bool]]:
        """For each copy of a shared weight on another rank than its owner: our end, the other, and if we own it.

        All ranks list them in one order, so that no two wait for each other.
        """
        network, axis = self.part.network, self.mesh.pipeline
        rank_of = {layer: rank for rank in range(axis.size) for layer in self.layout.layers(rank)}
        held = {shard.name: weight for shard, weight in (self.part.weights | self.part.copies).items()}
        links = []
        for name, user in sorted({(name, rank_of[network.layer_of(alias)]) for alias, name in network.shared.items()}):
            owner = rank_of[network.layer_of(name)]
            if name in held and owner != user and axis.rank in (owner, user):
                peer = dist.get_global_rank(axis.group, owner + user - axis.rank)
                links.append((held[name], peer, axis.rank == owner))
        return links

    def _total(self, losses: Tensor | None) -> Tensor:
        return torch.zeros((), device=self.mesh.device) if losses is None else losses.detach().sum()

    def _state(self, config: Config, rows: int, layer: int) -> tuple[Tensor, ...]:
        """The shapes that a layer takes; past the head, that of the loss."""
        model, tensor, block = config.model, self.layout.tensor, max(layer - 1, config.model.encoder_blocks)
        sides = [(model.image_tokens(block) or config.target_len, model.at(block).width)]
        if model.encoder_blocks and (layer <= model.blocks or not model.translates):
            sides.append((config.data.source_len, model.at(0).width))
        shapes = [
            (slice_size(rows * size, tensor), width) if tensor > 1 else (rows, size, width) for size, width in sides
        ]
        states = [torch.empty(shape, dtype=self.dtype, device="meta") for shape in shapes]
        states = [] if layer == 0 else states if layer <= model.blocks + 1 else [torch.empty(1, device="meta")]
        return tuple(state.requires_grad_() for state in states)

    def _schedule(self, config: Config, rows: int, loss_fn: Any) -> Any:
        from torch.distributed import pipelining

        layout, axis = self.layout, self.mesh.pipeline
        count = len(layout.stages)
        stages: Any = [
            # Given the shapes, a stage does not run an extra forward pass to find them.
            pipelining.PipelineStage(
                _Stage(self.part.network, layout.stages[index]),
                index,
                count,
                self.mesh.device,
                input_args=self._state(config, rows, layout.stages[index].start),
                output_args=self._state(config, rows, layout.stages[index].stop),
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
        if not isinstance(output, State):
            return output.unsqueeze(0).clone()
        # What only passes through must not leave as the buffer that it arrived in.
        leaving = [x.clone() if any(x is given for given in state) else x for x in output if x is not None]
        # The schedule runs a backward pass on every stage, also on a first one whose weights are all frozen.
        return tuple(x if x.requires_grad else x.requires_grad_(torch.is_grad_enabled()) for x in leaving)


def _tensors(batch: Batch) -> dict[str, Tensor]:
    return {name: field for name, field in batch._asdict().items() if field is not None}


def make_passes(part: Part, layout: Layout, mesh: Mesh, config: Config, dtype: torch.dtype) -> Passes:
    return (Pipeline if layout.pipeline > 1 else Passes)(part, layout, mesh, config, dtype)
