"""Muon's update: Nesterov momentum, orthogonalised by a Newton-Schulz iteration (Jordan et al., 2024)."""

import torch
from torch import Tensor

from ..configs.arithmetic import MUON_BATCH

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_MOMENTUM_STEPS = 1000


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values towards 1, in place, computing in `dtype`."""
    a, b, c = _COEFFICIENTS
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    for batch in wide.split(max(1, MUON_BATCH // wide[0].numel())):
        norms = torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x = torch.empty(batch.shape, dtype=dtype, device=batch.device)
        torch.div(batch, norms.clamp_min(1e-20), out=x)
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        batch.copy_(x)
    return matrices


def momentum_at(update: int, final: float) -> float:
    """Early gradients go stale quickly, so the momentum begins lower: 0.857 if it ends at 0.95."""
    return final ** (1 + 2 * max(0, 1 - update / _MOMENTUM_STEPS))


def update_scale(shape: torch.Size) -> float:
    """Brings an orthogonal matrix to the root mean square of AdamW's updates, about 0.2 (Liu et al., 2025)."""
    return 0.2 * max(shape) ** 0.5
