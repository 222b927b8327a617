"""Build one rank's part of a model, a layer at a time."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ..configs import Config
from ..model import Block, Head, Network, adapters
from ..model.init import build_plugins, initialise
from .freezing import frozen_names
from .mesh import Axis
from .splits import Shard, layer_shards


class Part(NamedTuple):
    network: Network
    weights: dict[Shard, nn.Parameter]
    """The trainable weights that this stage owns."""
    copies: dict[Shard, nn.Parameter]
    """Its copies of weights that another stage owns, under the owner's name."""
    frozen: dict[Shard, nn.Parameter]
    """The weights and copies that are not trained, which are in neither of the above."""


def build_part(
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    *,
    layers: Iterable[int] | None = None,
    tensor: Axis | None = None,
    fresh: Callable[[str], bool] | bool = True,
    on_layer: Callable[[nn.Module], None] | None = None,
) -> Part:
    """Weights that are not `fresh`, by name, are left zero for a checkpoint to fill. `on_layer` sees each layer."""
    network = Network(config.model, layers)
    part, made, frozen = Part(network, {}, {}, {}), {}, frozen_names(config)
    rank, ranks = (tensor.rank, tensor.size) if tensor else (0, 1)
    for index, layer in network.layers.items():
        if isinstance(layer, Block):
            build_plugins(layer, index - 1, config.model, config.run.seed)
        if isinstance(layer, Head) and config.rlhf.method == "ppo":
            layer.value = nn.Linear(config.model.width, 1, device="meta")
    if config.lora.rank:
        adapters.add_factors(network, config.lora)
    for index, layer in network.layers.items():
        shards = layer_shards(layer, network.layer_name(index), config.model.at(index - 1), rank, ranks)
        replacements, replicated = {}, []
        for local_name, shard in shards.items():
            old = layer.get_parameter(local_name)
            owner = shard._replace(name=network.shared.get(shard.name, shard.name))
            if owner not in made:
                values = _values(old, owner, config, device, dtype, fresh(owner.name) if callable(fresh) else fresh)
                made[owner] = nn.Parameter(values, old.requires_grad and owner.name not in frozen)
                if owner.name in frozen:
                    part.frozen[owner] = made[owner]
                elif old.requires_grad:
                    (part.weights if owner == shard else part.copies)[owner] = made[owner]
                    replicated += [made[owner]] if shard.dim is None else []
            replacements[old] = made[owner]
        for module in layer.modules():
            for name, old in list(module.named_parameters(recurse=False)):
                setattr(module, name, replacements.get(old, old))
        layer.to(device)

        if isinstance(layer, Head) and not layer.adaptive:
            layer.label_smoothing = config.train.label_smoothing
            shard = shards["weight"]
            layer.vocabulary = range(shard.corner[0], shard.corner[0] + shard.valid[0].stop)
        if tensor and tensor.size > 1:
            from .tensor import gather_tokens, split_layer, sum_gradient

            network.gather = partial(gather_tokens, axis=tensor)
            split_layer(layer, config.model.at(index - 1), tensor)
            for weight in replicated:
                sum_gradient(weight, tensor)
        if config.lora.rank:
            adapters.attach(layer, config.lora)
        if on_layer:
            on_layer(layer)
    return part


def add_idle_weight(part: Part, ranks: int, device: torch.device, dtype: torch.dtype) -> None:
    """For a stage with nothing to train, which ZeRO would refuse: all padding, so that no checkpoint holds it."""
    index, layer = next(iter(part.network.layers.items()))
    shard = Shard(f"{part.network.layer_name(index)}.idle", torch.Size([0]), None, torch.Size([2 * ranks]), (0,))
    part.weights[shard] = layer.idle = nn.Parameter(torch.zeros(shard.shape, device=device, dtype=dtype))


def _values(old: Tensor, shard: Shard, config: Config, device: torch.device, dtype: torch.dtype, fresh: bool) -> Tensor:
    values = torch.zeros(shard.shape, device=device, dtype=dtype)
    if not old.is_meta:
        box = tuple(slice(start, start + size) for start, size in zip(shard.corner, shard.shape, strict=True))
        values.copy_(old.detach()[box])
    elif fresh and not values.is_meta:
        initialise(values[shard.valid], shard.name, shard.whole, shard.corner, config.model, config.run.seed)
    return values


def recompute_blocks(network: Network, mode: str) -> None:
    """`selective` keeps what is dear to get again: matrix products, attention, and what was sent to this rank."""
    if mode == "none":
        return
    aten = torch.ops.aten
    kept = [
        aten.mm.default,
        aten.addmm.default,
        aten._scaled_dot_product_cudnn_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
        torch.ops.manyheads.grouped_product.default,
    ]
    options = {"context_fn": partial(create_selective_checkpoint_contexts, kept)} if mode == "selective" else {}
    for block in network.all_blocks():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def compile_layers(network: Network) -> None:
    """Blocks of a kind share one compiled graph. ZeRO's hooks on a block stay outside it."""
    network.compiled = True
    # With torch's own random numbers, dropout on a CPU has the same masks whether or not it is compiled.
    options: dict[str, Any] = {"fallback_random": next(network.parameters()).is_cpu}
    # Each kind of block is compiled for training and for evaluation, and Swin alone has a dozen.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    # Otherwise a block with adapters, which are hooks, would take the graph of one without.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    for layer in network.layers.values():
        if isinstance(layer, Block):
            layer.forward = torch.compile(layer.forward, dynamic=False, options=options)
        elif isinstance(layer, Head):
            scorer = layer.adaptive or layer
            scorer.score = torch.compile(scorer.score, dynamic=None if layer.sparse or layer.objective else False)
