"""Beam search over a batch of N prompts with K beams each, with the length penalty of Wu et al. (2016)."""

from collections.abc import Collection

import torch
from torch import Tensor

from .decoding import Decoding


@torch.inference_mode()
def beam_search(
    decoding: Decoding,
    prompts_NT: Tensor,
    limits: list[int],
    beams: int,
    alpha: float,
    ends: Collection[int],
    vocab_size: int,
) -> list[list[int]]:
    """Each prompt's best continuation, without the id that `ends` it. One that reaches its limit of tokens ends there.

    A prompt leaves the batch once `beams` continuations have ended, or none that goes on can beat the best.
    """

    def penalty(length: int) -> float:
        return ((5 + length) / 6) ** alpha

    logits = decoding.append(prompts_NT)
    device, active = logits.device, list(range(len(limits)))
    # A tokenizer may have added tokens for which the model has no rows.
    vocab_size, end_ids = min(vocab_size, logits.shape[1]), torch.tensor(list(ends), device=device)
    ended: list[list[tuple[float, list[int]]]] = [[] for _ in limits]
    scores_NK = torch.zeros(len(limits), 1, device=device)
    tokens_NKT = torch.zeros(len(limits), 1, 0, dtype=torch.long, device=device)
    while True:
        count, width, length = *scores_NK.shape, tokens_NKT.shape[2] + 1
        totals = scores_NK[..., None] + logits[:, :vocab_size].float().log_softmax(1).view(count, width, -1)
        # A beam ends in at most len(ends) ways, so this many candidates leave enough that go on.
        scores_NC, places_NC = totals.flatten(1).topk(min((1 + len(ends)) * beams, width * vocab_size))
        parents_NC, last_NC = places_NC // vocab_size, places_NC % vocab_size
        prompt_N1 = torch.arange(count, device=device)[:, None]
        candidates_NCT = torch.cat([tokens_NKT[prompt_N1, parents_NC], last_NC[..., None]], 2)

        ends_NC = torch.isin(last_NC, end_ids)
        at_limit_N1 = torch.tensor([[length >= limits[n]] for n in active], device=device)
        for row, rank in ((ends_NC | at_limit_N1) & scores_NC.isfinite())[:, :beams].nonzero().tolist():
            tokens = [token for token in candidates_NCT[row, rank].tolist() if token not in ends]
            ended[active[row]].append((float(scores_NC[row, rank]) / penalty(length), tokens))
        going_on = scores_NC.masked_fill(ends_NC | at_limit_N1, -torch.inf)
        scores_NK, ranks_NK = going_on.topk(min(beams, going_on.shape[1]))

        hopes = [best / penalty(limits[n]) for n, best in zip(active, scores_NK[:, 0].tolist(), strict=True)]
        kept = [
            row
            for row, n in enumerate(active)
            if len(ended[n]) < beams and hopes[row] > max(ended[n], default=[-torch.inf])[0]
        ]
        if not kept:
            return [max(found, default=(0, []))[1] for found in ended]
        active = [active[row] for row in kept]
        scores_NK, tokens_NKT = scores_NK[kept], candidates_NCT[prompt_N1, ranks_NK][kept]
        decoding.select((prompt_N1 * width + parents_NC.gather(1, ranks_NK))[kept].flatten())
        logits = decoding.append(tokens_NKT[..., -1].reshape(-1, 1))
