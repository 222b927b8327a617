"""The weights of any MODEL: into the boxes of any layout, or whole, and grown for a larger vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..configs import ModelConfig
from ..data import Tokenizer
from ..model.adapters import FACTORS
from ..parallel.part import Part
from .boxes import Box, boxes_of
from .foreign import load_imported
from .load import load_boxes
from .source import Native, Source

_TABLES = ("embedding.tokens.weight", "head.weight", "head.bias")


def fill(source: Source, boxes: list[Box]) -> None:
    """The caller has verified the source."""
    if not isinstance(source, Native):
        return load_imported(source, boxes)
    lora = source.run_config.lora
    own = [box for box in boxes if box.name in source.stored or not lora.rank]
    load_boxes(source.folder, source.manifest, {"weights": own})
    for box in boxes if lora.rank else ():
        if box.name not in source.stored:
            _fill_merged(source, box, lora.alpha / lora.rank)


def _fill_merged(source: Native, box: Box, scale: float) -> None:
    """In fp32, since what an adapter adds may be below a weight's last bit in bf16."""
    exact = box._replace(values=torch.empty(box.values.shape))
    fill(source.base, [exact])
    names = factors(box.name)
    if names[0] in source.stored:
        a_RD, b_FR = (read_whole(source, name, source.stored[name]) for name in names)
        exact.values.addmm_(b_FR[box.place[0]], a_RD[:, box.place[1]], alpha=scale)
    box.values.copy_(exact.values)


def factors(weight: str) -> list[str]:
    """The names of A and B in this weight's adapter."""
    return [weight.removesuffix("weight") + factor for factor in FACTORS]


def is_new(weight: str, source: Source, model: ModelConfig) -> bool:
    """Whether a run that starts from `source` makes this weight itself: an adapter's, or a head's or generator's."""
    before = source.config.model
    if weight.endswith(FACTORS) or weight.startswith("head.value."):
        return True
    if weight.startswith("head.classes.out.") or (weight.startswith("head.classes.") and before.head == "replaced"):
        return (before.head, before.labels) != (model.head, model.labels)
    return weight.startswith(("head.", "encoder.", "embedding.source.")) and not source.has(weight)


def read_whole(source: Source, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    box = Box(name, tuple(shape), (0,) * len(shape), torch.empty(shape, dtype=dtype))
    fill(source, [box])
    return box.values


def load_weights(source: Source, part: Part) -> None:
    """Into a network's own weights, where there is no optimizer."""
    weights = (part.weights | part.copies | part.frozen).items()
    fill(source, [box for shard, weight in weights for box in boxes_of(shard, weight.detach().view(-1))])


def fill_grown(source: Source, boxes: list[Box], tokenizer: Tokenizer) -> None:
    """For a model whose `tokenizer` adds to the source's, or whose tables have more rows.

    A new token's row is the mean of those of the old tokens that spell it, and any other the mean of all. So as an
    input it starts near what it stands for, and as an output it is no likelier than the likeliest of its parts.
    """
    if not any(box.name in _TABLES for box in boxes):
        return fill(source, boxes)
    old, rows = source.tokenizer, source.config.model.vocab_size
    known = min(old.vocab_size, rows)
    grown = [box for box in boxes if box.name in _TABLES and (box.whole[0] > rows or tokenizer.vocab_size > known)]
    names = dict.fromkeys(box.name for box in grown)
    fill(source, [box for box in boxes if box.name not in names])
    for name in names:
        size, *width = next(box.whole for box in grown if box.name == name)
        table_VD = read_whole(source, name, (rows, *width))
        table_VD = torch.cat([table_VD, table_VD[:known].mean(0).expand(size - rows, *width)])
        for token in range(known, tokenizer.vocab_size):
            spelling = [number for number in old.encode(tokenizer.decode([token])) if number < known]
            table_VD[token] = (table_VD[spelling] if spelling else table_VD[:known]).mean(0)
        for box in grown:
            if box.name == name:
                box.values.copy_(table_VD[box.place])
