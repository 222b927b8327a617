"""Position encodings. Tables are computed in float64 and are never buffers, so no cast can blur them."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ..configs import ModelConfig


def _frequencies(size: int, base: float, device: torch.device) -> Tensor:
    return base ** -(torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)


def sinusoids(positions_T: Tensor, width: int) -> Tensor:
    """Feature 2i is sin(t / 10000^(2i / width)), and feature 2i + 1 the cosine."""
    angles = positions_T[..., None] * _frequencies(width, 10_000, positions_T.device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :width].float()


@lru_cache(4)
def distance_waves(keys: int, width: int, max_distance: int | None, device: torch.device) -> Tensor:
    """Sinusoids of the distances keys - 1, ..., 1, 0, and a spare row that lets their scores be shifted as a view."""
    with torch.inference_mode(False):
        return sinusoids(torch.arange(keys - 1, -2, -1, device=device).clamp(0, max_distance), width)


def restarting_positions(segments_BT: Tensor) -> Tensor:
    """Each token's position within its segment."""
    index_T = torch.arange(segments_BT.shape[1], device=segments_BT.device)
    return index_T - (index_T * (segments_BT != segments_BT.roll(1, 1))).cummax(1).values


def rotation(positions_T: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    frequencies = _frequencies(config.rotary_size, config.rope_base, positions_T.device)
    if config.rope_stretch:
        factor, short, long = config.rope_stretch
        kept = ((frequencies / (2 * math.pi) - 1 / long) / (1 / short - 1 / long)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = positions_T[..., None, None] * frequencies
    return angles.cos().float(), angles.sin().float()


def rotate(x_BTHE: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE at the table's last T positions. As in `transformers`, n pairs are features i and i + n."""
    cos, sin, size = cos[..., -x_BTHE.shape[1] :, :, :], sin[..., -x_BTHE.shape[1] :, :, :], 2 * cos.shape[-1]
    first, second = x_BTHE[..., :size].float().chunk(2, -1)
    halves = first * cos - second * sin, second * cos + first * sin
    rest = [x_BTHE[..., size:]] if size < x_BTHE.shape[-1] else []
    return torch.cat([half.to(x_BTHE.dtype) for half in halves] + rest, -1)


def distance_buckets(distances: Tensor, config: ModelConfig, causal: bool) -> Tensor:
    """T5's classes of how far back a key is: one for each short distance, then widening to `max_distance`."""
    count = config.position_buckets if causal else config.position_buckets // 2
    later = 0 if causal else (distances < 0) * count
    distances, exact = distances.clamp_min(0) if causal else distances.abs(), count // 2
    widening = (distances.clamp_min(exact).float() / exact).log() / math.log((config.max_distance or 128) / exact)
    far = (exact + (widening * (count - exact)).long()).clamp_max(count - 1)
    return later + torch.where(distances < exact, distances, far)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """2^(-8h / n) for n the largest power of two within `heads`; further heads fall halfway between."""
    n = 1 << (heads.bit_length() - 1)
    h = torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 / n * torch.where(h <= n, h, h - n - 0.5))
