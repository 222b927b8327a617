"""The losses of preference tuning and contrastive training, as sums."""

import torch
import torch.nn.functional as F
from torch import Tensor


def preference_loss(margins_N: Tensor) -> Tensor:
    """Bradley and Terry's -log sigmoid(r(chosen) - r(rejected)). In DPO, r is beta x log(policy / reference)."""
    return -F.logsigmoid(margins_N).sum()


def advantages(rewards_BT: Tensor, values_BT: Tensor, decay: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2015), undiscounted. Both are zero after an answer's end."""
    errors_BT = rewards_BT + F.pad(values_BT[:, 1:], (0, 1)) - values_BT
    # A_t = error_t + decay x A_(t+1), over spans that double.
    span = 1
    while span < errors_BT.shape[1]:
        errors_BT = errors_BT + decay**span * F.pad(errors_BT[:, span:], (0, span))
        span *= 2
    return errors_BT


def policy_loss(log_ratios_N: Tensor, advantages_N: Tensor, clip: float) -> Tensor:
    """PPO's clipped surrogate (Schulman et al., 2017), negated."""
    ratios_N = log_ratios_N.exp()
    return -torch.minimum(ratios_N * advantages_N, ratios_N.clamp(1 - clip, 1 + clip) * advantages_N).sum()


def value_loss(values_N: Tensor, old_N: Tensor, returns_N: Tensor, clip: float) -> Tensor:
    """Half the squared error, of the value or of that clipped to near the old one, whichever is worse."""
    clipped_N = values_N.clamp(old_N - clip, old_N + clip)
    return torch.maximum((values_N - returns_N).square(), (clipped_N - returns_N).square()).sum() / 2


def contrastive_loss(pairs_N2P: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """For these rows: the mean of choosing an image's caption and a caption's image among all, and how often it won."""
    truth = torch.arange(len(pairs_N2P), device=pairs_N2P.device)[rows].repeat(2)
    logits = torch.cat([pairs_N2P[rows, side] @ pairs_N2P[:, 1 - side].T for side in (0, 1)])
    return F.cross_entropy(logits, truth, reduction="sum") / 2, (logits.argmax(1) == truth).sum() / 2
