"""Mamba's selective scan: h_t = exp(step_t A) h_(t-1) + b_t u_t and y_t = c_t . h_t, for C channels of S states.

It goes a chunk of tokens at a time, each by a parallel scan. Only the states between chunks are kept, and the
backward pass computes the rest again.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .scan import HUGE, sweep

# The states in a chunk: what stays in a CPU's cache, or keeps a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26


def selective_scan(
    step_BTC: Tensor, u_BTC: Tensor, b_BTS: Tensor, c_BTS: Tensor, a_SC: Tensor, h_BSC: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, all in fp32. Without a first state there is no meaningful last one."""
    inputs = step_BTC, u_BTC, b_BTS, c_BTS
    if h_BSC is None:
        # The rows become one sequence, so that a chunk's size does not depend on how many there are.
        first_T1 = torch.arange(u_BTC.shape[1], device=u_BTC.device)[:, None] == 0
        joined = (x.flatten(0, 1)[:, None] for x in (step_BTC.masked_fill(first_T1, HUGE), *inputs[1:]))
        y_N1C, borders = _scan(*joined, a_SC, torch.zeros_like(a_SC)[None])
        return y_N1C.view(u_BTC.shape), borders[-1]
    if u_BTC.shape[1] == 1:
        h_BSC = ((step_BTC * a_SC).exp() * h_BSC).addcmul(b_BTS.mT, u_BTC)
        return c_BTS @ h_BSC, h_BSC
    y_TBC, borders = _scan(*(x.transpose(0, 1) for x in inputs), a_SC, h_BSC)
    return y_TBC.transpose(0, 1), borders[-1]


def _chunks(length: int, h_BSC: Tensor) -> list[slice]:
    size = max(32, (_CPU_CHUNK if h_BSC.is_cpu else _GPU_CHUNK) // h_BSC.numel())
    return [slice(start, start + size) for start in range(0, length, size)]


def _states(step_TBC: Tensor, u_TBC: Tensor, b_TBS: Tensor, a_SC: Tensor, h_BSC: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's T decays and T + 1 states."""
    decays_TBSC = (step_TBC[:, :, None] * (a_SC / math.log(2))).exp2_()
    states = h_BSC.new_empty(len(u_TBC) + 1, *h_BSC.shape)
    states[0] = h_BSC
    torch.mul(b_TBS[..., None], u_TBC[:, :, None], out=states[1:])
    sweep(states, decays_TBSC)
    return decays_TBSC, states


def _outputs(step: Tensor, u: Tensor, b: Tensor, c: Tensor, a: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), h.new_empty(len(_chunks(len(u), h)) + 1, *h.shape)


@torch.library.custom_op("manyheads::selective_scan", mutates_args=())
def _scan(step: Tensor, u: Tensor, b: Tensor, c: Tensor, a: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """With time first. Also gives the states at the chunks' borders."""
    (y, borders), a = _outputs(step, u, b, c, a, h), a.contiguous()
    borders[0] = h
    for index, t in enumerate(_chunks(len(u), h)):
        _, states = _states(step[t], u[t], b[t], a, borders[index])
        y[t], borders[index + 1] = (c[t, :, None] @ states[1:]).squeeze(2), states[-1]
    return y, borders


@torch.library.custom_op("manyheads::selective_scan_backward", mutates_args=())
def _gradients(inputs: list[Tensor], borders: Tensor, d_y: Tensor, d_borders: Tensor) -> list[Tensor]:
    step, u, b, c, a, h, d_y = (x.contiguous() for x in (*inputs, d_y))
    d_step, d_u, d_b, d_c = map(torch.empty_like, (step, u, b, c))
    d_a, d_h = torch.zeros_like(a), d_borders[-1]
    for index, t in reversed(list(enumerate(_chunks(len(u), h)))):
        decays, states = _states(step[t], u[t], b[t], a, borders[index])
        d_states = torch.empty_like(states)
        d_states[0] = d_borders[index]
        torch.mul(c[t, :, :, None], d_y[t, :, None], out=d_states[1:])
        d_states[-1] += d_h
        sweep(d_states, decays, reverse=True)
        d_h, d_states = d_states[0], d_states[1:]
        d_c[t] = (d_y[t, :, None] @ states[1:].mT).squeeze(2)
        d_b[t] = (u[t, :, None] @ d_states.mT).squeeze(2)
        d_u[t] = (b[t, :, None] @ d_states).squeeze(2)
        d_exponents = decays.mul_(d_states).mul_(states[:-1])
        d_step[t] = torch.mul(d_exponents, a, out=d_states).sum(2)
        d_a += d_exponents.mul_(step[t, :, None]).sum((0, 1))
    return [d_step, d_u, d_b, d_c, d_a, d_h.clone()]


def _backward(ctx: Any, d_y: Tensor, d_borders: Tensor) -> tuple[Tensor, ...]:
    *inputs, borders = ctx.saved_tensors
    return tuple(_gradients(inputs, borders, d_y, d_borders))


_scan.register_fake(_outputs)
_gradients.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])
_scan.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]))
