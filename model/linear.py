"""Linear attention (Katharopoulos et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Attention
from .context import Context
from .parts import ACTIVATIONS
from .positions import rotate
from .scan import recall, scan, segment_numbers

_CHUNK = 64


class LinearAttention(Attention):
    """y_t = sum_s (q_t . k_s) v_s / sum_s q_t . k_s over s <= t, with elu + 1 of the queries and keys.

    As in RoFormer, RoPE turns only the numerator's features, so that the denominator stays positive.
    """

    def forward(self, x_BTD: Tensor, context: Context, source_BSD: Tensor | None = None) -> Tensor:
        # Sums over a sequence overflow fp16.
        dtype = torch.float32 if x_BTD.dtype == torch.float16 else x_BTD.dtype
        q_BTHE = _features(self.q_norm(self._by_head(self.q(x_BTD))).to(dtype))
        k_BTGE = _features(self._pick(self.k_norm(self._by_head(self.k(x_BTD)))).to(dtype))
        v_BTGE = self._pick(self._by_head(self.v(x_BTD))).to(dtype)
        _, length, groups, size = k_BTGE.shape
        # The sum of keys x values, and in a last row the sum of keys.
        state, numbers = recall(self, context, x_BTD, groups, size + 1, size), segment_numbers(context, 1)
        numbers = x_BTD.new_zeros(1, 1 + length, dtype=torch.long) if numbers is None else numbers

        keys = scan((numbers[:, 1:] == numbers[:, :-1]).float()[..., None, None], k_BTGE.float(), state[:, :, -1])
        total_BTGR1 = (q_BTHE.unflatten(2, (groups, -1)) * keys[:, 1:, :, None]).sum(-1, keepdim=True)
        if context.rotation:
            q_BTHE, k_BTGE = rotate(q_BTHE, *context.rotation), rotate(k_BTGE, *context.rotation)
        q_BTGRE = q_BTHE.unflatten(2, (groups, -1))
        if length == 1:
            pairs_BGEE = state[:, :, :-1].addcmul(k_BTGE[:, 0, :, :, None], v_BTGE[:, 0, :, None])
            y_BTGRE = (q_BTGRE[:, 0].float() @ pairs_BGEE)[:, None]
        else:
            y_BTGRE, pairs_BGEE = _by_chunks(q_BTGRE, k_BTGE, v_BTGE, state[:, :, :-1], numbers[:, 1:])
        if context.cache:
            context.cache.states[self] = torch.cat([pairs_BGEE, keys[:, -1, :, None]], 2)
        return self.out((y_BTGRE / total_BTGR1.clamp_min(1e-12)).to(x_BTD.dtype).flatten(2))


def _features(x: Tensor) -> Tensor:
    """elu + 1, without the cancellation that would round small values to 0."""
    positive = ACTIVATIONS["relu"](x)
    return (x - positive).exp() + positive


def _by_chunks(
    q_BTGRE: Tensor, k_BTGE: Tensor, v_BTGE: Tensor, pairs_BGEE: Tensor, numbers_BT: Tensor
) -> tuple[Tensor, Tensor]:
    """The numerators and the last state: the quadratic form within each of N chunks of L tokens, a scan over them."""
    length = k_BTGE.shape[1]
    size = min(_CHUNK, length)
    padding = -length % size

    def chunked(x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, padding)) if padding else x
        return x.unflatten(1, (-1, size)).movedim(2, -2).contiguous()

    q_BNGRLE, k_BNGLE, v_BNGLE = map(chunked, (q_BTGRE, k_BTGE, v_BTGE))
    own = torch.cat([numbers_BT, numbers_BT[:, -1:].expand(-1, padding)], 1).unflatten(1, (-1, 1, size, 1))
    # The segment in which each chunk ends, and that of the state that it starts from.
    last = own[..., -1:, :]
    entering = torch.cat([torch.zeros_like(last[:, :1]), last[:, :-1]], 1)
    states = scan((entering == last).float(), (k_BNGLE.mT @ (v_BNGLE * (own == last))).float(), pairs_BGEE)

    q, by_head = q_BNGRLE.flatten(3, 4), (-1, size)
    scores_BNGRLL = (q @ k_BNGLE.mT).unflatten(3, by_head) * (own == own.mT).tril()[:, :, None]
    within = (scores_BNGRLL.flatten(3, 4) @ v_BNGLE).unflatten(3, by_head)
    y_BNGRLE = within + (q @ states[:, :-1].to(q.dtype)).unflatten(3, by_head) * (own == entering)[:, :, None]
    return y_BNGRLE.movedim(4, 2).flatten(1, 2)[:, :length], states[:, -1]
