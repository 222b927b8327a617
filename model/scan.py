"""What recurrent mixers share: a parallel scan, and looking back within a segment or into the cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .context import Context

# Minus this is the logarithm of 0, without the NaNs that infinity would breed.
HUGE = 1e30


def sweep(h: Tensor, a: Tensor, reverse: bool = False, peaks: bool = False) -> None:
    """In place along the first dimension, h[t + 1] += a[t] h[t] for rising t, in 2 log2(T) steps of O(T) work in all.

    `reverse` is its transpose: h[t] += a[t] h[t + 1] for falling t. `peaks` has max for the sum, and + for the product.
    """
    if (length := h.shape[0]) < 2:
        return
    # Brent and Kung's circuit: odd places take in their neighbours, are scanned, and hand on to the even places.
    odd = h[1::2]
    steps = [(odd, a[::2], h[:-1:2])] + ([(h[2::2], a[1::2], h[1:-1:2])] if length > 2 else [])
    for index, (to, link, source) in enumerate([step[::-1] for step in steps[::-1]] if reverse else steps):
        if index and length > 3:
            sweep(odd, (torch.add if peaks else torch.mul)(a[1:-1:2], a[2::2]), reverse, peaks)
        _ = to.clamp_min_(link + source) if peaks else to.addcmul_(link, source)


def scan(a: Tensor, b: Tensor, first: Tensor, peaks: bool = False) -> Tensor:
    """All T + 1 of h[:, 0] = first, h[:, t + 1] = a[:, t] h[:, t] + b[:, t]. `peaks` have no gradient."""
    h = torch.cat([first[:, None], b], 1)
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and not peaks):
        return _swept(h.detach(), a.detach(), False, True) if peaks else _swept(h, a, False, False)
    sweep(h.detach().transpose(0, 1), a.detach().transpose(0, 1), peaks=peaks)
    return h.detach()


# As an operator the compiler leaves it whole, and would else make a copy for each write to a slice.
@torch.library.custom_op("manyheads::swept", mutates_args=())
def _swept(h: Tensor, a: Tensor, reverse: bool, peaks: bool) -> Tensor:
    h = h.clone(memory_format=torch.contiguous_format)
    sweep(h.transpose(0, 1), a.transpose(0, 1), reverse, peaks)
    return h


def _swept_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
    a, h = ctx.saved_tensors
    gradient = _swept(gradient, a, True, False)
    return gradient, (gradient[:, 1:] * h[:, :-1]).sum_to_size(a.shape) if a.requires_grad else None, None, None


_swept.register_fake(lambda h, *_: h.new_empty(h.shape))
_swept.register_autograd(
    _swept_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], output)
)


def recall(mixer: nn.Module, context: Context, x_BTD: Tensor, *shape: int) -> Tensor:
    """The mixer's state before these tokens, in fp32. Zeros are a fresh sequence."""
    state = context.cache.states.get(mixer) if context.cache else None
    return x_BTD.new_zeros(len(x_BTD), *shape, dtype=torch.float32) if state is None else state.float()


def segment_numbers(context: Context, before: int) -> Tensor | None:
    """(B, before + T): rises from 0 at each new segment. The tokens `before` the batch are in its first segment."""
    if (segments_BT := context.batch.segments_BT) is None:
        return None
    return F.pad((segments_BT[:, 1:] != segments_BT[:, :-1]).cumsum(1), (before + 1, 0))


def segment_starts(context: Context) -> Tensor | None:
    """(B, T, 1): where a token must forget all before it."""
    numbers = segment_numbers(context, 1)
    return None if numbers is None else (numbers[:, 1:] != numbers[:, :-1])[..., None]


def look_back(x_BTD: Tensor, past_BKD: Tensor, context: Context) -> tuple[list[Tensor], Tensor]:
    """The tokens K, ..., 1 places before each, or 0 outside its segment; and the `past` of the next batch."""
    length, count = x_BTD.shape[1], past_BKD.shape[1]
    all_BSD = torch.cat([past_BKD.to(x_BTD.dtype), x_BTD], 1)
    earlier, past_BKD = [all_BSD[:, first : first + length] for first in range(count)], all_BSD[:, length:]
    if (numbers_BS := segment_numbers(context, count)) is None:
        return earlier, past_BKD
    numbers = numbers_BS[..., None]
    earlier = [x * (numbers[:, first : first + length] == numbers[:, count:]) for first, x in enumerate(earlier)]
    return earlier, past_BKD * (numbers[:, length:] == numbers[:, -1:])
