"""A head's logits at chosen tokens of whole texts, in batches of similar length."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..configs import UserError
from ..model import Batch, Head, Network
from ..model.heads import LabelHead, ReplacedHead
from .products import Products

BATCH_TOKENS = {"cpu": 2**11, "cuda": 2**15}


def padded(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, with zeros after them, and their segments: 1, and 0 for the padding."""
    longest = max(map(len, sequences))
    ids_BT = torch.tensor([[*ids, *[0] * (longest - len(ids))] for ids in sequences], device=device)
    lengths_B1 = torch.tensor([[len(ids)] for ids in sequences], device=device)
    return ids_BT, (torch.arange(longest, device=device) < lengths_B1).long()


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """The indices, longest first, in batches of at most this many `tokens`, of which a sixteenth may be padding."""
    batch, padding = list[int](), 0
    for n in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        longest = lengths[batch[0] if batch else n]
        padding += longest - lengths[n]
        if batch and (padding > tokens // 16 or longest * (len(batch) + 1) > tokens):
            yield batch
            batch, padding = [], 0
        batch.append(n)
    if batch:
        yield batch


@torch.no_grad()
def read_tokens(network: Network, sequences: Sequence[list[int]], places: Sequence[list[int]]) -> list[Tensor]:
    """For each sequence, (its places, classes or vocabulary) on the CPU."""
    config, device, head, found = network.config, network.device, network.head, dict[int, Tensor]()
    if config.position == "learned" and (length := max(map(len, sequences), default=0)) > config.max_positions:
        raise UserError(f"a text has {length:,} tokens, but model.max_positions={config.max_positions}")
    products = Products(network)
    for chosen in by_length(list(map(len, sequences)), BATCH_TOKENS[device.type]):
        inputs_BT, segments_BT = padded([sequences[n] for n in chosen], device)
        # No token of a causal model sees the padding anyway.
        batch = Batch(inputs_BT, None, None if config.causal else segments_BT)
        with products:
            hidden_BTD = network(batch, range(config.blocks + 1)).hidden_BTD
        x_ND = torch.cat([x_TD[: len(sequences[n])][places[n]] for x_TD, n in zip(hidden_BTD, chosen, strict=True)])
        assert isinstance(head, Head | LabelHead)
        logits = head.classes(head.norm(x_ND)) if isinstance(head, LabelHead | ReplacedHead) else head.logits(x_ND)
        found.update(zip(chosen, logits.float().cpu().split([len(places[n]) for n in chosen]), strict=True))
    return [found[n] for n in range(len(sequences))]
