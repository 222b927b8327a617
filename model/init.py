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
from .layers import Block, build_branch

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
        columns = torch.arange(part.shape[1], device=device) + corner[1]
        step = max(1, _CHUNK[device.type] // max(1, len(columns)))
        for first in range(0, len(part), step):
            rows = torch.arange(first, min(first + step, len(part)), device=device) + corner[0]
            part[first : first + step] = _normal(key, rows[:, None] * shape[1] + columns).mul_(deviation)


def build_plugins(block: Block, layer: int, config: ModelConfig, seed: int) -> None:
    """Build a block's plug-ins again, off the meta device, so that they start as their authors wrote."""
    for part in "mixer", "ffn":
        if is_plugin(getattr(config, part)):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(key_of(seed, layer, part))
                branch: nn.Module = build_branch(config, part, layer)
            setattr(block, part, branch)


def _deviation(name: str, shape: torch.Size, config: ModelConfig) -> float:
    output = name.endswith(("mixer.out.weight", "cross.out.weight", "ffn.down.weight"))
    if config.init == "normal":
        return 0.02
    if name.startswith("embedding.tokens.") and has_scaled_embeddings(config):
        return shape[1] ** -0.5
    if config.init == "xavier":
        return math.sqrt(2 / sum(shape))
    if ".projections." in name:
        return shape[1] ** -0.5
    if config.init == "gpt2":
        return 0.02 / math.sqrt(2 * config.layers) if output else 0.02
    if name.startswith("embedding.") and has_unit_embeddings(config):
        return 1
    return 0 if output or name.startswith("head.") else shape[1] ** -0.5


def _normal(key: int, indices: Tensor) -> Tensor:
    """SplitMix64 (Steele et al., 2014) of each index, through the inverse of the normal distribution."""
    z = indices.mul_(0x9E3779B97F4A7C15 - 2**64).add_(key)
    for shift, factor in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64):
        # The mask makes the shift of a signed integer a logical one.
        z.bitwise_xor_((z >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    uniform = (z >> 41).float().add_(0.5).div_(2**22)
    return uniform.erfinv_().mul_(math.sqrt(2))
