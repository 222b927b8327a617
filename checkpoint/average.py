"""Average the weights of several checkpoints into a new one, in bounded memory."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from ..configs import UserError
from . import store
from .boxes import Box
from .load import load_boxes
from .save import commit, in_files, write_boxes

_FILE_ELEMENTS = 2**28


def average_checkpoints(folders: Sequence[Path], out: Path) -> list[int]:
    """The result has the last one's config and step, and no optimizer state. Returns the steps averaged."""
    if out.exists():
        raise UserError(f"{out} exists; name a new folder")
    manifests = [store.read_manifest(folder) for folder in folders]
    shapes = []
    for folder, manifest in zip(folders, manifests, strict=True):
        if manifest.config.get("lora", {}).get("rank"):
            raise UserError(
                f"{folder} holds LoRA's factors, and the product of their averages is not the average model"
            )
        store.verify(folder, manifest, store.weight_files(manifest))
        shapes.append(store.weight_shapes(folder))
        if (shapes[-1], manifest.tokenizer) != (shapes[0], manifests[0].tokenizer):
            raise UserError(f"{folder} and {folders[0]} differ in shape or tokenizer, so they cannot be averaged")

    shutil.rmtree(store.partial(out), ignore_errors=True)
    store.partial(out).mkdir(parents=True)
    written = []
    for number, names in enumerate(in_files({name: math.prod(at) for name, at in shapes[0].items()}, _FILE_ELEMENTS)):
        group = [(name, shapes[0][name]) for name in names]
        sums, terms = ([Box(name, at, (0,) * len(at), torch.zeros(at)) for name, at in group] for _ in range(2))
        for folder, manifest in zip(folders, manifests, strict=True):
            load_boxes(folder, manifest, {"weights": terms})
            torch._foreach_add_([box.values for box in sums], [box.values for box in terms], alpha=1 / len(folders))
        written.append(write_boxes(store.partial(out), "weights", number, sums))

    last = manifests[-1]
    others = [name for name in last.files if not name.endswith(".safetensors") and name != store.INDEX]
    state = last.state | {"updates": 0, "remembered": 0, "validation": {}}
    files = {name: (folders[-1] / name).read_bytes() for name in others}
    commit(out, last.model_copy(update={"state": state, "kept_as": None}), written, files)
    return [manifest.step for manifest in manifests]
