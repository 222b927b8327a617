"""Mamba (Gu and Dao, 2023): a gated, selective state-space mixer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context
from .scan import HUGE, look_back, recall, segment_starts
from .selective import selective_scan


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
        (channels, size), taps_KC = self.decay.shape, self.taps.T.float().contiguous()
        # The state of the scan, then the convolution's last inputs.
        state = recall(self, context, x_BTD, size + len(taps_KC) - 1, channels)
        up_BTC = self.up(x_BTD)
        earlier, past_BKC = look_back(up_BTC, state[:, size:], context)
        u_BTC = self.taps_bias.float()
        for x_BTC, tap_C in zip([*earlier, up_BTC], taps_KC, strict=True):
            u_BTC = u_BTC.addcmul(x_BTC, tap_C)
        u_BTC = F.silu(u_BTC)

        selected = self.widen(self.select(u_BTC.to(x_BTD.dtype)))
        step_BTR, b_BTS, c_BTS = selected.split([selected.shape[-1] - 2 * size, size, size], -1)
        step_BTC = F.softplus(self.step(self.step_norm(step_BTR)).float())
        starts = segment_starts(context)
        y_BTC, h_BSC = selective_scan(
            step_BTC if starts is None else step_BTC.masked_fill(starts, HUGE),
            step_BTC * u_BTC,
            self.b_norm(b_BTS).float(),
            self.c_norm(c_BTS).float(),
            -self.decay.T.float().contiguous().exp(),
            state[:, :size] if context.cache else None,
        )
        if context.cache:
            context.cache.states[self] = torch.cat([h_BSC, past_BKC], 1)
        return self.out((y_BTC.addcmul(u_BTC, self.skip) * F.silu(self.gate(x_BTD))).to(x_BTD.dtype))
