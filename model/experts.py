"""A mixture of gated feed-forwards that drops no token."""

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context


class Experts(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        count, width, hidden = config.experts, config.width, config.ffn_width
        self.router = nn.Linear(width, count, bias=False)
        self.gate, self.up = (nn.Parameter(torch.empty(count, hidden, width)) for _ in range(2))
        self.down = nn.Parameter(torch.empty(count, width, hidden))
        self.load = nn.Buffer(torch.zeros(count, dtype=torch.long, device="cpu"), persistent=False)
        """How many tokens each expert has taken in training, since this was last emptied."""
        self.pressure = nn.Buffer(torch.zeros(count, device="cpu"), persistent=False)
        """Added to the gradient of each token's probability of each expert."""

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        raise NotImplementedError
