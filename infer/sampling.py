"""Choose the next token from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configs import UserError

_BLOCK = 256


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

    @torch.inference_mode()
    def __call__(self, logits_BV: Tensor, generators: Sequence[torch.Generator]) -> list[int]:
        """A token for each row, which depends on no generator but its own."""
        if self.temperature == 0 or self.top_k == 1:
            return logits_BV.argmax(1).tolist()
        x_BV = logits_BV.float()
        weights_BV = (x_BV - x_BV.amax(1, keepdim=True)).div_(max(self.temperature, 1e-30)).exp_()
        if self.top_k and self.top_k < x_BV.shape[1]:
            weights_BV.masked_fill_(x_BV < x_BV.topk(self.top_k, sorted=False).values.amin(1, keepdim=True), 0)
        tokens_B = _draw(weights_BV, generators)
        if self.top_p == 1:
            return tokens_B.tolist()
        # Top-p without a sort: a token is refused if the likelier ones already add up to p, and one of those is drawn.
        enough_B, rows = self.top_p * weights_BV.sum(1), list(range(len(generators)))
        while True:
            weights_BV.mul_(weights_BV > weights_BV.gather(1, tokens_B[rows, None]))
            likelier_B = weights_BV.sum(1)
            if not (refused := ((likelier_B >= enough_B[rows]) & (likelier_B > 0)).nonzero()[:, 0].tolist()):
                return tokens_B.tolist()
            weights_BV, rows = weights_BV[refused], [rows[place] for place in refused]
            tokens_B[rows] = _draw(weights_BV, [generators[row] for row in rows])


def _draw(weights_BV: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """A block of ids and then one of its ids, each as the greatest weight over an exponential variate.

    Unlike a place in the cumulative sum, that hardly ever moves with the rounding, which differs between batches.
    """
    padding = -weights_BV.shape[1] % _BLOCK
    weights_BNK = (F.pad(weights_BV, (0, padding)) if padding else weights_BV).unflatten(1, (-1, _BLOCK))
    draws = torch.stack([torch.rand(weights_BNK.shape[1] + _BLOCK, generator=generator) for generator in generators])
    noise = draws.clamp_min_(1e-30).log_().neg_().to(weights_BV.device, non_blocking=True)
    block_B = (weights_BNK.sum(2) / noise[:, _BLOCK:]).argmax(1)
    weights_BK = weights_BNK.take_along_dim(block_B[:, None, None], 1)[:, 0]
    return (block_B * _BLOCK + (weights_BK / noise[:, :_BLOCK]).argmax(1)).clamp_max_(weights_BV.shape[1] - 1)
