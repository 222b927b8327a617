"""Direct preference optimisation (Rafailov et al., 2023)."""

import torch
from torch import Tensor

from ..model import Batch
from ..parallel.passes import Passes
from .classifying import rank_pairs
from .reference import Anchored


class Dpo(Anchored):
    """Segments 2k - 1 and 2k of a row are a chosen answer and the rejected one."""

    figures = "accuracy", "margin", "chosen_reward"

    def prepare(self, batch: Batch, passes: Passes) -> Batch:
        batch = super().prepare(batch, passes)
        return batch._replace(notes_BTK=self.reference(passes, batch))

    def count(self, batch: Batch) -> Tensor:
        assert batch.segments_BT is not None
        return batch.segments_BT.amax(1).sum() // 2

    def objective(self, reading_BT1: Tensor, batch: Batch) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        assert batch.segments_BT is not None and batch.notes_BTK is not None
        segments_BT, log_ratios_BT = batch.segments_BT, (reading_BT1 - batch.notes_BTK)[..., 0]
        sums = log_ratios_BT.new_zeros(len(segments_BT), segments_BT.shape[1] + 1).scatter_add(
            1, segments_BT, log_ratios_BT
        )
        present = torch.arange(segments_BT.shape[1], device=sums.device) < segments_BT.amax(1, keepdim=True)
        chosen_N, rejected_N = self.config.rlhf.beta * sums[:, 1:][present].view(-1, 2).T
        self.tally("chosen_reward", chosen_N.sum(), len(chosen_N))
        return rank_pairs(self, chosen_N - rejected_N)
