"""A family's table of names, written out for one model."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..configs import ModelConfig
from ..configs.family import Family, Names

_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")
_BUFFERS += (".position_ids", ".token_type_ids", ".relative_position_index")


class Link(NamedTuple):
    theirs: str
    ours: tuple[str, ...]
    """Those that it joins."""
    expert: int | None = None
    """If ours is a stack of matrices, which of them theirs is."""


def links(family: Family, model: ModelConfig) -> list[Link]:
    """For each tensor that they may have. The table does not say which modules have biases, so many do not exist."""
    entries = spelled_out(family, model, {**family.names, **family.spare, **family.head.names})
    kinds = "", ".weight", ".bias"
    return [
        Link(theirs + kind, tuple(name + kind for name in ours), expert)
        for theirs, ours, expert in entries
        for kind in kinds
    ]


def spelled_out(family: Family, model: ModelConfig, names: Names) -> list[Link]:
    """These modules and weights and the family's variants, in each block. A tied head is stored as the embedding."""
    found: dict[str, Link] = {}
    for applies, table in (lambda _: True, names), *family.variants:
        for ours, theirs in table.items():
            for number, block in _places(ours, model):
                if not applies(own := model.at(block)) or (ours == "head.weight" and model.tie_embeddings):
                    continue
                starts = [0, *(count for count in model.merges if count <= block)]
                for expert in range(own.experts) if "{expert}" in theirs else [None]:
                    name = theirs.format(number, stage=len(starts) - 1, within=block - starts[-1], expert=expert)
                    found[name] = Link(
                        name, (*(found[name].ours if name in found else ()), ours.format(number)), expert
                    )
    return list(found.values())


def _places(ours: str, model: ModelConfig) -> Iterator[tuple[int, int]]:
    """The blocks that have this module, by their number in their stack and in the model."""
    first, count = (0, model.encoder_blocks) if ours.startswith("encoder.") else (model.encoder_blocks, model.layers)
    numbers = range(count) if "{}" in ours else [0]
    if ".final_norm" in ours:
        numbers = [count - 1]
    elif ".merge." in ours:
        numbers = [merge - 1 for merge in model.merges]
    return ((number, first + number) for number in numbers)


def copies(family: Family, model: ModelConfig) -> dict[str, str]:
    """The family's, and a tied head."""
    head = family.head.names.get("head.weight") if model.tie_embeddings else None
    return dict(family.copies) | ({head: f"{family.names['embedding.tokens']}.weight"} if head else {})


def modern(name: str) -> str:
    """The oldest files have TensorFlow's names for a norm's weight and bias."""
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))


def is_buffer(name: str) -> bool:
    """Old releases of `transformers` saved masks, frequencies and indices among the weights."""
    return name.endswith(_BUFFERS)
