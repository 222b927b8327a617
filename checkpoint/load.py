"""Fill a rank's boxes from whichever pieces of a checkpoint overlap them. Nothing is unpickled or run."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..configs import UserError
from . import store
from .boxes import Box, Boxes
from .save import piece_key


def load_boxes(folder: Path, manifest: store.Manifest, wanted: Boxes) -> None:
    """The caller has verified the files."""
    index = json.loads((folder / store.INDEX).read_bytes())
    with ExitStack() as stack:
        opened: dict[str, Any] = {}

        def open_file(name: str) -> Any:
            if name not in manifest.files:
                raise store.Damaged(f"{folder} is damaged: {name} is not in its manifest")
            if name not in opened:
                opened[name] = stack.enter_context(safe_open(folder / name, "pt"))
            return opened[name]

        for kind, boxes in wanted.items():
            for box in boxes:
                stored, filled = index.get(kind, {}).get(box.name), 0
                if stored is None or tuple(stored["shape"]) != box.whole:
                    found = f"with shape {stored['shape']}" if stored else "not at all"
                    raise UserError(f"the model needs {box.name} with shape {list(box.whole)}; {folder} has it {found}")
                for file, corner, shape in stored["pieces"]:
                    overlap = _overlap(box, corner, shape)
                    if all(overlap):
                        piece = open_file(file).get_tensor(piece_key(box.name, corner))
                        box.values[_within(overlap, box.corner)] = piece[_within(overlap, corner)]
                        filled += math.prod(map(len, overlap))
                if filled != box.values.numel():
                    raise store.Damaged(f"{folder} is damaged: its pieces do not tile {box.name}")


def _overlap(box: Box, corner: Sequence[int], shape: Sequence[int]) -> list[range]:
    """The indices that both cover, by dimension."""
    sides = zip(box.corner, box.values.shape, corner, shape, strict=True)
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in sides]


def _within(overlap: list[range], corner: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(side.start - at, side.stop - at) for side, at in zip(overlap, corner, strict=True))
