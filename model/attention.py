"""Multi-head, multi-query and grouped-query attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Cache, Context
from .positions import rotate


class Attention(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0) -> None:
        super().__init__()
        self.head_size = size = config.head_size
        # Which of the model's heads the weights below hold.
        self.heads = range(config.heads)
        self.q = nn.Linear(config.width, config.heads * size, config.bias)
        self.k = nn.Linear(config.width, config.kv_heads * size, config.bias)
        self.v = nn.Linear(config.width, config.kv_heads * size, config.bias)
        self.out = nn.Linear(config.heads * size, config.width, config.bias)
        self.q_norm = nn.RMSNorm(size, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(size, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x_BTD: Tensor, context: Context) -> Tensor:
        by_head = (*x_BTD.shape[:2], -1, self.head_size)
        q_BTHE = self.q_norm(self.q(x_BTD).view(by_head))
        k_BTGE = self.k_norm(self.k(x_BTD).view(by_head))
        v_BTGE = self.v(x_BTD).view(by_head)
        if context.rotation:
            q_BTHE, k_BTGE = rotate(q_BTHE, *context.rotation), rotate(k_BTGE, *context.rotation)
        q_BHTE, k_BGSE, v_BGSE = (x.transpose(1, 2) for x in (q_BTHE, k_BTGE, v_BTGE))
        if context.cache:
            k_BGSE, v_BGSE = self._extend(context.cache, k_BGSE, v_BGSE)
        slopes_H = None if context.slopes_H is None else context.slopes_H[self.heads.start : self.heads.stop]
        y_BHTE = attend(q_BHTE, k_BGSE, v_BGSE, context, slopes_H)
        return self.out(y_BHTE.transpose(1, 2).flatten(2))

    def _extend(self, cache: Cache, k_BGTE: Tensor, v_BGTE: Tensor) -> tuple[Tensor, Tensor]:
        rows, heads, length, size = k_BGTE.shape
        if self not in cache.states:
            cache.states[self] = k_BGTE.new_empty(2, rows, heads, cache.capacity, size)
        k_BGSE, v_BGSE = cache.states[self][..., : cache.length + length, :]
        k_BGSE[:, :, cache.length :], v_BGSE[:, :, cache.length :] = k_BGTE, v_BGTE
        return k_BGSE, v_BGSE


def attend(q_BHTE: Tensor, k_BGSE: Tensor, v_BGSE: Tensor, context: Context, slopes_H: Tensor | None) -> Tensor:
    """softmax(q k / sqrt(E) - slope x distance) v, over the keys that each query may see."""

    def alibi(score: Tensor, _row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert slopes_H is not None
        return score - slopes_H[head] * (query - key)

    mask, grouped = context.mask, q_BHTE.shape[1] != k_BGSE.shape[1]
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        score_mod = None if slopes_H is None else alibi
        y_BHTE = flex_attention(q_BHTE, k_BGSE, v_BGSE, score_mod, mask, enable_gqa=grouped)
        assert isinstance(y_BHTE, Tensor)
        return y_BHTE
    if mask is not None and slopes_H is not None:
        head = torch.arange(len(slopes_H), device=mask.device).view(-1, 1, 1)
        key = torch.arange(mask.shape[-1], device=mask.device)
        scores = torch.where(mask, 0.0, -torch.inf)
        mask = alibi(scores, head, head, context.positions_T[:, None], key).to(q_BHTE.dtype)
    return F.scaled_dot_product_attention(q_BHTE, k_BGSE, v_BGSE, mask, is_causal=mask is None, enable_gqa=grouped)
