"""Tensors in the shapes of `transformers`: some are transposed or reshaped, and some join several of ours."""

import math
from collections.abc import Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from ..configs import ModelConfig, UserError
from ..configs.family import Family
from ..model.heads import MAX_LOGIT_SCALE
from .boxes import Box
from .imported import Imported
from .names import Link


def join(tensors: Sequence[Tensor], theirs: str, family: Family, model: ModelConfig) -> Tensor:
    """Their tensor of this name, from its parts."""
    tensor = _turned(join_rows(tensors, family, model), theirs, family)
    if (shape := _their_shape(theirs, family, model)) is not None:
        tensor = tensor.reshape(shape)
    return tensor.contiguous()


def join_rows(tensors: Sequence[Tensor], family: Family, model: ModelConfig) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.stack([part.unflatten(0, (_groups(family, model), -1)) for part in tensors], 1).flatten(0, 2)


def load_imported(source: Imported, boxes: Sequence[Box]) -> None:
    """One tensor at a time, mapped from its file, so that only the pages under these boxes are read."""
    for box in boxes:
        _require(source, box.name)
        for link in source.links[box.name]:
            if link.expert is None:
                box.values.copy_(_our_tensor(source, link, box.name, box.whole)[box.place])
                _compare_copies(source, link, box)
            elif 0 <= (row := link.expert - box.corner[0]) < len(box.values):
                box.values[row] = _our_tensor(source, link, box.name, box.whole[1:])[box.place[1:]]
        if box.name == "embedding.tokens.weight":
            for name in source.tensors.keys() & source.family.zeros:
                if _stored(source, name).any():
                    raise UserError(f"cannot import {source.name}: its {name} is not zero")
        if box.name == "head.logit_scale" and box.values.min() > MAX_LOGIT_SCALE:
            raise UserError(f"cannot import {source.name}: its logit_scale is above {MAX_LOGIT_SCALE}")


def _require(source: Imported, weight: str) -> None:
    if source.has(weight):
        return
    name = source.links[weight][0].theirs if weight in source.links else weight
    if weight not in source.links or (weight.startswith("head.") and source.is_bare):
        raise UserError(
            f"{source.name} was saved without the head that this needs: it lacks {name}. "
            "A run can start from it, as model.pretrained, and train one"
        )
    raise UserError(f"cannot import {source.name}: it lacks {name}")


def _our_tensor(source: Imported, link: Link, ours: str, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `join`."""
    family, model, count = source.family, source.config.model, len(link.ours)
    stored = _stored(source, link.theirs)
    tensor = _turned(stored, link.theirs, family)
    if tensor.numel() == count * math.prod(shape):
        if _their_shape(link.theirs, family, model) is not None:
            return tensor.reshape(shape)
        if tensor.shape == (count * shape[0], *shape[1:]):
            groups = _groups(family, model) if count > 1 else 1
            return tensor.unflatten(0, (groups, count, -1))[:, link.ours.index(ours)].flatten(0, 1)
    raise UserError(f"cannot import {source.name}: {link.theirs} of shape {list(stored.shape)} defies its config")


def _compare_copies(source: Imported, link: Link, box: Box) -> None:
    for other, usual in source.copies.items():
        if usual == source.short(link.theirs) and source.tensors.get(other) not in (None, source.tensors[usual]):
            copy, original = _stored(source, other), _stored(source, usual)
            if copy.shape != original.shape or not copy[box.place].equal(original[box.place]):
                raise UserError(f"cannot import {source.name}: its {other} differs from {usual}, to which it is tied")


def _stored(source: Imported, name: str) -> Tensor:
    stored = source.tensors[source.short(name)]
    with safe_open(source.folder / stored.file, "pt") as file:
        return file.get_tensor(stored.key)


def _their_shape(theirs: str, family: Family, model: ModelConfig) -> list[int] | None:
    shape = next((shape for end, shape in family.shapes.items() if theirs.endswith(end)), None)
    return None if shape is None else [getattr(model, size) if isinstance(size, str) else size for size in shape]


def _groups(family: Family, model: ModelConfig) -> int:
    return model.heads if family.joined_by_head else 1


def _turned(tensor: Tensor, theirs: str, family: Family) -> Tensor:
    return tensor.t() if theirs.removesuffix(".weight").endswith(family.transposed) else tensor
