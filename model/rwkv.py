"""RWKV-4 (Peng et al., 2023): its mixer and its feed-forward."""

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context


class TimeMix(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        width, channels = config.width, config.mixer_channels
        self.mix_k, self.mix_v, self.mix_r = (nn.Parameter(torch.empty(width)) for _ in range(3))
        self.decay, self.bonus = (nn.Parameter(torch.empty(channels)) for _ in range(2))
        self.k, self.v, self.r = (nn.Linear(width, channels, bias=False) for _ in range(3))
        self.out = nn.Linear(channels, width, bias=False)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        raise NotImplementedError


class ChannelMix(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.mix_k, self.mix_r = (nn.Parameter(torch.empty(config.width)) for _ in range(2))
        self.up = nn.Linear(config.width, config.ffn_width, bias=False)
        self.r = nn.Linear(config.width, config.width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        raise NotImplementedError
