"""Sequences that grow a token at a time, and the logits of what comes next."""

import torch
from torch import Tensor

from ..configs.fields import is_plugin
from ..model import Batch, Cache, Head, Network, State
from ..model.recall import stacked
from .reading import padded

# Where a model has no limit, a long prompt goes through in pieces of this length, so that memory does not grow with it.
_PIECE = 512


def can_cache(network: Network) -> bool:
    branches = [branch for block in network.all_blocks() for branch in block.branches().values()]
    return all(getattr(branch, "uses_cache", False) for branch in branches)


def can_mix(network: Network) -> bool:
    """Whether sequences of different lengths can share a batch. Plug-ins need not know about padding."""
    return not (is_plugin(network.config.mixer) or is_plugin(network.config.ffn))


def is_endless(network: Network) -> bool:
    """Whether a decoder reads any number of tokens: through Transformer-XL's memory, or a state that decays."""
    config = network.config
    recurs = config.mixer in ("mamba", "rwkv") and not config.attention_every
    return bool(config.memory or (recurs and config.position not in ("learned", "sinusoidal"))) and can_cache(network)


class Decoding:
    """With a `context`, at most that many tokens are seen; when they are used up, their later half starts anew."""

    def __init__(
        self,
        network: Network,
        context: int | None,
        sources: list[list[int]] | None = None,
        room: tuple[int, int] = (0, 0),
    ) -> None:
        self._network, self._context, self._cache = network, context, Cache(room=room)
        self._device, self._cached, self._endless = network.device, can_cache(network), is_endless(network)
        self._tokens_BT: Tensor | None = None
        self._sources: tuple[Tensor, ...] = padded(sources, self._device) if sources else ()

    def begin(self, prompts: list[list[int]]) -> Tensor:
        """The logits (B, V) after these first tokens, which are padded on the left."""
        ids_BT, segments_BT = (x.flip(1) for x in padded([ids[::-1] for ids in prompts], self._device))
        self._cache.starts = [ids_BT.shape[1] - len(ids) for ids in prompts]
        return self.append(ids_BT, segments_BT if any(self._cache.starts) else None)

    @torch.inference_mode()
    def append(self, new_BT: Tensor, segments_BT: Tensor | None = None) -> Tensor:
        """The logits (B, V) after these tokens."""
        new_BT, network = new_BT.to(self._device, non_blocking=True), self._network
        if self._context:
            fresh = self._tokens_BT is None
            seen_BT = new_BT if self._tokens_BT is None else torch.cat([self._tokens_BT, new_BT], 1)
            if seen_BT.shape[1] > self._context:
                seen_BT, fresh = seen_BT[:, -(self._context if fresh else max(1, self._context // 2)) :], True
            if fresh or not self._cached:
                new_BT, self._cache = seen_BT, Cache()
            self._tokens_BT = seen_BT
        for piece in new_BT.split(_PIECE, 1) if self._endless and segments_BT is None else [new_BT]:
            batch = Batch(piece, None, segments_BT, *self._sources)
            state: State = network(batch, range(network.config.blocks + 1), cache=self._cache if self._cached else None)
        assert isinstance(network.head, Head)
        return network.head.logits(state.hidden_BTD[:, -1])  # pyright: ignore[reportPossiblyUnboundVariable]

    @torch.inference_mode()
    def select(self, rows_B: Tensor) -> None:
        """Go on with these sequences, in this order, repeats and all."""
        self._cache.select(rows_B)
        self._sources = tuple(field[rows_B] for field in self._sources)
        self._tokens_BT = None if self._tokens_BT is None else self._tokens_BT[rows_B]

    @torch.inference_mode()
    def drop(self, rows: list[int]) -> list[int]:
        """The last sequences take the places of these. Returns the old place of each that is left."""
        kept = list(range(len(self._cache.starts)))
        for row in sorted(rows, reverse=True):
            kept[row] = kept[-1]
            kept.pop()
        self._cache.keep(kept)
        self._sources = tuple(field[kept] for field in self._sources if kept)
        return kept

    @torch.inference_mode()
    def join(self, other: "Decoding") -> None:
        """Take on the other's sequences, after these. Neither has a `context`."""
        self._cache.join(other._cache)
        both = zip(self._sources, other._sources, strict=False)
        self._sources = tuple(stacked(*fields, 1) for fields in both) or other._sources
