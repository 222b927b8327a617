"""Position encodings. Tables are computed in float64 and are never buffers, so no cast can blur them."""

import torch
from torch import Tensor


def _angles(positions_T: Tensor, size: int, base: float) -> Tensor:
    exponents = torch.arange(0, size, 2, dtype=torch.float64, device=positions_T.device) / size
    return positions_T.double()[:, None] * base**-exponents


def sinusoids(positions_T: Tensor, width: int) -> Tensor:
    """Feature 2i is sin(t / 10000^(2i / width)), and feature 2i + 1 the cosine."""
    angles = _angles(positions_T, width, 10_000)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width].float()


def rotation(positions_T: Tensor, head_size: int, base: float) -> tuple[Tensor, Tensor]:
    angles = _angles(positions_T, head_size, base)[:, None]
    return angles.cos().float(), angles.sin().float()


def rotate(x_BTHE: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, pairing feature i with feature i + E/2 as `transformers` does."""
    first, second = x_BTHE.float().chunk(2, -1)
    halves = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(x_BTHE.dtype) for half in halves], -1)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """2^(-8h / n) for n the largest power of two within `heads`; further heads fall halfway between."""
    n = 1 << (heads.bit_length() - 1)
    h = torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 / n * torch.where(h <= n, h, h - n - 0.5))
