"""Mamba (Gu and Dao, 2023): a gated, selective state-space mixer."""

import math

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context


class Mamba(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        channels, size, rank = config.mixer_channels, config.state_size, config.step_features
        self.up = nn.Linear(config.width, channels, config.has_bias("qkv"))
        self.gate = nn.Linear(config.width, channels, config.has_bias("qkv"))
        self.taps = nn.Parameter(torch.empty(channels, config.conv_size))
        self.taps_bias = nn.Parameter(torch.empty(channels))
        self.select = nn.Linear(channels, rank + 2 * size, bias=False)
        # Where what some channels select becomes what all do.
        self.widen = nn.Identity()
        self.step_norm, self.b_norm, self.c_norm = (
            nn.RMSNorm(features, config.norm_eps) if config.qk_norm else nn.Identity()
            for features in (rank, size, size)
        )
        self.step = nn.Linear(rank, channels)
        steps = torch.linspace(math.log(0.001), math.log(0.1), channels, device="cpu").exp()
        self.step.bias = nn.Parameter(steps.expm1().log())
        self.decay = nn.Parameter(torch.arange(1.0, size + 1, device="cpu").log().repeat(channels, 1))
        self.skip = nn.Parameter(torch.empty(channels))
        self.out = nn.Linear(channels, config.width, config.has_bias("out"))

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        raise NotImplementedError
