"""Multi-head, multi-query and grouped-query attention: to the sequence itself, its memory, or a source."""

from functools import partial

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .attend import Bias, attend
from .context import Context
from .positions import rotate


class WideNorm(nn.Module):
    """RMSNorm over the features of all heads together."""

    def __init__(self, features: int, head_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.head_size, self.eps = nn.Parameter(torch.ones(features)), head_size, eps
        # Where the mean square of some heads becomes that of all.
        self.widen = nn.Identity()

    def forward(self, x_BTHE: Tensor) -> Tensor:
        square = self.widen(x_BTHE.float().square().mean((2, 3), keepdim=True))
        return (x_BTHE * (square + self.eps).rsqrt() * self.weight.view(-1, self.head_size)).to(x_BTHE.dtype)


class Attention(nn.Module):
    uses_cache = True

    def __init__(self, config: ModelConfig, layer: int = 0, crosses: bool = False) -> None:
        super().__init__()
        self.head_size, self.dropout = config.head_size, config.attention_dropout
        # What the queries are multiplied by, beyond the usual 1 / sqrt(E).
        self.gain = config.attention_scale * config.head_size**0.5 if config.attention_scale else 1
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        # Which of the model's heads the weights below hold, and if they need only some key-value heads, which.
        self.heads = range(config.heads)
        self.needed: list[int] | None = None
        self.q = nn.Linear(config.width, queries, config.has_bias("qkv"))
        self.k = nn.Linear(config.width, keys, config.has_bias("qkv"))
        self.v = nn.Linear(config.width, keys, config.has_bias("qkv"))
        self.out = nn.Linear(queries, config.width, config.has_bias("out"))
        self.q_norm, self.k_norm = _qk_norm(config, queries), _qk_norm(config, keys)
        if config.position == "xl":
            # score(i, j) = (q_i + content_bias) . k_j + (q_i + position_bias) . r(sinusoids of i - j)
            self.r = nn.Linear(config.width, keys, bias=False)
            self.content_bias = nn.Parameter(torch.zeros(queries))
            self.position_bias = nn.Parameter(torch.zeros(queries))
        if config.position == "t5" and not crosses:
            self.distance_bias = nn.Parameter(torch.empty(config.position_buckets, config.heads))

    def forward(self, x_BTD: Tensor, context: Context, source_BSD: Tensor | None = None) -> Tensor:
        q_BTHE = self.q_norm(self._by_head(self.q(x_BTD)))
        q_BHTE = (rotate(q_BTHE, *context.rotation) if context.rotation else q_BTHE).transpose(1, 2)
        q_BHTE = q_BHTE if self.gain == 1 else q_BHTE * self.gain
        k_BGSE, v_BGSE = self._keys_and_values(x_BTD, context, source_BSD)
        bias = Bias(None if context.slopes_H is None else context.slopes_H[self.heads.start : self.heads.stop])
        if context.waves_SD is not None:
            u_H1E, v_H1E = (self._by_head(vector)[:, None] for vector in (self.content_bias, self.position_bias))
            q_BHTE, bias = q_BHTE + u_H1E, Bias(relative=(q_BHTE + v_H1E, self._distance_keys(context)))
        if (buckets_TS := context.buckets_TS) is not None:
            bias = Bias(
                dense_HTS=self.distance_bias.T.index_select(1, buckets_TS.flatten()).view(-1, *buckets_TS.shape)
            )
        record = None if context.maps is None else partial(context.maps.__setitem__, self)
        y_BHTE = attend(q_BHTE, k_BGSE, v_BGSE, context, bias, self.dropout if self.training else 0, record)
        return self.out(y_BHTE.transpose(1, 2).flatten(2))

    def _keys_and_values(self, x_BTD: Tensor, context: Context, source_BSD: Tensor | None) -> tuple[Tensor, Tensor]:
        cache = context.cache
        if cache and self in cache.sources:
            return cache.sources[self][:, 0], cache.sources[self][:, 1]
        if source_BSD is not None:
            x_BTD = source_BSD
        elif context.memory_BMD is not None:
            x_BTD = torch.cat([context.memory_BMD, x_BTD], 1)
        k_BSGE, v_BSGE = self.k_norm(self._by_head(self.k(x_BTD))), self._by_head(self.v(x_BTD))
        if context.rotation:
            k_BSGE = rotate(k_BSGE, *context.rotation)
        k_BGSE, v_BGSE = (self._pick(x).transpose(1, 2) for x in (k_BSGE, v_BSGE))
        if cache and source_BSD is None:
            return cache.extend(self, k_BGSE, v_BGSE)
        if cache:
            cache.sources[self] = torch.stack([k_BGSE, v_BGSE], 1)
        return k_BGSE, v_BGSE

    def _distance_keys(self, context: Context) -> Tensor:
        waves_SD, cache = context.waves_SD, context.cache
        assert waves_SD is not None
        if cache and self in cache.constants and cache.constants[self].shape[1] >= len(waves_SD):
            return cache.constants[self]
        r_GSE = self._pick(self._by_head(self.r(waves_SD.to(self.r.weight.dtype)))).transpose(0, 1).contiguous()
        if cache:
            cache.constants[self] = r_GSE
        return r_GSE

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))

    def _pick(self, x: Tensor) -> Tensor:
        return x if self.needed is None else torch.stack([x[..., head, :] for head in self.needed], -2)


def _qk_norm(config: ModelConfig, features: int) -> nn.Module:
    if config.qk_norm == "wide":
        return WideNorm(features, config.head_size, config.norm_eps)
    return nn.RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else nn.Identity()
