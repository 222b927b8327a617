"""What a network keeps of earlier tokens: Transformer-XL's memory, and the cache for generating."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..configs import ModelConfig


class Memory:
    """For each of a rank's streams, each block's inputs at the last `size` tokens. They carry no gradient."""

    def __init__(
        self, config: ModelConfig, layers: Iterable[int], rows: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.size = config.memory
        self.length = 0
        """How much of it is filled, from the end."""
        shape = rows, self.size, config.width
        self.inputs = {
            layer: torch.zeros(shape, dtype=dtype, device=device) for layer in layers if 0 < layer <= config.blocks
        }

    def exchange(self, layer: int, rows_B: Tensor, x_BTD: Tensor) -> Tensor:
        """What these rows remember, as a copy that recomputation can use again. Then they remember `x_BTD` too."""
        past_BMD = self.inputs[layer][rows_B]
        self.inputs[layer][rows_B] = torch.cat([past_BMD[:, x_BTD.shape[1] :], x_BTD[:, -self.size :]], 1)
        return past_BMD

    def advance(self, tokens: int) -> None:
        """Call when every stream has gone through a sequence."""
        self.length = min(self.size, self.length + tokens)


@dataclass
class Cache:
    """What mixers remember of the tokens before this batch, while generating.

    All sequences end at the same time, `length`, and differ in when they began. So a key's distance from a query is
    the same in every row, and windows and relative positions need to know nothing about rows.
    """

    length: int = 0
    forgotten: int = 0
    """No query reaches a key before this time any more."""
    starts: list[int] = field(default_factory=list)
    """When each sequence began; if empty, all at 0."""
    room: tuple[int, int] = (0, 0)
    """Keys and values are allocated for at least this many sequences and tokens."""
    states: dict[nn.Module, Any] = field(default_factory=dict)
    """Whatever a mixer likes. To be selected or joined, a tensor with a row for each sequence."""
    sources: dict[nn.Module, Tensor] = field(default_factory=dict)
    """Cross-attention's keys and values, as (B, 2, G, S, E)."""
    constants: dict[nn.Module, Tensor] = field(default_factory=dict)
    """What is the same for all sequences."""
    # For each attention, the time of its first key, and room (B, 2, G, S, E) whose first rows are in use.
    _pairs: dict[nn.Module, tuple[int, Tensor]] = field(default_factory=dict)

    @property
    def held(self) -> int:
        return self.length - self.forgotten

    def extend(self, mixer: nn.Module, k_BGTE: Tensor, v_BGTE: Tensor) -> tuple[Tensor, Tensor]:
        """All the keys and values held, followed by these."""
        rows, _, new, _ = k_BGTE.shape
        k_BGSE, v_BGSE = self._span(mixer, rows, self.forgotten, self.length + new, k_BGTE).unbind(1)
        k_BGSE[:, :, self.held :], v_BGSE[:, :, self.held :] = k_BGTE, v_BGTE
        return k_BGSE, v_BGSE

    def advance(self, tokens: int, window: int | None) -> None:
        """Under a window, old keys are dropped a quarter of a window at a time, so the cost of a token is bounded."""
        self.length += tokens
        if window and (surplus := self.held - window) > window // 4:
            self.forgotten += surplus

    def select(self, rows_B: Tensor) -> None:
        """Go on with these sequences, in this order, repeats and all. They must have begun together."""
        self.starts = self.starts[:1] * len(rows_B)
        self._pairs = {mixer: (time, pairs.index_select(0, rows_B)) for mixer, (time, pairs) in self._pairs.items()}
        for held in self.states, self.sources:
            held.update({mixer: state.index_select(0, rows_B) for mixer, state in held.items()})

    def keep(self, rows: list[int]) -> None:
        """Go on with these sequences, in place. Each stays where it is, or comes from past the end of those kept."""
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        pairs = (room[..., self.forgotten - time : self.length - time, :] for time, room in self._pairs.values())
        for state in *pairs, *self.states.values(), *self.sources.values():
            for place, row in moves:
                state[place] = state[row]
        for held in self.states, self.sources:
            held.update({mixer: state[: len(rows)] for mixer, state in held.items()})
        self.starts = [self.starts[row] for row in rows]
        self.forgotten = max(self.forgotten, min(self.starts, default=self.length))

    def join(self, other: "Cache") -> None:
        """Take on the other's sequences, after these. Both must have their `starts`."""
        if not self.length:
            self.length = self.forgotten = other.length
        old, later = len(self.starts), self.length - other.length
        self.starts += [start + later for start in other.starts]
        first = min(self.forgotten, other.forgotten + later)
        for mixer, (time, room) in other._pairs.items():
            pairs = self._span(mixer, len(self.starts), first, self.length, room[:, 0])
            # Keys that are masked must still be finite.
            pairs[:old, ..., : -self.held or None, :], pairs[old:, ..., : -other.held, :] = 0, 0
            pairs[old:, ..., -other.held :, :] = room[..., other.forgotten - time : other.length - time, :]
        self.forgotten = first
        for mixer, state in other.states.items():
            self.states[mixer] = torch.cat([self.states[mixer], state]) if old else state
        for mixer, state in other.sources.items():
            self.sources[mixer] = stacked(self.sources[mixer], state, 3) if old else state

    def _span(self, mixer: nn.Module, rows: int, first: int, last: int, like_BGTE: Tensor) -> Tensor:
        """The room for the times from `first` to `last`. If it ends too soon what is held moves back, or it grows."""
        time, room = self._pairs.get(mixer, (0, None))
        if room is None or rows > len(room) or first < time or last > time + room.shape[3]:
            old, (_, heads, _, size), needed = room, like_BGTE.shape, last - first
            if room is None or rows > len(room) or needed + needed // 8 > room.shape[3]:
                tokens = max(needed, self.room[1]) * 5 // 4 + 8
                room = like_BGTE.new_empty(max(rows, self.room[0]), 2, heads, tokens, size)
            if old is not None and self.held:
                held = old[:rows, ..., self.forgotten - time : self.length - time, :]
                room[: len(held), ..., self.forgotten - first : self.length - first, :] = held.clone()
            time, room = self._pairs[mixer] = first, room
        return room[:rows, ..., first - time : last - time, :]


def stacked(first: Tensor, second: Tensor, dimension: int) -> Tensor:
    """The rows of both, padded with zeros to the same size along this dimension."""
    size, after = max(first.shape[dimension], second.shape[dimension]), (0, 0) * (first.ndim - 1 - dimension)
    return torch.cat([nn.functional.pad(x, (*after, 0, size - x.shape[dimension])) for x in (first, second)])
