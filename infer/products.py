"""How a network multiplies while it generates. This is the only file that calls PyTorch's oneDNN operators by name."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..model import Head, Network

# Smaller matrices gain nothing.
_LEAST_ELEMENTS = 2**16
# A copy of a weight in oneDNN's own layout repays its making after about this many products with one row, or an
# eighth as many with several. With very many rows it gains nothing. All copies take at most this many bytes.
_USES, _MANY_ROWS, _MOST_BYTES = 64, 128, 2**31


class Products:
    """Within it nothing is compiled, since shapes change at every token, and on a CPU oneDNN does fp32 linear layers.

    For a few dozen rows, that is up to 2.5 times as fast as the BLAS that `F.linear` calls. Modules and their hooks
    are called as ever. Make a new one when the weights change.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._uses, self._spare = network, Counter[Tensor](), _MOST_BYTES
        self._packed: dict[Tensor, Tensor] = {}
        plain = [module for module in network.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
        self._methods: list[tuple[nn.Module, str, Callable[[Tensor], Tensor]]] = [
            (linear, "forward", partial(self.linear, weight=linear.weight, bias=linear.bias))
            for linear in plain
            if _suits(linear.weight)
        ]
        if isinstance(head := network.head, Head) and not head.adaptive and _suits(head.weight):
            self._methods.append((head, "logits", partial(self._logits, head.logits)))

    def __enter__(self) -> None:
        self._stack = ExitStack()
        if self._network.compiled:
            self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module, name, method in self._methods:
            vars(module)[name] = method

    def __exit__(self, *_: object) -> None:
        for module, name, _method in self._methods:
            vars(module).pop(name, None)
        self._stack.close()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        packed = self._packed.get(weight)
        if packed is None and isinstance(weight, nn.Parameter) and weight.nbytes < self._spare:
            rows = x.shape[:-1].numel()
            self._uses[weight] += min(rows, 8) * (rows <= _MANY_ROWS)
            if self._uses[weight] > _USES:
                packed = self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
                self._spare -= weight.nbytes
        return torch.ops.mkldnn._linear_pointwise.default(x, weight if packed is None else packed, bias, "none", [], "")

    def _logits(self, logits: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with _Linear(self.linear):
            return logits(hidden)


class _Linear(TorchFunctionMode):
    """Replaces `F.linear`. It slows every other call, so it cannot serve the whole network."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        self._linear = linear

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs or {})


def _suits(weight: Tensor) -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return has_kernels and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_ELEMENTS
