"""Dropout. A CPU draws its random numbers one by one, so there the mask is a hash of two of them and the index."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    first, second = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32)
    z = torch.arange(x.numel(), dtype=torch.int32).view(x.shape) + first
    z = ((z ^ (z >> 16)) * 0x21F0AAAD) ^ second
    z = (z ^ (z >> 15)) * 0x735A2D97
    return x * (z >= int((rate - 0.5) * 2**32)).to(x.dtype) * (1 / (1 - rate))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p * self.training)
