"""RWKV-4 (Peng et al., 2023): its mixer and its feed-forward."""

import math

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context
from .dropout import Dropout
from .parts import ACTIVATIONS
from .scan import HUGE, look_back, recall, scan, segment_starts


class TimeMix(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        width, channels = config.width, config.mixer_channels
        depth, index_C = layer / max(1, config.blocks - 1), torch.arange(channels, device="cpu")
        mix_D = _initial_mix(config, layer)
        self.mix_k, self.mix_v, self.mix_r = map(nn.Parameter, (mix_D, mix_D + 0.3 * depth, mix_D.sqrt()))
        self.decay = nn.Parameter(8 * (index_C / max(1, channels - 1)) ** (0.7 + 1.3 * depth) - 5)
        self.bonus = nn.Parameter(0.5 * ((index_C + 1) % 3 - 1) + math.log(0.3))
        self.k, self.v, self.r = (nn.Linear(width, channels, bias=False) for _ in range(3))
        self.out = nn.Linear(channels, width, bias=False)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        """Token t averages the values: its own by exp(bonus + k_t), and each earlier by exp(k_s - (t - 1 - s) w)."""
        sizes = [x_BTD.shape[-1], len(self.decay), 2 * len(self.decay)]
        last_BD, peak_BC, sums = recall(self, context, x_BTD, sum(sizes)).split(sizes, 1)
        (previous_BTD,), last_B1D = look_back(x_BTD, last_BD[:, None], context)
        k_BTC, v_BTC = self.k(previous_BTD.lerp(x_BTD, self.mix_k)), self.v(previous_BTD.lerp(x_BTD, self.mix_v))
        k_BTC, sums_B2C, starts = k_BTC.float(), sums.unflatten(1, (2, -1)), segment_starts(context)
        w_BTC = self.decay.float().exp().expand(1, *k_BTC.shape[1:])
        w_BTC = w_BTC if starts is None else w_BTC.masked_fill(starts, HUGE)

        # The sums of weighted values and of weights are in units of their largest weight, exp(peak).
        peaks = scan(-w_BTC, k_BTC, peak_BC.masked_fill(sums_B2C[:, 1] == 0, -HUGE), peaks=True)
        before_BTC, after_BTC = peaks[:, :-1], peaks[:, 1:]
        kept_BTC, new_BTC = (before_BTC - after_BTC - w_BTC).exp(), (k_BTC - after_BTC).exp()
        sums = scan(kept_BTC[:, :, None], torch.stack([new_BTC * v_BTC, new_BTC], 2), sums_B2C)
        if context.cache:
            context.cache.states[self] = torch.cat([last_B1D[:, 0], peaks[:, -1], sums[:, -1].flatten(1)], 1)

        # The logarithm of the past's unit over the token's own weight.
        lead_BTC = before_BTC - k_BTC - self.bonus
        past_BTC = (lead_BTC if starts is None else lead_BTC.masked_fill(starts, -HUGE)).sigmoid()
        values_BTC, weights_BTC = sums[:, :-1].unbind(2)
        y_BTC = v_BTC.float().lerp(values_BTC, past_BTC) / (1 + past_BTC * (weights_BTC - 1))
        return self.out(self.r(previous_BTD.lerp(x_BTD, self.mix_r)).sigmoid() * y_BTC.to(x_BTD.dtype))


class ChannelMix(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.mix_k, self.mix_r = (nn.Parameter(_initial_mix(config, layer)) for _ in range(2))
        self.up = nn.Linear(config.width, config.ffn_width, bias=False)
        self.r = nn.Linear(config.width, config.width, bias=False)
        self.down = nn.Linear(config.ffn_width, config.width, bias=False)
        self.dropout = Dropout(config.ffn_dropout)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        (previous_BTD,), last_B1D = look_back(x_BTD, recall(self, context, x_BTD, 1, x_BTD.shape[-1]), context)
        if context.cache:
            context.cache.states[self] = last_B1D.clone()
        hidden_BTF = ACTIVATIONS["relu"](self.up(previous_BTD.lerp(x_BTD, self.mix_k)))
        return self.r(previous_BTD.lerp(x_BTD, self.mix_r)).sigmoid() * self.down(self.dropout(hidden_BTF * hidden_BTF))


def _initial_mix(config: ModelConfig, layer: int) -> Tensor:
    """The share of a token itself against the one before it, which grows with the feature and with depth."""
    return (torch.arange(config.width, device="cpu") / config.width) ** (1 - layer / config.blocks)
