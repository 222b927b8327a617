"""What layers hand each other, and the small parts that all kinds of layer are made of."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig


class State(NamedTuple):
    hidden_BTD: Tensor
    source_BSD: Tensor | None = None
    """The first of two stacks works on this and passes the other on; the second does the opposite."""


def norm(config: ModelConfig, width: int | None = None) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(width or config.width, config.norm_eps)


def final_norm(config: ModelConfig) -> nn.Module:
    return nn.Identity() if config.norm_place == "post" else norm(config)


def _relu(x: Tensor) -> Tensor:
    # Compiled for a CPU, F.relu saves a mask of booleans, which takes half as long as the matrix products.
    return (x + x.abs()) * 0.5 if x.is_cpu and torch.compiler.is_compiling() else F.relu(x)


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS = {
    "swiglu": F.silu,
    "geglu": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu": _relu,
    "tanh": torch.tanh,
}
