"""Swin (Liu et al., 2021): attention within shifted windows of an image's patches, and the merging of patches."""

import math

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .attention import Attention
from .context import Context
from .parts import norm


class WindowAttention(Attention):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        assert config.patch_window
        self.grid, reach = config.grid(layer), config.patch_window - 1
        self.side = min(config.patch_window, self.grid)
        stage_began = max((count for count in config.merges if count <= layer), default=0)
        self.shift = self.side // 2 * ((layer - stage_began) % 2) * (self.side < self.grid)
        self.distance_bias = nn.Parameter(torch.empty((2 * reach + 1) ** 2, config.heads))

        line = torch.arange(self.side, device="cpu")
        apart = line[:, None] - line + reach
        buckets = (apart[:, None, :, None] * (2 * reach + 1) + apart[:, None]).view(self.side**2, -1)
        # The shift wraps patches round the image's edges, and they must not see their new neighbours.
        wrapped = (torch.arange(self.grid, device="cpu") >= self.grid - self.shift).long()
        regions_WT = self._windows((2 * wrapped[:, None] + wrapped)[None, ..., None])[..., 0]
        self.buckets_TS = nn.Buffer(buckets, persistent=False)
        self.hidden_W1TS = nn.Buffer((regions_WT[..., None] != regions_WT[:, None])[:, None], persistent=False)

    def forward(self, x_BTD: Tensor, context: Context, source_BSD: Tensor | None = None) -> Tensor:
        rows, across, mask = len(x_BTD), self.grid // self.side, None
        x_BYXD = x_BTD.unflatten(1, (self.grid, self.grid))
        if self.shift:
            x_BYXD = x_BYXD.roll((-self.shift, -self.shift), (1, 2))
            mask = (
                x_BTD.new_zeros(self.hidden_W1TS.shape).masked_fill_(self.hidden_W1TS, -torch.inf).repeat(rows, 1, 1, 1)
            )
        y = super().forward(self._windows(x_BYXD), context._replace(mask=mask, buckets_TS=self.buckets_TS))
        y_BYXD = y.view(rows, across, across, self.side, self.side, -1).transpose(2, 3).reshape(x_BYXD.shape)
        return (y_BYXD.roll((self.shift, self.shift), (1, 2)) if self.shift else y_BYXD).flatten(1, 2)

    def _windows(self, x_BYXD: Tensor) -> Tensor:
        """Each window as a sequence of its own."""
        x = x_BYXD.unflatten(2, (-1, self.side)).unflatten(1, (-1, self.side))
        return x.transpose(2, 3).reshape(-1, self.side**2, x_BYXD.shape[-1])


class Merge(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm, self.reduce = norm(config, 4 * config.width), nn.Linear(4 * config.width, 2 * config.width, False)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        rows, length, width = x_BTD.shape
        half = math.isqrt(length) // 2
        # The four patches go down their left column first.
        x = x_BTD.view(rows, half, 2, half, 2, width).permute(0, 1, 3, 4, 2, 5)
        return self.reduce(self.norm(x.reshape(rows, half * half, 4 * width)))
