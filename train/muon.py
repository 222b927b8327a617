"""Muon's update: Nesterov momentum, orthogonalised by a Newton-Schulz iteration (Jordan et al., 2024)."""

import torch
from torch import Tensor

from ..configs.arithmetic import MUON_BATCH

# Each iteration maps a singular value s to a s + b s^3 + c s^5.
_PUBLISHED = [(3.4445, -4.7750, 2.0315)] * 5
# In small models, whose batches are small too, five iterations are a sixth of a step. These three are minimax fits, as
# in Amsel et al. (2025), which together map [0.01, 1] into [0.7, 1.3].
_BRIEF = [(7.402, -20.2424, 14.2622), (3.805, -3.0716, 0.6512), (2.6706, -1.9213, 0.4202)]
_BRIEF_UP_TO = 512
_MOMENTUM_STEPS = 1000


def orthogonalise(stack: Tensor, dtype: torch.dtype, rows: int = 0) -> Tensor:
    """Push the singular values of each matrix, or of each band of `rows`, towards 1, in place and in `dtype`."""
    matrices = stack.view(-1, *_band(stack.shape, rows))
    wide, brief = matrices.shape[1] <= matrices.shape[2], min(matrices.shape[1:]) <= _BRIEF_UP_TO
    for batch in matrices.split(max(1, MUON_BATCH // matrices[0].numel())):
        norms = _norms(batch)
        # fp16 has too little range to take it before it is normalised.
        x = batch.mul_(norms.reciprocal().to(batch.dtype)).to(dtype)
        for index, (a, b, c) in enumerate(_BRIEF if brief else _PUBLISHED):
            gram, scale = x @ x.mT if wide else x.mT @ x, None
            if brief and not index:
                # The Gram matrix bounds the largest singular value more tightly, which lifts the small ones.
                bound = _norms(gram).clamp_min(1e-3)
                gram, scale = gram.mul_(bound.reciprocal().to(dtype)), bound.rsqrt().to(dtype)
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            factor = factor if scale is None else factor.mul_(scale)
            x = factor @ x if wide else x @ factor
        batch.copy_(x)
    return stack


def _band(shape: torch.Size, rows: int) -> tuple[int, int]:
    return rows if rows and shape[-2] % rows == 0 else shape[-2], shape[-1]


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp_min(1e-20)


def momentum_at(update: int, final: float) -> float:
    """Early gradients go stale quickly, so the momentum begins lower: 0.857 if it ends at 0.95."""
    return final ** (1 + 2 * max(0, 1 - update / _MOMENTUM_STEPS))


def update_scale(shape: torch.Size, rows: int) -> float:
    """Brings an orthogonal matrix to the root mean square of AdamW's updates, about 0.2 (Liu et al., 2025)."""
    return 0.2 * max(_band(shape, rows)) ** 0.5
