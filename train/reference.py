"""The tasks that hold a policy near the model that it started from."""

from functools import cached_property

import torch
from torch import Tensor

from ..checkpoint.weights import load_weights
from ..model import Batch
from ..model.adapters import switch_adapters
from ..parallel.part import build_part
from ..parallel.passes import Passes, make_passes
from .task import Task


class Anchored(Task):
    def reference(self, passes: Passes, batch: Batch) -> Tensor:
        """(B, T, 1): the starting model's log-probabilities. Under LoRA, that is the policy without its adapters."""
        like, network = torch.empty(*batch.inputs_BT.shape, 1, device=self.mesh.device), passes.part.network
        if not self.config.lora.rank:
            return self.read(self._copy, batch, like)
        training = network.training
        switch_adapters(network.eval(), False)
        reading = self.read(passes, batch, like)
        switch_adapters(network.train(training), True)
        return reading[..., :1]

    @cached_property
    def _copy(self) -> Passes:
        """Split over tensor and pipeline ranks as the policy is."""
        assert self.start
        (mesh, layout, dtype, *_), config = self.machine, self.config.replace({"rlhf.method": None})
        layers = layout.layers(mesh.pipeline.rank)
        part = build_part(config, mesh.device, dtype, layers=layers, tensor=mesh.tensor, fresh=False)
        load_weights(self.start, part)
        part.network.eval()
        return make_passes(part, layout, mesh, config, dtype)
