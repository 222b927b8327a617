"""A task turns rows into a batch of fixed shape, and a head's reading into a summed loss and a count.

This one predicts tokens: the next, a target's, an answer's, or those that noise hid. The others build on it.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..checkpoint.source import Source
from ..configs import Config
from ..data import UNSCORED, Corpus, Rows
from ..model import Batch, Head, Network
from ..model.heads import Objective
from ..parallel.mesh import Axis
from ..parallel.passes import Passes
from .machine import Machine


class Task:
    figures: tuple[str, ...] = ()
    """The means that it tallies besides the loss."""
    objective: Objective | None = None
    """If None, the head's own cross-entropy."""
    steady = True
    """Whether a loss that stays far above its best means that the run has diverged."""
    whole_batches = False
    """Whether it is evaluated in batches of the size that it trains on."""

    def __init__(self, config: Config, corpus: Corpus, machine: Machine, start: Source | None) -> None:
        """`start` is `model.pretrained`, if the run keeps it."""
        self.config, self.corpus, self.machine, self.mesh, self.start = config, corpus, machine, machine.mesh, start
        self._tallies = torch.zeros(len(self.figures), 2, dtype=torch.float64, device=self.mesh.device)

    def equip(self, network: Network) -> None:
        if head := getattr(network, "head", None):
            head.objective = self.objective
            if isinstance(head, Head):
                head.sparse = self.corpus.kind == "chats" or self.config.data.noise == "masks"

    def batch(self, rows: Rows, size: int) -> Batch:
        """`size` rows in host memory, the last ones unscored padding, so that all ranks work in step."""
        data, model = self.config.data, self.config.model
        if data.mask_documents and rows.segments is None and self.corpus.kind == "text" and not model.translates:
            # The end-of-document token is the first input of the next document.
            rows = rows._replace(segments=1 + np.cumsum(rows.inputs == self.corpus.eos_id, 1, np.int32))
        if model.image_size:
            patches = np.zeros((len(rows.inputs), model.image_tokens()), np.int64)
            rows = rows._replace(sources=patches) if model.reads_text else rows._replace(inputs=patches)

        def padded(array: np.ndarray | None, value: int = 0) -> Tensor | None:
            if array is None:
                return None
            padding = [(0, size - len(array)), *[(0, 0)] * (array.ndim - 1)]
            tensor = torch.from_numpy(np.pad(array, padding, constant_values=value))
            return tensor.pin_memory() if self.mesh.device.type == "cuda" else tensor

        others = rows.segments, rows.sources, rows.source_segments, np.arange(size), rows.images, rows.keys
        return Batch._make([padded(rows.inputs), padded(rows.targets, UNSCORED), *map(padded, others), None])

    def prepare(self, batch: Batch, passes: Passes) -> Batch:
        """On the device, and with whatever a pass without gradients must find out first."""
        return Batch._make(None if field is None else field.to(self.mesh.device, non_blocking=True) for field in batch)

    def updates(self, batch: Batch, passes: Passes) -> Iterator[Batch]:
        """What each of a step's updates trains on."""
        yield self.prepare(batch, passes)

    def count(self, batch: Batch) -> Tensor:
        """What the summed loss is divided by."""
        assert batch.targets_BT is not None
        return (batch.targets_BT != UNSCORED).sum()

    def evaluate(self, batch: Batch, passes: Passes) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss, its count, and the tokens that were read."""
        batch = self.prepare(batch, passes)
        return passes.evaluate(batch), self.count(batch), batch.real_BT.sum()

    def read(
        self, passes: Passes, batch: Batch, like: Tensor, convert: Objective = lambda reading, _: reading
    ) -> Tensor:
        """The head's reading of a batch, without gradients, on every stage. `like` has its shape and type."""
        parts, head = [], getattr(passes.part.network, "head", None)

        def collect(reading: Tensor, micro_batch: Batch) -> Tensor:
            parts.append(convert(reading, micro_batch))
            return torch.zeros((), device=self.mesh.device)

        if head:
            head.objective = collect
        with torch.no_grad():
            passes.evaluate(batch)
        if head:
            head.objective = self.objective
        whole = torch.cat(parts) if parts else torch.zeros_like(like)
        dist.all_reduce(whole, group=self.mesh.pipeline.group)
        return whole

    def tally(self, name: str, total: Tensor, count: Tensor | int) -> None:
        sums = self._tallies[self.figures.index(name)]
        sums[0] += total.detach()
        sums[1] += count

    def means(self) -> dict[str, float]:
        """Of what all ranks have tallied since the last call. It makes no difference if several tally the same."""
        if not self.figures:
            return {}
        dist.all_reduce(self._tallies, group=self.mesh.world.group)
        sums, self._tallies = self._tallies.tolist(), torch.zeros_like(self._tallies)
        return {name: total / count for name, (total, count) in zip(self.figures, sums, strict=True) if count}


def share(rows: range, data: Axis) -> range:
    """A data rank's rows: an even, contiguous part, which may be empty."""
    return rows[len(rows) * data.rank // data.size : len(rows) * (data.rank + 1) // data.size]
