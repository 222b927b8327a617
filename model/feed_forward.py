"""The dense feed-forward, gated or not."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context
from .dropout import Dropout


def _relu(x: Tensor) -> Tensor:
    # Compiled for a CPU, F.relu saves a mask of booleans, which takes half as long as the matrix products.
    return (x + x.abs()) * 0.5 if x.is_cpu and torch.compiler.is_compiling() else F.relu(x)


_ACTIVATIONS = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": _relu,
}


class FeedForward(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.activation, bias = _ACTIVATIONS[config.ffn], config.has_bias("ffn")
        self.dropout = Dropout(config.ffn_dropout)
        self.gate = nn.Linear(config.width, config.ffn_width, bias) if config.ffn == "swiglu" else None
        self.up = nn.Linear(config.width, config.ffn_width, bias)
        self.down = nn.Linear(config.ffn_width, config.width, bias)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        up_BTF = self.up(x_BTD)
        hidden_BTF = self.activation(up_BTF) if self.gate is None else self.activation(self.gate(x_BTD)) * up_BTF
        return self.down(self.dropout(hidden_BTF))
