"""Even out the experts' load with the loss of Fedus et al. (2021): weight x experts x sum of load x mean probability.

The load is that of the whole batch of the step before. So it needs no pass of its own, and depends on no layout.
"""

import torch
import torch.distributed as dist

from ..configs import Config
from ..model import Block, Network
from ..model.experts import Experts
from ..parallel.mesh import Mesh


class Balance:
    def __init__(self, config: Config, network: Network, mesh: Mesh) -> None:
        model, self._mesh, self._weight = config.model, mesh, config.train.balance
        layers = [block + 1 for block in range(model.blocks) if model.at(block).experts]
        self._names, self._experts = list(map(network.layer_name, layers)), model.experts
        blocks = {
            row: block for row, layer in enumerate(layers) if isinstance(block := network.layers.get(layer), Block)
        }
        self._own = {row: block.ffn for row, block in blocks.items() if isinstance(block.ffn, Experts)}
        self.shares: dict[str, list[float]] = {}
        """By block, the share of its tokens that each expert took."""

    def press(self, scale: float, tokens: torch.Tensor) -> None:
        """Call before the passes over this many `tokens`, whose gradients are multiplied by `scale`."""
        for row, experts in self._own.items():
            shares_E = torch.tensor(self.shares.get(self._names[row], [0] * self._experts), device=self._mesh.device)
            # Every tensor rank routes all tokens, and their gradients are summed.
            experts.pressure.copy_(shares_E * (self._weight * self._experts * scale / self._mesh.tensor.size) / tokens)
            experts.load.zero_()

    def measure(self) -> None:
        if not self._names:
            return
        loads = torch.zeros(len(self._names), self._experts, dtype=torch.float64, device=self._mesh.device)
        for row, experts in self._own.items():
            loads[row] = experts.load
        dist.all_reduce(loads, group=self._mesh.world.group)
        self.shares = dict(zip(self._names, (loads / loads.sum(1, keepdim=True)).tolist(), strict=True))
