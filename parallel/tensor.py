"""Tensor parallelism with sequence parallelism, hooked onto layers whose weights are already sliced.

Between branches each rank holds an equal run of the batch's tokens. A branch gathers all tokens and computes
with its slice of the weights; the partial outputs are summed and scattered again. A branch that declares no
split computes everything and keeps its own tokens. Either way a replicated weight sees only part of the
work, so its gradient is summed over the ranks.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.arithmetic import slice_size
from ..model import Attention, Block, Context, Embedding, Head, Reader, State
from ..model.mamba import Mamba
from .mesh import Axis
from .splits import ATTENTIONS, declared_split

with warnings.catch_warnings():
    # It warns of every optional GPU library that is not installed.
    warnings.simplefilter("ignore")
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import (
        VocabParallelEmbedding,
        copy_to_tensor_model_parallel_region,
        reduce_from_tensor_model_parallel_region,
    )

_c10d = torch.ops._c10d_functional


def split_layer(layer: nn.Module, config: ModelConfig, axis: Axis) -> None:
    """Adaptive tables are replicated, and each rank scores its own tokens with them."""
    if isinstance(layer, Block):
        for branch in layer.branches().values():
            _split_branch(branch, config, axis)
    elif not isinstance(layer, Reader):
        if isinstance(layer, Embedding) and not config.clusters:
            _split_vocabulary(layer, axis)
        _map_output(layer, lambda state: State(*(_own_tokens(x, axis) for x in state if x is not None)))
    elif not (isinstance(layer, Head) and layer.adaptive):
        layer.register_forward_pre_hook(lambda _, args: _gather_state(axis, *args))
        _map_output(layer.replicated, lambda x: x.detach() + (x - x.detach()) / axis.size)
        if isinstance(layer, Head):
            layer.combine = partial(_combine_vocabulary, axis=axis)
            _map_output(layer.widen, lambda logits: _all_gather(logits[None], axis).movedim(0, -2).flatten(-2))
    else:
        layer.register_forward_pre_hook(lambda _, args: (args[0], _own_targets(args[1], axis)))
        _map_output(layer, lambda loss: reduce_from_tensor_model_parallel_region(loss.clone(), axis.group))


def sum_gradient(weight: nn.Parameter, axis: Axis) -> None:
    """Sum each micro-batch's gradient as it arrives, since ZeRO 2 and 3 take it away at once."""

    def hook(gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient, group=axis.group)
        return gradient

    weight.register_hook(hook)


def _split_vocabulary(layer: Embedding, axis: Axis) -> None:
    weight = layer.get_parameter("tokens.weight")
    settings = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    with torch.device("meta"):
        tokens = VocabParallelEmbedding(
            len(weight) * axis.size,
            weight.shape[1],
            init_method=nn.init.zeros_,
            config=settings,
            tp_group=axis.group,
        )
    tokens.weight = weight
    # Each rank goes on with only its own tokens, but every slice of the vocabulary needs the gradient of all.
    _map_output(tokens, lambda x_BTD: copy_to_tensor_model_parallel_region(x_BTD, axis.group))
    layer.tokens = tokens


def _split_branch(branch: nn.Module, config: ModelConfig, axis: Axis) -> None:
    split = declared_split(branch, config, axis.size)
    leave = _sum_and_scatter if split else _own_tokens
    branch.register_forward_pre_hook(lambda _, args: _gather_arguments(axis, *args))
    _map_output(branch, lambda y_BTD: leave(y_BTD, axis))
    for name, linear in list(branch.named_modules()):
        if isinstance(linear, nn.Linear) and split.get(f"{name}.weight") == 1 and linear.bias is not None:
            branch.set_submodule(name, _PartialLinear(linear, axis))
    if type(branch) is Mamba:
        _map_output(branch.widen, lambda x: _gather(x[None], axis).sum(0))
    if isinstance(branch, Attention) and type(branch) in ATTENTIONS:
        heads = config.heads // axis.size
        branch.heads = range(axis.rank * heads, (axis.rank + 1) * heads)
        if "k.weight" not in split:
            needed = [head * config.kv_heads // config.heads for head in branch.heads]
            branch.needed = needed[:1] if needed[0] == needed[-1] else needed
        for name in "q_norm", "k_norm":
            if f"{name}.weight" in split:
                _map_output(branch.get_submodule(f"{name}.widen"), lambda x: _gather(x[None], axis).mean(0))


def _gather_state(axis: Axis, state: State, context: Context) -> tuple[State, Context]:
    hidden_BTD, _, *source = _gather_arguments(axis, state.hidden_BTD, context, state.source_BSD)
    return State(hidden_BTD, *source), context


def _gather_arguments(axis: Axis, x_ND: Tensor, context: Context, source: Tensor | None = None) -> tuple[Any, ...]:
    x_BTD = gather_tokens(x_ND, context, axis)
    if source is None or context.encoder is None:
        return x_BTD, context
    return x_BTD, context, gather_tokens(source, context.encoder, axis)


def _map_output(module: nn.Module, function: Callable[[Any], Any]) -> None:
    module.register_forward_hook(lambda _module, _inputs, output: function(output))


class _PartialLinear(nn.Linear):
    """The ranks' outputs will be summed, so only the first adds the bias."""

    def __init__(self, linear: nn.Linear, axis: Axis) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.first = axis.rank == 0
        for name, weight in linear.named_parameters():
            setattr(self, name, weight)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias * self.first)


def _combine_vocabulary(normaliser_N: Tensor, target_N: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    pairs = _all_gather(torch.stack([normaliser_N, target_N])[None], axis)
    return pairs[:, 0].logsumexp(0), pairs[:, 1].sum(0)


def _padded(x_BTD: Tensor, axis: Axis, value: int = 0) -> Tensor:
    x_ND = x_BTD.flatten(0, 1)
    padding = slice_size(len(x_ND), axis.size) * axis.size - len(x_ND)
    return F.pad(x_ND, (0, 0, 0, padding), value=value) if padding else x_ND


def _own_tokens(x_BTD: Tensor, axis: Axis) -> Tensor:
    return _padded(x_BTD, axis).chunk(axis.size)[axis.rank].clone()


def _own_targets(context: Context, axis: Axis) -> Context:
    assert context.batch.targets_BT is not None
    targets = _padded(context.batch.targets_BT[..., None], axis, value=-1).chunk(axis.size)[axis.rank]
    return context._replace(batch=context.batch._replace(targets_BT=targets))


def _sum_and_scatter(x_BTD: Tensor, axis: Axis) -> Tensor:
    return _Collective.apply(_padded(x_BTD, axis), axis, _reduce_scatter, _all_gather)  # pyright: ignore[reportReturnType]


def _gather(x: Tensor, axis: Axis) -> Tensor:
    return _Collective.apply(x, axis, _all_gather, _reduce_scatter)  # pyright: ignore[reportReturnType]


def gather_tokens(x_ND: Tensor, context: Context, axis: Axis) -> Tensor:
    rows, length = context.batch.inputs_BT.shape
    return _gather(x_ND, axis)[: rows * length].view(rows, length, -1)


# megatron-core's gather and scatter mappings run only on CUDA. These run everywhere, and torch.compile traces
# them and can overlap them with computation.


def _all_gather(x: Tensor, axis: Axis) -> Tensor:
    if x.is_cpu:
        # gloo's two workers each store their last operation's name in one string, without a lock. Only this
        # all-gather's name is long enough to be allocated, and the race then corrupts the heap.
        sizes, copies = [len(x)] * axis.size, torch.cat([x] * axis.size)
        return collectives.wait_tensor(_c10d.all_to_all_single(copies, sizes, sizes, axis.group.group_name))
    return collectives.wait_tensor(_c10d.all_gather_into_tensor(x.contiguous(), axis.size, axis.group.group_name))


def _reduce_scatter(x: Tensor, axis: Axis) -> Tensor:
    summed = _c10d.reduce_scatter_tensor(x.contiguous(), "sum", axis.size, axis.group.group_name)
    return collectives.wait_tensor(summed)


class _Collective(torch.autograd.Function):
    """Each of the two is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        ctx.axis, ctx.back = axis, back
        return there(x, axis)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradients[0], ctx.axis), None, None, None
