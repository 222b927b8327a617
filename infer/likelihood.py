"""The log-probabilities of continuations. Those of one context go through it together, and only once."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from ..model import Batch, Cache, Head, Network
from .decoding import can_cache
from .model import Model
from .reading import padded

# Tokens in a batch, and rows of logits at a time.
_BATCH_TOKENS = {"cpu": 2**12, "cuda": 2**15}
_LOGIT_ROWS = {"cpu": 2**8, "cuda": 2**11}

Pair = tuple[list[int], list[int]]


class _Row(NamedTuple):
    context: tuple[int, ...]
    targets: list[int]
    source: tuple[int, ...]
    number: int


def log_likelihoods(model: Model, pairs: Sequence[Pair], longest: int) -> list[tuple[float, bool]]:
    """For each (context, continuation): the summed log-probability, and whether greedy decoding would write it.

    A context is cut from the left to fit in `longest` tokens. An encoder-decoder takes it as the source.
    """
    rows, results = [], [(0.0, True)] * len(pairs)
    for number, (context, targets) in enumerate(pairs):
        if targets and model.config.model.translates:
            rows.append(_Row(tuple(model.start([])), targets, tuple(model.framed(context, longest)), number))
        elif targets:
            rows.append(_Row(tuple(context[-(longest + 1 - len(targets)) :]), targets, (), number))
    rows.sort(key=lambda row: (-len(row.context), -len(row.source), row.context))
    for batch in _batches(rows, _BATCH_TOKENS[model.network.device.type]):
        for row, result in zip(batch, _score(model.network, batch), strict=True):
            results[row.number] = result
    return results


def _batches(rows: list[_Row], tokens: int) -> Iterator[list[_Row]]:
    """Contexts in a batch differ little in length, since only as much as the shortest is shared."""
    batch: list[_Row] = []
    width = 0
    for context, alike in groupby(rows, lambda row: row.context):
        for row in alike:
            length = len(context) + len(row.targets) + len(row.source)
            shorter = batch and len(batch[0].context) - len(context) > max(2, len(context) // 16)
            if batch and (shorter or max(width, length) * (len(batch) + 1) > tokens):
                yield batch
                batch, width = [], 0
            batch.append(row)
            width = max(width, length)
    if batch:
        yield batch


@torch.inference_mode()
def _score(network: Network, rows: list[_Row]) -> list[tuple[float, bool]]:
    device, layers = network.device, range(network.config.blocks + 1)
    cache, shared = None, len(rows[-1].context) - 1
    starts = {start: place for place, start in enumerate(dict.fromkeys(row.context[:shared] for row in rows))}
    if shared and len(starts) < len(rows) and not rows[0].source and can_cache(network):
        network(Batch(padded(list(starts), device)[0]), layers, cache=(cache := Cache()))
        cache.select(torch.tensor([starts[row.context[:shared]] for row in rows], device=device))
    else:
        shared = 0

    # Padding comes last, where no token of a causal model sees it.
    batch = Batch(padded([[*row.context[shared:], *row.targets[:-1]] for row in rows], device)[0])
    if rows[0].source:
        batch = Batch(batch.inputs_BT, None, None, *padded([row.source for row in rows], device))
    hidden_BTD = network(batch, layers, cache=cache).hidden_BTD
    spans = [
        x_TD[len(row.context) - 1 - shared :][: len(row.targets)] for x_TD, row in zip(hidden_BTD, rows, strict=True)
    ]
    targets_N = torch.tensor([target for row in rows for target in row.targets], device=device)

    assert isinstance(network.head, Head)
    scores, size = [], _LOGIT_ROWS[device.type]
    for x_ND, wanted_N in zip(torch.cat(spans).split(size), targets_N.split(size), strict=True):
        logits_NV = network.head.logits(x_ND).float()
        chosen_N = logits_NV.gather(1, wanted_N[:, None])[:, 0]
        scores.append(torch.stack([chosen_N - logits_NV.logsumexp(1), logits_NV.argmax(1) == wanted_N], 1))
    by_row = torch.cat(scores).cpu().double().split([len(row.targets) for row in rows])
    return [(float(scores_T2[:, 0].sum()), bool(scores_T2[:, 1].all())) for scores_T2 in by_row]
