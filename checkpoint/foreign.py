"""Tensors in the shapes of `transformers`: some are transposed, and some join several of ours."""

from collections.abc import Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from ..configs import ModelConfig, UserError
from ..configs.families import Family
from .boxes import Box
from .names import parts
from .source import Imported


def join(tensors: Sequence[Tensor], theirs: str, family: Family, model: ModelConfig) -> Tensor:
    """Their tensor of this name, from its parts."""
    tensor = tensors[0]
    if len(tensors) > 1:
        tensor = torch.stack([part.unflatten(0, (_groups(family, model), -1)) for part in tensors], 1).flatten(0, 2)
    return _turned(tensor, theirs, family).contiguous()


def split(tensor: Tensor, count: int, theirs: str, family: Family, model: ModelConfig) -> list[Tensor]:
    """The inverse of `join`."""
    tensor = _turned(tensor, theirs, family)
    if count == 1:
        return [tensor]
    return [part.flatten(0, 1) for part in tensor.unflatten(0, (_groups(family, model), count, -1)).unbind(1)]


def load_imported(source: Imported, boxes: Sequence[Box]) -> None:
    """One tensor at a time, mapped from its file, so that only the pages under these boxes are read."""
    family, model = source.family, source.config.model
    places = {ours: (theirs, joined) for theirs, joined in parts(family, model).items() for ours in joined}
    for box in boxes:
        theirs, joined = places[box.name]
        stored = _stored(source, theirs)
        whole = split(stored, len(joined), theirs, family, model)[joined.index(box.name)]
        if whole.shape != box.whole:
            raise UserError(f"cannot import {source.name}: {theirs} of shape {list(stored.shape)} defies its config")
        box.values.copy_(whole[box.place])
        if box.name == "embedding.tokens.weight" and model.tie_embeddings:
            head = f"{family.names['head']}.weight"
            if head in source.tensors and not _stored(source, head)[box.place].equal(whole[box.place]):
                raise UserError(f"cannot import {source.name}: it sets tie_word_embeddings, but its {head} differs")


def _stored(source: Imported, name: str) -> Tensor:
    if not (stored := source.tensors.get(name.removeprefix(source.family.base))):
        raise UserError(f"cannot import {source.name}: it lacks {name}")
    with safe_open(source.folder / stored.file, "pt") as file:
        return file.get_tensor(stored.key)


def _groups(family: Family, model: ModelConfig) -> int:
    return model.heads if family.joined_by_head else 1


def _turned(tensor: Tensor, theirs: str, family: Family) -> Tensor:
    return tensor.t() if theirs.split(".")[-2] in family.transposed else tensor
