"""Plug-ins, as a researcher's own package would hold them."""

import os
import time

import torch
from torch import nn

from manyheads.model import Attention


class RunningMean(nn.Module):
    """Declares no split, and has a buffer, a scalar and a three-dimensional weight."""

    def __init__(self, config, layer, gain=1.0, taps=3):
        super().__init__()
        self.convolution = nn.Conv1d(config.width, config.width, taps, padding=taps - 1, groups=config.width)
        self.project = nn.Linear(config.width, config.width)
        self.gain = nn.Parameter(torch.tensor(float(gain)))
        self.register_buffer("signs", torch.randn(config.width).sign())

    def forward(self, x, context):
        x = self.convolution(x.mT)[..., : x.shape[1]].mT * self.signs.to(x.dtype)
        return self.gain * self.project(x.cumsum(1) / (context.positions_T[:, None] + 1))


class SquaredRelu(nn.Module):
    tensor_split = {"up.weight": 0, "up.bias": 0, "down.weight": 1}  # noqa: RUF012
    uses_cache = True

    def __init__(self, config, layer, hidden=48):
        super().__init__()
        self.up, self.down = nn.Linear(config.width, hidden), nn.Linear(hidden, config.width)

    def forward(self, x, context):
        return self.down(self.up(x).relu().square())


class Faulty(Attention):
    """Goes wrong on one rank, from its `after`th training pass on and `times` times."""

    def __init__(self, config, layer, fault, rank=0, after=3, times=10**9):
        super().__init__(config, layer)
        self.fault = fault if int(os.environ.get("RANK", 0)) == rank and layer == 0 else None
        self.passes, self.when = 0, range(after, after + times)

    def forward(self, x, context):
        self.passes += self.training
        y = super().forward(x, context)
        if not (self.fault and self.training and self.passes in self.when):
            return y
        if self.fault == "raise":
            raise RuntimeError("the cable fell out")
        if self.fault == "hang":
            time.sleep(3600)
        return y * torch.nan


def vowels(prompts, answers):
    return [sum(map(answer.count, "aeiou")) - len(prompt) % 2 for prompt, answer in zip(prompts, answers, strict=True)]


def too_few(prompts, answers):
    return [1.0]
