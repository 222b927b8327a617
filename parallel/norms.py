"""Norms by layer of a tensor that is laid out like the partitioned weights, over the whole job."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..model import Network
from .mesh import Mesh
from .partition import Partition

# A CPU sums squares one after another in fp32, which drifts over longer runs than this.
_CPU_RUN = 2**16


class LayerNorms:
    def __init__(self, partition: Partition, network: Network, mesh: Mesh) -> None:
        self._mesh = mesh
        self._names = [network.layer_name(index) for index in range(network.config.blocks + 2)]
        self._spans: list[tuple[int, int]] = []
        self._runs: tuple[list[int], Tensor] | None = None
        uncounted = len(self._names)
        for weight, shard in enumerate(partition.shards):
            # All tensor ranks hold a replicated weight, and it counts once.
            counted = shard.dim is not None or mesh.tensor.rank == 0
            size = partition.offset(weight + 1) - partition.offset(weight)
            self._spans.append((size, network.layer_of(shard.name) if counted else uncounted))
        self._spans.append((partition.size - partition.offset(len(partition.shards)), uncounted))

    def __call__(self, flat: Tensor) -> dict[str, float]:
        return dict(zip(self._names, self.squares(flat).sqrt().tolist(), strict=False))

    def squares(self, flat: Tensor) -> Tensor:
        if self._runs is None:
            longest = _CPU_RUN if flat.device.type == "cpu" else len(flat)
            runs = [(min(longest, size - at), layer) for size, layer in self._spans for at in range(0, size, longest)]
            self._runs = (
                [size for size, _ in runs],
                torch.tensor([layer for _, layer in runs], device=flat.device),
            )
        sizes, layers = self._runs
        norms = torch.stack(torch._foreach_norm(flat.split(sizes))).double()
        squares = norms.new_zeros(len(self._names) + 1).index_add_(0, layers, norms.square()).to(self._mesh.device)
        dist.all_reduce(squares, group=self._mesh.world.group)
        return squares
