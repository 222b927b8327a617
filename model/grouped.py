"""Grouped matrix products: each run of rows has its own matrix."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_linear(x_MD: Tensor, weight_EFD: Tensor, ends_E: Tensor) -> Tensor:
    """`F.linear` with matrix e for the rows from `ends_E[e - 1]` to `ends_E[e]`. The last end is M."""
    traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return (_operator if traced else _product)(x_MD, weight_EFD.mT, ends_E)


def _has_kernel(left: Tensor, right: Tensor, groups: int) -> bool:
    """Whether one kernel can do all groups, without the host waiting to learn their sizes."""
    aligned = all(stride == 1 or stride % 8 == 0 for x in (left, right) for stride in x.stride())
    suits = left.is_cuda and left.dtype == torch.bfloat16 and aligned and groups < 1024
    return suits and not (left.data_ptr() | right.data_ptr()) % 16 and torch.cuda.get_device_capability() >= (9, 0)


def _empty(left: Tensor, right: Tensor, ends_E: Tensor) -> Tensor:
    return left.new_empty(*([] if right.ndim == 3 else ends_E.shape), len(left), right.shape[-1])


def _product(left: Tensor, right: Tensor, ends_E: Tensor) -> Tensor:
    """(M, D) x (E, D, F) to (M, F), or for the weights' gradient (F, M) x (M, D) to (E, F, D)."""
    if _has_kernel(left, right, len(ends_E)):
        return F.grouped_mm(left, right, offs=ends_E).contiguous()
    out = _empty(left, right, ends_E)
    for group, (start, end) in enumerate(pairwise([0, *ends_E.tolist()])):
        if right.ndim == 2:
            torch.mm(left[:, start:end], right[start:end], out=out[group])
        elif end > start:
            torch.mm(left[start:end], right[group], out=out[start:end])
    return out


def _backward(ctx: Any, gradient_MF: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    (x_MD, weight_EDF, ends_E), gradient_MF = ctx.saved_tensors, gradient_MF.contiguous()
    d_x = _operator(gradient_MF, weight_EDF.mT, ends_E) if ctx.needs_input_grad[0] else None
    return d_x, _operator(gradient_MF.T, x_MD, ends_E).mT if ctx.needs_input_grad[1] else None, None


# As an operator it hides the groups' sizes from the compiler, which sees only fixed shapes.
_operator = torch.library.custom_op("manyheads::grouped_product", _product, mutates_args=())
_operator.register_fake(_empty)
_operator.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
