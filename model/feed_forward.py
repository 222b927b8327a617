"""The dense feed-forward, gated or not."""

from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.model import GATED
from .context import Context
from .dropout import Dropout
from .parts import ACTIVATIONS


class FeedForward(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.activation, bias = ACTIVATIONS[config.ffn], config.has_bias("ffn")
        self.dropout = Dropout(config.ffn_dropout)
        self.gate = nn.Linear(config.width, config.ffn_width, bias) if config.ffn in GATED else None
        self.up = nn.Linear(config.width, config.ffn_width, bias)
        self.down = nn.Linear(config.ffn_width, config.width, bias)

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        up_BTF = self.up(x_BTD)
        hidden_BTF = self.activation(up_BTF) if self.gate is None else self.activation(self.gate(x_BTD)) * up_BTF
        return self.down(self.dropout(hidden_BTF))
