"""The weights of any MODEL: into the boxes of any layout, or whole, and grown for a larger vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data import Tokenizer
from ..parallel.part import Part
from .boxes import Box, boxes_of
from .foreign import load_imported
from .load import load_boxes
from .source import Native, Source

_TABLES = ("embedding.tokens.weight", "head.weight")


def fill(source: Source, boxes: list[Box]) -> None:
    """The caller has verified the source."""
    if isinstance(source, Native):
        load_boxes(source.folder, source.manifest, {"weights": boxes})
    else:
        load_imported(source, boxes)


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
    old, rows = source.tokenizer, source.config.model.vocab_size
    known = min(old.vocab_size, rows)
    grown = [box for box in boxes if box.name in _TABLES and (box.whole[0] > rows or tokenizer.vocab_size > known)]
    names = dict.fromkeys(box.name for box in grown)
    fill(source, [box for box in boxes if box.name not in names])
    for name in names:
        size, width = next(box.whole for box in grown if box.name == name)
        table_VD = read_whole(source, name, (rows, width))
        table_VD = torch.cat([table_VD, table_VD[:known].mean(0).expand(size - rows, -1)])
        for token in range(known, tokenizer.vocab_size):
            spelling = [number for number in old.encode(tokenizer.decode([token])) if number < known]
            table_VD[token] = (table_VD[spelling] if spelling else table_VD[:known]).mean(0)
        for box in grown:
            if box.name == name:
                box.values.copy_(table_VD[box.place])
