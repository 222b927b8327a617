"""One rank's model, optimizer and ZeRO engine, and the step that they take together."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.profiler import record_function

from ..checkpoint import store
from ..checkpoint.boxes import Box, Boxes
from ..checkpoint.load import load_boxes
from ..checkpoint.source import Source
from ..checkpoint.weights import fill_grown
from ..configs import Config
from ..data import Tokenizer
from ..model import Batch, Memory
from ..model.init import key_of
from ..parallel.part import add_idle_weight, build_part, compile_layers, recompute_blocks
from ..parallel.passes import make_passes
from ..parallel.zero import Zero
from .frozen import Frozen
from .machine import Machine
from .optimizer import Optimizer
from .state import RunState
from .task import NextTokenTask, share


class Outcome(NamedTuple):
    loss: float
    grad_norm: float
    """Not finite if the step was skipped."""
    tokens: int
    lr: float


class Trainer:
    def __init__(self, config: Config, machine: Machine, task: NextTokenTask, fresh: bool = True) -> None:
        mesh, layout, dtype, compiled, _ = machine
        self.mesh, self.task, self._seed = mesh, task, config.run.seed
        self.zero = Zero(config, mesh, dtype)
        layers = layout.layers(mesh.pipeline.rank)
        self.part = build_part(
            config,
            mesh.device,
            dtype,
            layers=layers,
            tensor=mesh.tensor,
            fresh=fresh,
            on_layer=self.zero.on_layer,
        )
        if not self.part.weights:
            add_idle_weight(self.part, mesh.data.size, mesh.device, dtype)
        recompute_blocks(self.part.network, config.train.recompute)
        if compiled:
            compile_layers(self.part.network)
        self.optimizer = Optimizer(self.part, config, mesh, dtype)
        self.zero.start(self.part.network, self.optimizer)
        self.optimizer.attach(self.zero.master)
        self._frozen = Frozen(self.part, self.zero, mesh)
        self.passes = make_passes(self.part, layout, mesh, config, dtype)
        self._batch, self._streams = config.train.batch, share(range(config.train.batch), mesh.data)
        if config.model.memory:
            rows = layout.micro_batch * layout.micro_batches
            self.part.network.memory = Memory(config.model, layers, rows, dtype, mesh.device)

    def step(self, step: int, batch: Batch, lr: float) -> Outcome:
        """Losses are summed, and divided once by the whole batch's count of scored tokens."""
        mesh, optimizer = self.mesh, self.optimizer
        _generator(mesh.device).manual_seed(key_of(self._seed, step, mesh.rank))
        batch, count = self.task.to_device(batch)
        dist.all_reduce(count, group=mesh.data.group)
        with record_function("forward and backward"):
            loss = self.passes.train(batch, 1 / count, self.zero)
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
        return Outcome(float(loss / count), norm, int(count), optimizer.lr)

    def boxes(self, replicas: bool) -> Boxes:
        """Views of all the tensors that a checkpoint holds. Without `replicas`, no two ranks have the same."""
        boxes, network = self.optimizer.boxes(replicas), self.part.network
        boxes["weights"] += self._frozen.boxes(replicas)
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
        return {"updates": self.optimizer.updates, "loss_scaler": self.zero.scaler_state, "remembered": remembered}

    def load(self, folder: Path, manifest: store.Manifest, state: RunState) -> None:
        wanted = {"weights": True, "memory": state.remembered}
        boxes = self.boxes(replicas=True)
        load_boxes(folder, manifest, {kind: boxes[kind] for kind in boxes if wanted.get(kind, state.updates)})
        self.zero.publish_master()
        self.passes.update_copies()
        self.optimizer.updates, self.zero.scaler_state = state.updates, state.loss_scaler
        if self.part.network.memory:
            self.part.network.memory.length = state.remembered

    def load_pretrained(self, source: Source, tokenizer: Tokenizer) -> None:
        fill_grown(source, self.boxes(replicas=True)["weights"], tokenizer)
        self.zero.publish_master()
        self.passes.update_copies()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
