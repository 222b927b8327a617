"""The causal language-modelling task: rows of tokens to a batch of fixed shape."""

import numpy as np
import torch

from ..configs import Config
from ..data import UNSCORED, Rows
from ..model import Batch
from ..parallel.mesh import Axis


class CausalTask:
    def __init__(self, config: Config, eos_id: int, device: torch.device) -> None:
        self._mask_documents, self._eos_id, self._device = config.data.mask_documents, eos_id, device

    def batch(self, rows: Rows, size: int) -> Batch:
        """`size` rows in host memory, the last ones unscored padding, so that all ranks work in step."""
        padding = ((0, size - len(rows.inputs)), (0, 0))
        inputs = np.pad(rows.inputs, padding)
        targets = np.pad(rows.targets, padding, constant_values=UNSCORED)
        # The end-of-document token is the first input of the next document.
        segments = [np.cumsum(inputs == self._eos_id, 1, np.int32)] if self._mask_documents else []
        tensors = map(torch.from_numpy, (inputs, targets, *segments))
        return Batch(*(tensor.pin_memory() if self._device.type == "cuda" else tensor for tensor in tensors))

    def to_device(self, batch: Batch) -> tuple[Batch, torch.Tensor]:
        """The batch, and its count of scored tokens."""
        batch = Batch._make(None if field is None else field.to(self._device, non_blocking=True) for field in batch)
        assert batch.targets_BT is not None
        return batch, (batch.targets_BT != UNSCORED).sum()


def share(rows: range, data: Axis) -> range:
    """A data rank's rows: an even, contiguous part, which may be empty."""
    return rows[len(rows) * data.rank // data.size : len(rows) * (data.rank + 1) // data.size]
