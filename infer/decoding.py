"""Sequences that grow a token at a time, and the logits of what comes next."""

import torch
from torch import Tensor, nn

from ..model import Batch, Cache, Network, State

# Under a window, a long prompt goes through in pieces of this length, so that memory does not grow with it.
_PIECE = 512


class Decoding:
    """With a `context`, at most that many tokens are seen; when they are used up, their later half starts anew."""

    def __init__(self, network: Network, context: int | None, sources: list[list[int]] | None = None) -> None:
        self._network, self._context, self._cache = network, context, Cache()
        self._device = device = network.device
        self._cached = self.can_cache(network)
        self._tokens_BT: Tensor | None = None
        self._sources: tuple[Tensor, ...] = ()
        if sources:
            rows = [torch.tensor([source, [1] * len(source)]).T for source in sources]
            self._sources = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device).unbind(2)

    @staticmethod
    def can_cache(network: Network) -> bool:
        branches = [branch for block in network.all_blocks() for branch in block.branches().values()]
        return all(getattr(branch, "uses_cache", False) for branch in branches)

    @torch.inference_mode()
    def append(self, new_BT: Tensor) -> Tensor:
        """The logits (B, V) after these tokens."""
        new_BT, network = new_BT.to(self._device), self._network
        if self._context:
            fresh = self._tokens_BT is None
            seen_BT = new_BT if self._tokens_BT is None else torch.cat([self._tokens_BT, new_BT], 1)
            if seen_BT.shape[1] > self._context:
                seen_BT, fresh = seen_BT[:, -(self._context if fresh else max(1, self._context // 2)) :], True
            if fresh or not self._cached:
                new_BT, self._cache = seen_BT, Cache()
            self._tokens_BT = seen_BT
        pieces = new_BT.split(new_BT.shape[1] if self._context else _PIECE, 1)
        for piece in pieces:
            batch = Batch(piece, None, None, *self._sources)
            state: State = network(batch, range(network.config.blocks + 1), cache=self._cache if self._cached else None)
        return network.head.logits(state.hidden_BTD[:, -1])  # pyright: ignore[reportPossiblyUnboundVariable]

    @torch.inference_mode()
    def select(self, rows_B: Tensor) -> None:
        """Go on with these sequences, in this order, repeats and all."""
        self._cache.select(rows_B)
        self._sources = tuple(field[rows_B] for field in self._sources)
        self._tokens_BT = None if self._tokens_BT is None else self._tokens_BT[rows_B]
