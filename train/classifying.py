"""The tasks of a head of classes: a record's label, each word's tag, and a reward that ranks two answers."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..data import UNSCORED, Rows
from ..model import Batch
from ..model.objectives import preference_loss
from .task import Task


class Classifying(Task):
    figures = ("accuracy",)

    def batch(self, rows: Rows, size: int) -> Batch:
        if self.config.model.causal and self.config.model.head == "labels":
            # Only a decoder's last token has seen the whole text.
            rows = _at_ends(rows, rows.targets[rows.targets != UNSCORED])
        return super().batch(rows, size)

    def objective(self, logits_NC: Tensor, batch: Batch) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        assert batch.targets_BT is not None
        labels_N = batch.targets_BT[batch.targets_BT != UNSCORED]
        self.tally("accuracy", (logits_NC.argmax(1) == labels_N).sum(), len(labels_N))
        smoothing = self.config.train.label_smoothing * logits_NC.requires_grad
        return F.cross_entropy(logits_NC, labels_N, reduction="sum", label_smoothing=smoothing)


class Rewarding(Task):
    """Each rejected answer follows its chosen one in the row."""

    figures = "accuracy", "margin"

    def batch(self, rows: Rows, size: int) -> Batch:
        return super().batch(_at_ends(rows, 0), size)

    def count(self, batch: Batch) -> Tensor:
        return super().count(batch) // 2

    def objective(self, rewards_N1: Tensor, batch: Batch) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        return rank_pairs(self, rewards_N1[0::2, 0] - rewards_N1[1::2, 0])


def rank_pairs(task: Task, margins_N: Tensor) -> Tensor:
    """A tie counts as half right."""
    task.tally("accuracy", (margins_N.sign() + 1).sum() / 2, len(margins_N))
    task.tally("margin", margins_N.sum(), len(margins_N))
    return preference_loss(margins_N)


def _at_ends(rows: Rows, values: np.ndarray | int) -> Rows:
    """With no targets but these, at the last token of each segment."""
    assert rows.segments is not None
    targets = np.full_like(rows.targets, UNSCORED)
    targets[(rows.segments > 0) & (np.diff(rows.segments, append=0) != 0)] = values
    return rows._replace(targets=targets)
