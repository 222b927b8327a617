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
    """What mixers remember of the `length` tokens before this batch, while generating."""

    length: int = 0
    forgotten: int = 0
    """The first tokens, which no window reaches any more and whose keys are gone."""
    states: dict[nn.Module, Any] = field(default_factory=dict)
    """Whatever a mixer likes. Beam search needs a tensor with a row for each sequence."""
    constants: dict[nn.Module, Tensor] = field(default_factory=dict)
    """What is the same for all sequences."""
    _pairs: dict[nn.Module, Tensor] = field(default_factory=dict)

    @property
    def held(self) -> int:
        return self.length - self.forgotten

    def extend(self, mixer: nn.Module, k_BGTE: Tensor, v_BGTE: Tensor) -> tuple[Tensor, Tensor]:
        """All the keys and values held, followed by these. Their room doubles when it runs out."""
        (rows, heads, new, size), held = k_BGTE.shape, self.held
        pairs = self._pairs.get(mixer)
        if pairs is None or pairs.shape[3] < held + new:
            grown = k_BGTE.new_empty(rows, 2, heads, max(2 * held, held + new + 7), size)
            if pairs is not None:
                grown[..., :held, :] = pairs[..., :held, :]
            pairs = self._pairs[mixer] = grown
        k_BGSE, v_BGSE = pairs[..., : held + new, :].unbind(1)
        k_BGSE[:, :, held:], v_BGSE[:, :, held:] = k_BGTE, v_BGTE
        return k_BGSE, v_BGSE

    def advance(self, tokens: int, window: int | None) -> None:
        """Under a window, old keys are dropped a quarter of a window at a time, so the cost of a token is bounded."""
        self.length += tokens
        if window and (surplus := self.held - window) > window // 4:
            for pairs in self._pairs.values():
                pairs[..., :window, :] = pairs[..., surplus : self.held, :].clone()
            self.forgotten += surplus

    def select(self, rows_B: Tensor) -> None:
        """Go on with these sequences, in this order, repeats and all."""
        for held in self._pairs, self.states:
            held.update({mixer: state.index_select(0, rows_B) for mixer, state in held.items()})
