"""A mixture of gated feed-forwards that drops no token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Context
from .dropout import Dropout
from .grouped import grouped_linear
from .parts import ACTIVATIONS

# Groups are padded to a multiple of this. A GPU's kernels need aligned groups that are not empty, and a CPU
# generates code for each new size.
_MULTIPLE = 16


class Experts(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        count, width, hidden = config.experts, config.width, config.ffn_width
        self.active, self.normalize = config.active_experts, config.normalize_experts
        self.activation, self.dropout = ACTIVATIONS[config.ffn], Dropout(config.ffn_dropout)
        self.router = nn.Linear(width, count, bias=False)
        self.gate, self.up = (nn.Parameter(torch.empty(count, hidden, width)) for _ in range(2))
        self.down = nn.Parameter(torch.empty(count, width, hidden))
        self.load = nn.Buffer(torch.zeros(count, dtype=torch.long, device="cpu"), persistent=False)
        """How many tokens each expert has taken in training, since this was last emptied."""
        self.pressure = nn.Buffer(torch.zeros(count, device="cpu"), persistent=False)
        """Added to the gradient of each token's probability of each expert."""

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        x_ND = x_BTD.flatten(0, 1)
        weights_NK, chosen_NK = self._route(x_ND, context)
        pairs = chosen_NK.numel()
        # The few tokens of generation are not padded, so that idle experts' weights are not even read.
        padded = torch.is_grad_enabled() or pairs > _MULTIPLE * len(self.gate)
        order_M, places_M, ends_E = _sort(chosen_NK.flatten(), len(self.gate), _MULTIPLE * padded)
        x_MD = F.pad(x_ND[:, None].expand(-1, self.active, -1).flatten(0, 1), (0, 0, 0, len(order_M) - pairs))
        x_MD = _Permute.apply(x_MD, order_M, places_M)
        hidden_MF = self.activation(grouped_linear(x_MD, self.gate, ends_E)) * grouped_linear(x_MD, self.up, ends_E)
        y_MD = _Permute.apply(grouped_linear(self.dropout(hidden_MF), self.down, ends_E), places_M, order_M)
        y_NKD = y_MD[:pairs].unflatten(0, chosen_NK.shape)
        return (y_NKD * weights_NK[..., None].to(x_BTD.dtype)).sum(1).view(x_BTD.shape)

    def _route(self, x_ND: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The weights and numbers of each token's K experts."""
        probabilities_NE = self.router(x_ND).float().softmax(-1)
        chosen_NK = probabilities_NE.detach().topk(self.active).indices
        if self.training and torch.is_grad_enabled():
            real_N1 = context.batch.real_BT.reshape(-1, 1)
            self.load.index_add_(0, chosen_NK.flatten(), real_N1.expand_as(chosen_NK).flatten().long())
            probabilities_NE = _AddGradient.apply(probabilities_NE, real_N1 * self.pressure.float())
        weights_NK = probabilities_NE.gather(1, chosen_NK)
        return weights_NK / weights_NK.sum(-1, keepdim=True) if self.normalize else weights_NK, chosen_NK


def _sort(experts_P: Tensor, count: int, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order by expert of these pairs and of the padding after them, its inverse, and where each group ends.

    No shape depends on the routing: the last expert takes the padding that the others do not need.
    """
    index_E = torch.arange(count, device=experts_P.device)
    if multiple:
        sizes_E = torch.zeros_like(index_E).index_add(0, experts_P, torch.ones_like(experts_P))
        needed_E = (multiple - sizes_E % multiple).cumsum(0)
        padding = torch.arange(count * multiple + -len(experts_P) % multiple, device=experts_P.device)
        experts_P = torch.cat([experts_P, (padding[:, None] >= needed_E[:-1]).sum(1)])
    sorted_M, order_M = experts_P.sort(stable=True)
    places_M = torch.empty_like(order_M).scatter(0, order_M, torch.arange(len(order_M), device=order_M.device))
    return order_M, places_M, torch.searchsorted(sorted_M, index_E, right=True, out_int32=True)


class _Permute(torch.autograd.Function):
    """Reorders rows. Its gradient is a gather too, which needs no atomic sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].index_select(0, *ctx.saved_tensors), None, None


class _AddGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, extra: Tensor) -> Tensor:
        ctx.save_for_backward(extra)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] + ctx.saved_tensors[0], None
