"""Initial weights. Each value is a function of the seed, the weight's name and its index in the whole tensor.

So any rank, on any device, computes just its own slice, and all layouts start from the same model.
"""

import hashlib
import math

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.derive import has_scaled_embeddings, has_unit_embeddings
from ..configs.fields import is_plugin
from .block import Block, build_branch

_CHUNK = {"cpu": 2**17, "cuda": 2**24}


def key_of(*parts: object) -> int:
    """A seed, below 2^63, that depends on nothing but these parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def initialise(
    part: Tensor, name: str, shape: torch.Size, corner: tuple[int, ...], config: ModelConfig, seed: int
) -> None:
    """Fill `part`, the box that starts at `corner` in the weight of this name and whole shape."""
    if len(shape) == 1:
        part.fill_(0 if "bias" in name else 1)
    elif not (deviation := _deviation(name, shape, config)):
        part.zero_()
    else:
        key, device = key_of(seed, name), part.device
        columns = torch.arange(part.shape[-1], device=device) + corner[-1]
        step = max(1, _CHUNK[device.type] // max(1, len(columns)))
        # Experts are a stack of matrices, which is never cut between them.
        for number, matrix in enumerate(part if part.ndim == 3 else [part]):
            for first in range(0, len(matrix), step):
                rows = (
                    torch.arange(first, min(first + step, len(matrix)), device=device) + corner[-2] + number * shape[-2]
                )
                matrix[first : first + step] = _normal(key, rows[:, None] * shape[-1] + columns).mul_(deviation)


def build_plugins(block: Block, layer: int, config: ModelConfig, seed: int) -> None:
    """Build a block's plug-ins again, off the meta device, so that they start as their authors wrote."""
    for part in "mixer", "ffn":
        if is_plugin(getattr(config.at(layer), part)):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(key_of(seed, layer, part))
                branch: nn.Module = build_branch(config.at(layer), part, layer)
            setattr(block, part, branch)


def _deviation(name: str, shape: torch.Size, config: ModelConfig) -> float:
    output = name.endswith(("mixer.out.weight", "cross.out.weight", "ffn.down.weight", "ffn.down"))
    fan_in = shape[-1] ** -0.5
    if name.endswith(("lora_b", "head.value.weight")):
        return 0
    if name.endswith(("lora_a", "mixer.taps", "mixer.step.weight")):
        # The variance of torch's own layers.
        return fan_in / math.sqrt(3)
    if config.init == "normal" or name.endswith(("distance_bias", "types.weight", "router.weight")):
        return 0.02
    if name.startswith("embedding.tokens.") and has_scaled_embeddings(config):
        return fan_in
    if config.init == "xavier":
        return math.sqrt(2 / sum(shape[-2:]))
    if ".projections." in name or name.startswith(("head.image", "head.text")):
        return fan_in
    if config.init == "gpt2":
        return 0.02 / math.sqrt(2 * config.layers) if output else 0.02
    if is_table(name) and has_unit_embeddings(config):
        return 1
    if name.endswith(".q.weight") and config.attention_scale:
        return fan_in / (config.attention_scale * config.head_size**0.5)
    # Through empty blocks both answers of a pair look alike, so a reward that starts at zero would get no gradient.
    heads = "head.weight", "head.adaptive", *["head.classes.out"] * (config.head != "reward")
    return 0 if output or name.startswith(heads) else fan_in


def is_table(name: str) -> bool:
    """Whether this weight belongs to the embeddings of tokens or of their positions."""
    return name.startswith(("embedding.tokens.", "embedding.positions.", "embedding.source.positions."))


def uniform(key: int | Tensor, indices: Tensor) -> Tensor:
    """In (0, 1), by SplitMix64 (Steele et al., 2014) of each index. `indices` is used up."""
    z = indices.mul_(0x9E3779B97F4A7C15 - 2**64).add_(key)
    for shift, factor in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64):
        # The mask makes the shift of a signed integer a logical one.
        z.bitwise_xor_((z >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    return (z >> 41).bitwise_and_(2**23 - 1).float().add_(0.5).div_(2**23)


def _normal(key: int, indices: Tensor) -> Tensor:
    centred = uniform(key, indices).mul_(2)
    return centred.sub_(2 * (centred > 1)).erfinv_().mul_(math.sqrt(2))
