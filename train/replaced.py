"""ELECTRA's task (Clark et al., 2020): a generator fills in masked tokens, and the model tells which it changed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model import Batch
from ..model.init import uniform
from ..parallel.passes import Passes
from .task import Task

_DETECTION_WEIGHT = 50


class Replaced(Task):
    """The loss is the generator's mean over masked tokens plus 50 times the discriminator's over all."""

    figures = "accuracy", "generator_loss"

    def prepare(self, batch: Batch, passes: Passes) -> Batch:
        batch = super().prepare(batch, passes)
        assert batch.targets_BT is not None
        batch = batch._replace(sources_BS=batch.inputs_BT, source_segments_BS=batch.segments_BT)
        masked_BT, real_BT = batch.targets_BT >= 0, batch.real_BT  # pyright: ignore[reportOptionalOperand]
        written_BT = self.read(passes, batch, batch.inputs_BT, _sample)
        weights_BT = real_BT * (_DETECTION_WEIGHT * masked_BT.sum(1) / real_BT.sum(1).clamp_min(1))[:, None]
        notes_BTK = torch.stack([masked_BT & (written_BT != batch.targets_BT), weights_BT], 2)
        return batch._replace(inputs_BT=written_BT, notes_BTK=notes_BTK)

    def objective(self, reading: tuple[Tensor, Tensor], batch: Batch) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        assert batch.notes_BTK is not None
        (generator_loss, logits_BT), (replaced_BT, weights_BT) = reading, batch.notes_BTK.unbind(2)
        self.tally("accuracy", (((logits_BT > 0) == replaced_BT) & (weights_BT > 0)).sum(), (weights_BT > 0).sum())
        self.tally("generator_loss", generator_loss, self.count(batch))
        return generator_loss + F.binary_cross_entropy_with_logits(logits_BT, replaced_BT, weights_BT, reduction="sum")


def _sample(logits_NV: Tensor, batch: Batch) -> Tensor:
    """The inputs, with a draw at each target that depends only on the row's key and the place in it."""
    assert batch.targets_BT is not None and batch.keys_B is not None
    rows_N, places_N = (batch.targets_BT >= 0).nonzero().T
    cumulative_NV = logits_NV.float().softmax(1).cumsum(1)
    draws_N1 = uniform(batch.keys_B[rows_N], places_N.clone())[:, None] * cumulative_NV[:, -1:]
    ids_N = torch.searchsorted(cumulative_NV, draws_N1)[:, 0].clamp_max(logits_NV.shape[1] - 1)
    return batch.inputs_BT.index_put((rows_N, places_N), ids_N)
