"""Predicting each next token, of a text or of a pair's target: rows of tokens to a batch of fixed shape."""

import numpy as np
import torch

from ..configs import Config
from ..data import UNSCORED, Rows
from ..model import Batch
from ..parallel.mesh import Axis


class NextTokenTask:
    def __init__(self, config: Config, eos_id: int, device: torch.device) -> None:
        self._mask_documents, self._eos_id, self._device = config.data.mask_documents, eos_id, device

    def batch(self, rows: Rows, size: int) -> Batch:
        """`size` rows in host memory, the last ones unscored padding, so that all ranks work in step."""
        if self._mask_documents and rows.segments is None:
            # The end-of-document token is the first input of the next document.
            rows = rows._replace(segments=np.cumsum(rows.inputs == self._eos_id, 1, np.int32))

        def padded(array: np.ndarray | None, value: int = 0) -> torch.Tensor | None:
            if array is None:
                return None
            tensor = torch.from_numpy(np.pad(array, ((0, size - len(array)), (0, 0)), constant_values=value))
            return tensor.pin_memory() if self._device.type == "cuda" else tensor

        others = map(padded, (rows.segments, rows.sources, rows.source_segments))
        numbers = torch.from_numpy(np.arange(size))
        return Batch(padded(rows.inputs), padded(rows.targets, UNSCORED), *others, numbers)

    def to_device(self, batch: Batch) -> tuple[Batch, torch.Tensor]:
        """The batch, and its count of scored tokens."""
        batch = Batch._make(None if field is None else field.to(self._device, non_blocking=True) for field in batch)
        assert batch.targets_BT is not None
        return batch, (batch.targets_BT != UNSCORED).sum()


def share(rows: range, data: Axis) -> range:
    """A data rank's rows: an even, contiguous part, which may be empty."""
    return rows[len(rows) * data.rank // data.size : len(rows) * (data.rank + 1) // data.size]
