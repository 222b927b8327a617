"""The dense feed-forward, gated or not."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context

_ACTIVATIONS = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class FeedForward(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.ffn]
        self.gate = nn.Linear(config.width, config.ffn_width, config.bias) if config.ffn == "swiglu" else None
        self.up = nn.Linear(config.width, config.ffn_width, config.bias)
        self.down = nn.Linear(config.ffn_width, config.width, config.bias)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x_BTD)))
        return self.down(self.activation(self.gate(x_BTD)) * self.up(x_BTD))
