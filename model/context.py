"""A batch, and what every block needs to know about it: positions, and which tokens see which."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from .positions import alibi_slopes, rotation


class Batch(NamedTuple):
    inputs_BT: Tensor
    targets_BT: Tensor | None = None
    """Negative where a token is not scored."""
    segments_BT: Tensor | None = None
    """A token sees only those of its own segment."""


@dataclass
class Cache:
    """What mixers remember of the `length` tokens before this batch, while generating."""

    capacity: int
    length: int = 0
    states: dict[nn.Module, Any] = field(default_factory=dict)


class Context(NamedTuple):
    batch: Batch
    positions_T: Tensor
    mask: Any
    """None where attention is plainly causal, else a FlexAttention block mask or booleans (B, 1, T, S)."""
    rotation: tuple[Tensor, Tensor] | None
    slopes_H: Tensor | None
    cache: Cache | None


def make_context(config: ModelConfig, batch: Batch, cache: Cache | None, flex: bool) -> Context:
    (rows, length), device = batch.inputs_BT.shape, batch.inputs_BT.device
    start = cache.length if cache else 0
    keys_S = torch.arange(start + length, device=device)
    positions_T, segments_BT, window = keys_S[start:], batch.segments_BT, config.window

    def visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query
        if window:
            seen = seen & (query - key < window)
        if segments_BT is not None:
            seen = seen & (segments_BT[row, query] == segments_BT[row, key])
        return seen

    alibi = config.position == "alibi"
    if not (start or alibi or segments_BT is not None or (window and window < length)):
        mask = None
    elif flex:
        from torch.nn.attention.flex_attention import create_block_mask

        distinct_rows = None if segments_BT is None else rows
        mask = torch.compile(create_block_mask)(visible, distinct_rows, None, length, length, device=device)
    else:
        row = torch.arange(rows, device=device).view(-1, 1, 1, 1)
        mask = visible(row, row, positions_T.view(1, 1, -1, 1), keys_S)
    return Context(
        batch,
        positions_T,
        mask,
        rotation(positions_T, config.head_size, config.rope_base) if config.position == "rope" else None,
        alibi_slopes(config.heads, device) if alibi else None,
        cache,
    )
