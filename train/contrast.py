"""CLIP's task (Radford et al., 2021): match each image with its caption, among all of the whole batch.

The loss's gradient by every embedding is found first, so micro-batches can then go back one by one (Gao et al., 2021).
"""

import torch
import torch.distributed as dist
from torch import Tensor

from ..model import Batch
from ..model.objectives import contrastive_loss
from ..parallel.passes import Passes
from .task import Task


class Contrast(Task):
    figures, whole_batches = ("accuracy",), True

    def prepare(self, batch: Batch, passes: Passes) -> Batch:
        batch, layout, model = super().prepare(batch, passes), passes.layout, self.config.model
        if layout.micro_batches == layout.pipeline == 1:
            return batch
        like = torch.empty(len(batch.inputs_BT), 2, model.joint_width or model.width, device=self.mesh.device)
        return batch._replace(notes_BTK=self._notes(self.read(passes, batch, like), batch))

    def objective(self, pairs_B2P: Tensor, batch: Batch) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        notes = self._notes(pairs_B2P.detach(), batch) if batch.notes_BTK is None else batch.notes_BTK
        slope = (pairs_B2P * notes[..., :-1]).sum()
        return notes[..., -1].sum() + (slope - slope.detach())

    def _notes(self, pairs_B2P: Tensor, batch: Batch) -> Tensor:
        """(B, 2, P + 1): the gradient by each of this rank's embeddings, and in the last column its rows' loss."""
        data = self.mesh.data
        counts = torch.zeros(data.size, dtype=torch.long, device=self.mesh.device)
        counts[data.rank] = self.count(batch)
        dist.all_reduce(counts, group=data.group)
        sizes = counts.tolist()
        own = slice(sum(sizes[: data.rank]), sum(sizes[: data.rank + 1]))
        pairs_N2P = pairs_B2P.new_zeros(sum(sizes), *pairs_B2P.shape[1:])
        pairs_N2P[own] = pairs_B2P[: sizes[data.rank]]
        dist.all_reduce(pairs_N2P, group=data.group)

        with torch.enable_grad():
            loss, matched = contrastive_loss(pairs_N2P.requires_grad_(), own)
            gradient_N2P = torch.autograd.grad(loss, pairs_N2P)[0].contiguous()
        dist.all_reduce(gradient_N2P, group=data.group)
        self.tally("accuracy", matched, sizes[data.rank])
        notes = pairs_B2P.new_zeros(len(pairs_B2P), 2, pairs_B2P.shape[2] + 1)
        notes[: sizes[data.rank], :, :-1], notes[0, 0, -1] = gradient_N2P[own], loss.detach()
        return notes
