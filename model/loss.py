"""Cross-entropy fused with the output layer, so that the whole logits tensor never exists."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configs.arithmetic import CPU_CHUNK, GPU_CHUNK

# (logits, targets) to (summed loss, its gradient by the logits)
Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
# Each slice of the vocabulary's (log-normaliser, target logit) to those of the whole vocabulary
Combine = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def score(
    logits_NV: Tensor,
    targets_N: Tensor,
    vocabulary: range,
    combine: Combine | None = None,
    smoothing: tuple[float, int] = (0, 1),
) -> tuple[Tensor, Tensor]:
    """The columns stand for the ids in `vocabulary`, followed by padding.

    `smoothing` is the share of each target that is spread evenly, and the number of ids that it is spread over.
    """
    z_NV = logits_NV.to(torch.float32, copy=True)
    columns_V = torch.arange(z_NV.shape[1], device=z_NV.device)
    here_N = (targets_N >= vocabulary.start) & (targets_N < vocabulary.stop)
    column_N1 = torch.where(here_N, targets_N - vocabulary.start, 0)[:, None]
    peak, floor = 1 - smoothing[0], smoothing[0] / smoothing[1]
    target_N = logits_NV.gather(1, column_N1)[:, 0].float() * here_N * peak
    if floor:
        target_N = target_N + floor * z_NV[:, : len(vocabulary)].sum(1)
    if len(vocabulary) < z_NV.shape[1]:
        z_NV.masked_fill_(columns_V >= len(vocabulary), -1e30)
    largest_N = z_NV.amax(1)
    exp_NV = z_NV.sub_(largest_N[:, None]).exp_()
    sum_N = exp_NV.sum(1)
    normaliser_N = own_N = largest_N + sum_N.log()
    if combine:
        normaliser_N, target_N = combine(normaliser_N, target_N)
    scored_N = targets_N >= 0

    # softmax - target, and zero in the rows that are not scored. Dividing by the sum keeps the normaliser's rounding
    # out of it, which grows with the logits: GPT-2's are near -100.
    gradient_NV = exp_NV.mul_(((own_N - normaliser_N).exp() / sum_N * scored_N)[:, None])
    if floor:
        gradient_NV.addcmul_(scored_N[:, None].float(), (columns_V < len(vocabulary)).float(), value=-floor)
    if torch.compiler.is_compiling():
        gradient_NV = gradient_NV - ((columns_V == column_N1) & here_N[:, None]) * peak
    else:
        gradient_NV.scatter_add_(1, column_N1, here_N[:, None].float() * -peak)
    return ((normaliser_N - target_N) * scored_N).sum(), gradient_NV.to(logits_NV.dtype)


def summed_loss(
    x_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, score: Score, bias_V: Tensor | None = None
) -> Tensor:
    loss = _ChunkedLoss.apply(x_ND, weight_VD, bias_V, targets_N, score, torch.is_grad_enabled())
    assert isinstance(loss, Tensor)
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, x_ND: Tensor, weight_VD: Tensor, bias_V: Tensor | None, targets_N: Tensor, score: Score, train: bool
    ) -> Tensor:
        limit = CPU_CHUNK if x_ND.device.type == "cpu" else GPU_CHUNK
        fewest = max(1, min(len(x_ND), -(-len(x_ND) * len(weight_VD) // limit)))
        # Equal chunks need only one compiled graph.
        chunks = next((count for count in range(fewest, 2 * fewest) if len(x_ND) % count == 0), fewest)
        losses, dx_ND, dweight_VD = [], torch.empty_like(x_ND), None
        dbias_V = None if bias_V is None else torch.zeros_like(bias_V, dtype=torch.float32)
        for x, targets, dx in zip(*(t.tensor_split(chunks) for t in (x_ND, targets_N, dx_ND)), strict=True):
            loss, dlogits = score(F.linear(x, weight_VD, bias_V), targets)
            losses.append(loss)
            if train:
                torch.mm(dlogits, weight_VD, out=dx)
                if ctx.needs_input_grad[1]:
                    part = dlogits.T @ x
                    dweight_VD = part.float() if dweight_VD is None else dweight_VD.add_(part)
                if dbias_V is not None:
                    dbias_V += dlogits.sum(0)
        ctx.save_for_backward(dx_ND, dweight_VD, dbias_V)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (scale,), (dx_ND, dweight_VD, dbias_V) = grad_outputs, ctx.saved_tensors
        dweight_VD, dbias_V = (None if d is None else d.mul_(scale) for d in (dweight_VD, dbias_V))
        return (dx_ND.float() * scale).to(dx_ND.dtype), dweight_VD, dbias_V, None, None, None
