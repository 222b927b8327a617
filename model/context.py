"""A batch, and what every block needs to know about it: positions, and which tokens see which."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..configs import ModelConfig
from ..configs.model import SCANS
from .positions import alibi_slopes, distance_buckets, distance_waves, rotation
from .recall import Cache, Memory

# (row, head, query, key) to whether the query sees the key
Visible = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    inputs_BT: Tensor
    targets_BT: Tensor | None = None
    """Negative where a token is not scored."""
    segments_BT: Tensor | None = None
    """A token sees only those of its own segment."""
    sources_BS: Tensor | None = None
    source_segments_BS: Tensor | None = None
    """Pairs are numbered from 1 on both sides, and padding is 0."""
    rows_B: Tensor | None = None
    """Which of the rank's streams each row continues."""
    images_BCHW: Tensor | None = None
    """The stack that reads them has as many ids as they have tokens, whose values do not matter."""
    keys_B: Tensor | None = None
    """What each row's randomness follows from."""
    notes_BTK: Tensor | None = None
    """What a task's objective needs besides the targets."""

    @property
    def real_BT(self) -> Tensor:
        """Where the inputs are not padding."""
        if self.segments_BT is not None:
            return self.segments_BT > 0
        if self.targets_BT is None:
            return torch.ones_like(self.inputs_BT, dtype=torch.bool)
        return (self.targets_BT >= 0).any(1, keepdim=True).expand_as(self.inputs_BT)


class Context(NamedTuple):
    batch: Batch
    positions_T: Tensor
    """(B, T) if the sequences of a cache began at different times."""
    mask: Any
    """None where `causal` says it all, else a FlexAttention block mask or (B, 1, T, S) to add to the scores:
    0 where a query sees a key, and else minus infinity."""
    causal: bool = True
    window: int | None = None
    rotation: tuple[Tensor, Tensor] | None = None
    slopes_H: Tensor | None = None
    waves_SD: Tensor | None = None
    """Transformer-XL's sinusoids, of falling distances."""
    buckets_TS: Tensor | None = None
    """The class of each distance, for which attention has learned a bias."""
    memory_BMD: Tensor | None = None
    cache: Cache | None = None
    maps: dict[nn.Module, Tensor] | None = None
    """If given, each attention leaves its weights (B, H, T, S) here."""
    encoder: "Context | None" = None
    cross: "Context | None" = None

    def shortened(self, length: int) -> "Context":
        """For an image whose patches have been merged."""
        return self._replace(batch=self.batch._replace(inputs_BT=self.batch.inputs_BT[:, :length]))


def make_context(
    config: ModelConfig,
    batch: Batch,
    cache: Cache | None = None,
    memory: Memory | None = None,
    maps: dict[nn.Module, Tensor] | None = None,
    flex: bool = False,
) -> Context:
    """The last stack's context, which holds those of the first and of cross-attention."""
    flex = flex and not cache
    context = _self_attention(config, batch, config.causal, cache, memory, flex)._replace(maps=maps)
    if batch.sources_BS is None:
        return context
    encoder = None
    # After the first pass, a cache has all that the decoder needs of the source.
    if not (cache and cache.length):
        sources = Batch(batch.sources_BS, None, batch.source_segments_BS)
        encoder = _self_attention(config.at(0), sources, False, None, None, flex)._replace(maps=maps)
    if not config.translates:
        return context._replace(encoder=encoder)
    cross = Context(batch, context.positions_T, _cross_mask(batch, flex), False, cache=cache, maps=maps)
    return context._replace(encoder=encoder, cross=cross._replace(encoder=encoder))


def _self_attention(
    config: ModelConfig, batch: Batch, causal: bool, cache: Cache | None, memory: Memory | None, flex: bool
) -> Context:
    (rows, length), device = batch.inputs_BT.shape, batch.inputs_BT.device
    segments_BT, window = batch.segments_BT, config.window
    # Keys before the first query, and how many of them are still empty.
    before = cache.held if cache else memory.size if memory else 0
    empty = memory.size - memory.length if memory else 0
    start = cache.length if cache else before
    positions_T = turns_T = torch.arange(start, start + length, device=device)
    # Each sequence's first key.
    first_B = None
    if cache and any(cache.starts):
        starts_B = torch.tensor(cache.starts).to(device, non_blocking=True)
        turns_T = positions_T - starts_B[:, None]
        # Segments, which can come only with a cache's first tokens, hide the padding and restart positions.
        if segments_BT is None:
            positions_T = turns_T
            first_B = starts_B - cache.forgotten if max(cache.starts) > cache.forgotten else None

    def visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        distance = before + query - key
        seen = distance >= (0 if causal else -length)
        if window:
            seen = seen & (distance.abs() < window)
        if empty:
            seen = seen & (key >= empty)
        if first_B is not None:
            seen = seen & (key >= first_B[row])
        if segments_BT is not None:
            seen = seen & (segments_BT[row, query] == segments_BT[row, key])
        return seen

    mask, keys, position = None, before + length, config.position
    by_row = segments_BT is not None or first_B is not None
    needed = (before and length > 1) or empty or position == "alibi" or by_row or (window or keys) < keys
    if needed and (config.mixer not in SCANS or config.attention_every):
        mask = _mask(visible, rows if by_row else None, length, keys, device, flex)
    context = Context(batch, positions_T, mask, causal, window, cache=cache)
    if position == "rope":
        # The memory's keys are computed again, and turned like the sequence's own.
        return context._replace(rotation=rotation(torch.arange(keys, device=device) if memory else turns_T, config))
    if position == "xl":
        # A cache projects them only when their number doubles.
        distances = 1 << keys.bit_length() if cache else keys
        return context._replace(waves_SD=distance_waves(distances, config.width, config.max_distance, device))
    if position == "t5":
        key_S = torch.arange(keys, device=device)
        return context._replace(buckets_TS=distance_buckets(key_S[before:, None] - key_S, config, causal))
    return context._replace(slopes_H=alibi_slopes(config.heads, device)) if position == "alibi" else context


def _cross_mask(batch: Batch, flex: bool) -> Any:
    if (sources_BS := batch.source_segments_BS) is None:
        return None
    own_BT = torch.ones_like(batch.inputs_BT) if batch.segments_BT is None else batch.segments_BT

    def visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Padding sees everything, since kernels differ on a query that sees nothing.
        return (own_BT[row, query] == sources_BS[row, key]) | (own_BT[row, query] == 0)

    return _mask(visible, *own_BT.shape, sources_BS.shape[1], own_BT.device, flex)  # pyright: ignore[reportCallIssue]


def _mask(visible: Visible, rows: int | None, queries: int, keys: int, device: torch.device, flex: bool) -> Any:
    """`rows` is None if all have the same mask."""
    if flex:
        from torch.nn.attention.flex_attention import create_block_mask

        return torch.compile(create_block_mask)(visible, rows, None, queries, keys, device=device)
    row, query, key = (torch.arange(size, dtype=torch.int32, device=device) for size in (rows or 1, queries, keys))
    seen = visible(row.view(-1, 1, 1, 1), row, query.view(1, 1, -1, 1), key)
    return torch.full_like(seen, -torch.inf, dtype=torch.bfloat16).masked_fill_(seen, 0)
