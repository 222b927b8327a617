"""Cross-entropy fused with the output layer, so that the whole logits tensor never exists."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configs.arithmetic import CPU_CHUNK, GPU_CHUNK

_ROWS = 32
# (logits, targets) to (each row's loss, its gradient by the logits)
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
    """Each row's loss, and its gradient. The columns stand for the ids in `vocabulary`, followed by padding.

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
    return (normaliser_N - target_N) * scored_N, gradient_NV.to(logits_NV.dtype)


def scored_places(targets_BT: Tensor) -> tuple[Tensor, Tensor]:
    """Where the scored tokens are, and their targets. Unscored ones round the count up, so that few shapes occur."""
    places_N = (targets_BT.flatten() >= 0).nonzero()[:, 0]
    padding = 0, -len(places_N) % _ROWS or _ROWS * (not len(places_N))
    return F.pad(places_N, padding), F.pad(targets_BT.flatten()[places_N], padding, value=-1)


def _chunks(weight_VD: Tensor, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows, limit = len(by_row[0]), CPU_CHUNK if weight_VD.is_cpu else GPU_CHUNK
    fewest = max(1, min(rows, -(-rows * len(weight_VD) // limit)))
    # Equal chunks need only one compiled graph.
    chunks = next((count for count in range(fewest, 2 * fewest) if rows % count == 0), fewest)
    return zip(*(tensor.tensor_split(chunks) for tensor in by_row), strict=True)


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
        losses, dx_ND, dweight_VD = [], torch.empty_like(x_ND), None
        dbias_V = None if bias_V is None else torch.zeros_like(bias_V, dtype=torch.float32)
        for x, targets, dx in _chunks(weight_VD, x_ND, targets_N, dx_ND):
            loss, dlogits = score(F.linear(x, weight_VD, bias_V), targets)
            losses.append(loss.sum())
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


def log_probabilities(x_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, score: Score) -> Tensor:
    """Of each target, and zero where there is none."""
    return _LogProbabilities.apply(x_ND, weight_VD, targets_N, score)  # pyright: ignore[reportReturnType]


class _LogProbabilities(torch.autograd.Function):
    """Each token's weight in the loss is known only later, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, x_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, score: Score) -> Tensor:
        ctx.save_for_backward(x_ND, weight_VD, targets_N)
        ctx.score = score
        return -torch.cat([score(x @ weight_VD.T, targets)[0] for x, targets in _chunks(weight_VD, x_ND, targets_N)])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x_ND, weight_VD, targets_N = ctx.saved_tensors
        dx_ND = torch.empty_like(x_ND)
        dweight_VD = torch.zeros_like(weight_VD, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for x, targets, scales, dx in _chunks(weight_VD, x_ND, targets_N, -grad_outputs[0][:, None], dx_ND):
            dlogits = ctx.score(x @ weight_VD.T, targets)[1]
            dx.copy_((dlogits @ weight_VD) * scales)
            if dweight_VD is not None:
                dweight_VD += dlogits.T @ (x * scales).to(x.dtype)
        return dx_ND, dweight_VD, None, None
