"""One rank's model, optimizer and ZeRO engine, and the step that they take together."""

import math
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.profiler import record_function

from ..checkpoint.boxes import Box, Boxes
from ..checkpoint.load import load_boxes
from ..checkpoint.weights import fill_grown, is_new
from ..configs import Config
from ..data import Tokenizer
from ..model import Batch, Memory
from ..model.init import key_of
from ..parallel.part import add_idle_weight, build_part, compile_layers, recompute_blocks
from ..parallel.passes import make_passes
from ..parallel.zero import Zero
from .balance import Balance
from .frozen import Frozen
from .machine import Machine
from .optimizer import Optimizer
from .resume import Start
from .task import Task, share


class Outcome(NamedTuple):
    loss: float
    grad_norm: float
    """Not finite if the step was skipped."""
    tokens: int
    lr: float
    figures: dict[str, float]
    """The task's own."""


class Trainer:
    def __init__(self, config: Config, machine: Machine, task: Task, start: Start) -> None:
        mesh, layout, dtype, compiled, _ = machine
        self.mesh, self.task, self._seed = mesh, task, config.run.seed
        self.zero = Zero(config, mesh, dtype)
        layers = layout.layers(mesh.pipeline.rank)

        def is_fresh(weight: str) -> bool:
            return not start.checkpoint and (not start.pretrained or is_new(weight, start.pretrained, config.model))

        self.part = build_part(
            config,
            mesh.device,
            dtype,
            layers=layers,
            tensor=mesh.tensor,
            fresh=is_fresh,
            on_layer=self.zero.on_layer,
        )
        if not self.part.weights:
            add_idle_weight(self.part, mesh.data.size, mesh.device, dtype)
        task.equip(self.part.network)
        recompute_blocks(self.part.network, config.train.recompute)
        if compiled:
            compile_layers(self.part.network)
        self.optimizer = Optimizer(self.part, config, mesh, dtype)
        self.zero.start(self.part.network, self.optimizer)
        self.optimizer.attach(self.zero.master)
        self._adapts = config.lora.rank > 0
        self._frozen = Frozen(self.part, self.zero, mesh, saved=not self._adapts)
        self.balance = Balance(config, self.part.network, mesh)
        self.passes = make_passes(self.part, layout, mesh, config, dtype)
        self._batch, self._streams = config.train.batch, share(range(config.train.batch), mesh.data)
        if config.model.memory:
            rows = layout.micro_batch * layout.micro_batches
            self.part.network.memory = Memory(config.model, layers, rows, dtype, mesh.device)

    def step(self, step: int, batch: Batch, lr: float) -> Outcome:
        """Most tasks make one update of a batch. Of several, the loss and the norm are the means."""
        generator, key = _generator(self.mesh.device), key_of(self._seed, step, self.mesh.rank)
        # A task's own pass over the batch meets the same dropout as the one that trains.
        generator.manual_seed(key)
        results = []
        for number, prepared in enumerate(self.task.updates(batch, self.passes)):
            generator.manual_seed(key + number)
            results.append(self._update(prepared, lr))
        losses, norms, tokens = zip(*results, strict=True)
        return Outcome(fmean(losses), fmean(norms), tokens[0], self.optimizer.lr, self.task.means())

    def _update(self, batch: Batch, lr: float) -> tuple[float, float, int]:
        """Losses are summed, and divided once by the whole batch's count."""
        mesh, optimizer = self.mesh, self.optimizer
        count, tokens = counts = torch.stack([self.task.count(batch), batch.real_BT.sum()])
        dist.all_reduce(counts, group=mesh.data.group)
        self.balance.press(self.zero.loss_scale * self.zero.ranks_averaged, tokens)
        with record_function("forward and backward"):
            loss = self.passes.train(batch, 1 / count, self.zero)
        self.balance.measure()
        if memory := self.part.network.memory:
            memory.advance(batch.inputs_BT.shape[1])

        optimizer.lr, optimizer.gradient_norms = lr, {}
        with record_function("ZeRO"):
            self.zero.step()
            self.passes.update_copies()

        # Every tensor rank of the last stage has the loss.
        loss = loss.double() / mesh.tensor.size
        dist.all_reduce(loss, group=mesh.world.group)
        norm = math.hypot(*optimizer.gradient_norms.values()) if optimizer.gradient_norms else math.inf
        return float(loss / count), norm, int(tokens)

    def boxes(self, replicas: bool) -> Boxes:
        """Views of all the tensors that a checkpoint holds. Without `replicas`, no two ranks have the same."""
        boxes, network = self.optimizer.boxes(replicas), self.part.network
        boxes["weights"] += [] if self._adapts else self._frozen.boxes(replicas)
        if network.memory and self._streams and (replicas or self.mesh.tensor.rank == 0):
            rows, corner = len(self._streams), (self._streams.start, 0, 0)
            boxes["memory"] = [
                Box(network.layer_name(layer), (self._batch, *x_BMD.shape[1:]), corner, x_BMD[:rows])
                for layer, x_BMD in network.memory.inputs.items()
            ]
        return boxes

    def counters(self) -> dict[str, Any]:
        """The rest of what a checkpoint needs, as fields of `RunState`."""
        memory = self.part.network.memory
        remembered = memory.length if memory else 0
        counters = {"updates": self.optimizer.updates, "loss_scaler": self.zero.scaler_state, "remembered": remembered}
        return counters | {"expert_shares": self.balance.shares}

    def load(self, start: Start, tokenizer: Tokenizer) -> None:
        """From the pretrained model, from a checkpoint, or under LoRA from both."""
        state, boxes = start.state, self.boxes(replicas=True)
        if source := start.pretrained:
            wanted = [] if start.checkpoint else boxes["weights"]
            wanted += self._frozen.boxes(replicas=True) if self._adapts else []
            fill_grown(
                source, [box for box in wanted if not is_new(box.name, source, self.part.network.config)], tokenizer
            )
        if start.checkpoint:
            kinds = {"weights": True, "memory": state.remembered}
            load_boxes(*start.checkpoint, {kind: boxes[kind] for kind in boxes if kinds.get(kind, state.updates)})
            self.optimizer.updates, self.zero.scaler_state = state.updates, state.loss_scaler
            self.balance.shares = state.expert_shares
            if self.part.network.memory:
                self.part.network.memory.length = state.remembered
        self.zero.publish_master()
        self.passes.update_copies()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
