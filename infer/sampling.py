"""Choose the next token from its logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..configs import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 0.95

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"the temperature is {self.temperature}; use 0 for greedy decoding, or more")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k is {self.top_k}; use 1 or more")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p is {self.top_p}; use more than 0 and at most 1")

    def __call__(self, logits_V: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits_V.argmax())
        logits_K, ids_K = logits_V.float().topk(min(self.top_k or len(logits_V), len(logits_V)))
        chances_K = ((logits_K - logits_K[0]) / self.temperature).softmax(0)
        # The fewest tokens whose chances add up to top_p; one uniform draw then picks among them.
        cumulative_K = chances_K.cumsum(0)
        cumulative_K = cumulative_K[: int((cumulative_K < self.top_p).sum()) + 1]
        draw = float(torch.rand((), generator=generator)) * cumulative_K[-1]
        return int(ids_K[(cumulative_K[:-1] <= draw).sum()])
