"""Continuous batching: many prompts share each pass, and one that ends gives its row to the next in the queue."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..model import Network
from .decoding import Decoding, can_cache, can_mix
from .products import Products
from .reading import by_length
from .sampling import Sampling

_MOST_ROWS = {"cpu": 64, "cuda": 256}
_PROMPT_TOKENS = {"cpu": 2**9, "cuda": 2**14}
# For keys and values on a CPU. A GPU gives half of what is free.
_CPU_BYTES = 2**32


class Request(NamedTuple):
    ids: list[int]
    """All that the decoder reads before it writes."""
    limit: int
    seed: int = 0
    source: list[int] | None = None
    is_over: Callable[[list[int]], bool] | None = None
    """Another reason to stop, given the new tokens."""


@dataclass
class _Row:
    number: int
    request: Request
    seen: list[int]
    generator: torch.Generator
    new: list[int] = field(default_factory=list)


@dataclass
class Writer:
    network: Network
    context: int | None
    """At most this many tokens are seen; when they are used up, their later half starts anew."""
    vocab_size: int
    ends: Collection[int]
    sampling: Sampling

    def in_order(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Each request's new tokens, as soon as it and all before it are finished."""
        finished, steps = dict[int, list[int]](), self.steps(requests)
        for number, request in enumerate(requests):
            while request.limit and number not in finished:
                other, new, is_over = next(steps)
                if is_over:
                    finished[other] = new
            yield finished.pop(number, [])

    def steps(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[int], bool]]:
        """After every token: its request's number, that one's new tokens so far, and whether they are all."""
        network, context, cached = self.network, self.context or sys.maxsize, can_cache(self.network)
        room, products = self._room(requests), Products(network)
        queue = (
            _Row(number, request, request.ids[-context:], torch.Generator().manual_seed(request.seed))
            for number, request in enumerate(requests)
            if request.limit
        )
        decoding, rows, waiting = Decoding(network, None, room=room), list[_Row](), deque[_Row]()
        while True:
            with products:
                logits = [decoding.append(torch.tensor([row.seen[-1:] for row in rows]))] if rows else []
                # Reading prompts takes a pass of its own, which several should share.
                if (free := room[0] - len(rows)) > room[0] // 8:
                    waiting.extend(row for _, row in zip(range(free - len(waiting)), queue, strict=False))
                    for group, begun, first_BV in self._begin([waiting.popleft() for _ in range(len(waiting))]):
                        if room[0] == 1:
                            decoding = begun
                        else:
                            decoding.join(begun)
                        rows += group
                        logits.append(first_BV)
            if not rows:
                return
            logits_BV = (torch.cat(logits) if logits[1:] else logits[0])[:, : self.vocab_size]
            leaving, tokens = [], self.sampling(logits_BV, [row.generator for row in rows])
            for place, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                row.new.append(token)
                row.seen.append(token)
                _, limit, _, _, says_over = row.request
                is_over = token in self.ends or len(row.new) >= limit or bool(says_over and says_over(row.new))
                if is_over or len(row.seen) > context or not cached:
                    leaving.append(place)
                    row.seen = row.seen[-max(1, context // 2) :] if len(row.seen) > context else row.seen
                    waiting += [] if is_over else [row]
                yield row.number, row.new, is_over
            if leaving:
                rows = [rows[place] for place in decoding.drop(leaving)] if room[0] > 1 else []

    def _begin(self, rows: list[_Row]) -> Iterator[tuple[list[_Row], Decoding, Tensor]]:
        """Read the prompts, in groups of similar length."""
        lengths = [len(row.seen) + len(row.request.source or ()) for row in rows]
        for chosen in by_length(lengths, _PROMPT_TOKENS[self.network.device.type]):
            group = [rows[n] for n in chosen]
            decoding = Decoding(self.network, None, [row.request.source for row in group if row.request.source])
            yield group, decoding, decoding.begin([row.seen for row in group])

    def _room(self, requests: Sequence[Request]) -> tuple[int, int]:
        """For how many sequences at once, and for how many tokens of each."""
        config, weight = self.network.config, next(self.network.parameters())
        if len(requests) < 2 or not can_mix(self.network):
            return 1, 0
        longest = max(len(request.ids) + request.limit for request in requests)
        tokens = min(longest, self.context or longest, 2 * (config.window or longest))
        source = max(len(request.source or ()) for request in requests)
        attentions = sum(config.at(block).mixer == "attention" for block in range(config.encoder_blocks, config.blocks))
        # A cache has a quarter to spare.
        size = 2.5 * attentions * config.kv_heads * config.head_size * weight.itemsize * (tokens + source)
        budget = _CPU_BYTES
        if weight.is_cuda:
            unused = torch.cuda.memory_reserved(weight.device) - torch.cuda.memory_allocated(weight.device)
            budget = (torch.cuda.mem_get_info(weight.device)[0] + unused) // 2
        return max(1, min(len(requests), _MOST_ROWS[weight.device.type], int(budget // max(1, size)))), tokens
