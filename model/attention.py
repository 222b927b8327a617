"""Multi-head, multi-query and grouped-query attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from .context import Cache, Context
from .positions import rotate

# Up to this length, plain bf16 matrix products beat a CPU's fused attention two to five times over. Past it,
# the scores that they keep take too much memory.
_CPU_LONGEST = 1024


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
    if mask is None and q_BHTE.is_cpu and q_BHTE.dtype == torch.bfloat16 and q_BHTE.shape[2] <= _CPU_LONGEST:
        return _attend_by_products(q_BHTE, k_BGSE, v_BGSE)
    if mask is not None and slopes_H is not None:
        head = torch.arange(len(slopes_H), device=mask.device).view(-1, 1, 1)
        key = torch.arange(mask.shape[-1], device=mask.device)
        scores = torch.where(mask, 0.0, -torch.inf)
        mask = alibi(scores, head, head, context.positions_T[:, None], key).to(q_BHTE.dtype)
    return F.scaled_dot_product_attention(q_BHTE, k_BGSE, v_BGSE, mask, is_causal=mask is None, enable_gqa=grouped)


def _attend_by_products(q_BHTE: Tensor, k_BGTE: Tensor, v_BGTE: Tensor) -> Tensor:
    """Causal attention in a few runs of queries, each of which leaves out the keys after it."""
    (rows, heads, length, size), parts = q_BHTE.shape, []
    k_BGTE, v_BGTE, run = k_BGTE.contiguous(), v_BGTE.contiguous(), max(128, -(-length // 4))
    for start in range(0, length, run):
        stop = min(start + run, length)
        # The heads of a group share their keys, so their queries go into one product.
        q = q_BHTE[:, :, start:stop].reshape(rows, k_BGTE.shape[1], -1, size)
        scores = (q @ k_BGTE[:, :, :stop].mT).view(rows, heads, -1, stop).float() * size**-0.5
        later = torch.arange(stop) > torch.arange(start, stop)[:, None]
        weights = scores.masked_fill(later, -torch.inf).softmax(-1).to(q.dtype).view(*q.shape[:3], stop)
        parts.append((weights @ v_BGTE[:, :, :stop]).view(rows, heads, -1, size).transpose(1, 2))
    return torch.cat(parts, 1).transpose(1, 2)
