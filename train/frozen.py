"""The frozen weights of a rank, which no optimizer holds, as boxes for checkpoints."""

import torch

from ..checkpoint.boxes import Box, boxes_of
from ..configs.arithmetic import slice_size
from ..parallel.mesh import Mesh
from ..parallel.part import Part
from ..parallel.zero import Zero


class Frozen:
    """The data ranks share out an fp32 copy in host memory, so that a 16-bit run saves them as it found them."""

    def __init__(self, part: Part, zero: Zero, mesh: Mesh, saved: bool) -> None:
        self._live: list[Box] = []
        self._saved: list[Box] = []
        for shard, weight in part.frozen.items():
            flat, start = zero.held(weight)
            self._live += boxes_of(shard, flat[: max(0, shard.shape.numel() - start)], start)
            owned = part.network.layer_of(shard.name) in part.network.layers
            if saved and owned and (shard.dim is not None or mesh.tensor.rank == 0):
                size = slice_size(shard.shape.numel(), mesh.data.size)
                first = size * mesh.data.rank
                share = flat[first - start :][: max(0, min(size, shard.shape.numel() - first))]
                self._saved += boxes_of(shard, share.to("cpu", torch.float32), first)

    def boxes(self, replicas: bool) -> list[Box]:
        """Without `replicas`, no two ranks have the same."""
        return self._saved + self._live if replicas else self._saved
