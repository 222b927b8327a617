"""Attention weights by layer and head, and their heat maps."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..configs import UserError
from ..model import Batch
from .model import Model

MOST_TOKENS = 256
# Of one weight, in inches; and of a whole picture, in weights.
_CELL, _MOST_CELLS = 0.11, 600_000


class Map(NamedTuple):
    kind: str
    """"self", or in an encoder-decoder "encoder", "decoder" or "cross"."""
    layer: int
    weights_HTS: np.ndarray
    queries: list[str]
    keys: list[str]


@torch.inference_mode()
def attention_maps(model: Model, prompt: str, target: str | None = None) -> list[Map]:
    """An encoder-decoder reads `prompt` as its source, and `target`, by default its own translation."""
    network, tokenizer, end = model.network, model.tokenizer, model.tokenizer.eos_id
    config, encoded, most = network.config, tokenizer.encode_prompt(prompt), min(MOST_TOKENS, model.longest)
    if not config.reads_text:
        raise UserError("this model reads images, and only attention over a text can be drawn")
    ids, source = model.start(encoded) if config.causal and config.head == "tokens" else model.framed(encoded), []
    if config.translates:
        _check_length(source := model.framed(tokenizer.encode(prompt)), most)
        room = most - len(model.start([]))
        ids = model.start(
            model.search([tokenizer.encode(prompt)], room)[0] if target is None else tokenizer.encode(target)
        )
    elif target is not None:
        raise UserError("only an encoder-decoder takes a target; put all the text in the prompt")
    _check_length(ids, most)

    device, found = network.device, dict[nn.Module, Tensor]()
    sources_BS = torch.tensor([source], device=device) if source else None
    network(Batch(torch.tensor([ids], device=device), sources_BS=sources_BS), range(config.blocks + 1), maps=found)
    if not found:
        raise UserError(f"model.mixer={network.config.mixer} has no attention weights to draw")

    own, other = (["<eos>" if i == end else tokenizer.decode([i]) for i in side] for side in (ids, source))
    maps = []
    for name, module in network.named_modules():
        if module in found:
            stack, layer, branch = name.split(".")[:3]
            kind = "cross" if branch == "cross" else stack if stack == "encoder" else "decoder" if source else "self"
            labels = other if kind == "encoder" else own, other if kind in ("encoder", "cross") else own
            maps.append(Map(kind, int(layer), found[module][0].float().cpu().numpy(), *labels))
    return sorted(maps, key=lambda one: ["self", "encoder", "decoder", "cross"].index(one.kind))


def draw_maps(maps: list[Map], path: Path, layers: Sequence[int] = (), heads: Sequence[int] = ()) -> None:
    """A row of heads for each layer, by default all. Queries run down, and keys across."""
    from matplotlib.figure import Figure

    maps = [one for one in maps if one.layer in _chosen("layer", layers, 1 + max(one.layer for one in maps))]
    heads = _chosen("head", heads, len(maps[0].weights_HTS))
    # Lengths are in cells. The margin holds labels, and two cells a title.
    margin = 2 + 0.55 * max(len(_label(token)) for one in maps for token in one.queries + one.keys)
    pitch = max(7, *(len(one.keys) + 1 for one in maps))
    width, height = margin + pitch * len(heads) + 8, sum(len(one.queries) + margin + 2 for one in maps) + 1
    if width * height > _MOST_CELLS:
        raise UserError("the picture would be too large to read; shorten the text, or choose --layer and --head")

    figure = Figure(figsize=(width * _CELL, height * _CELL))
    axes, top = figure.add_axes((0, 0, 1, 1), xlim=(-margin, width - margin), ylim=(height, 0)), 3
    axes.set_axis_off()
    text = {"fontsize": 6, "parse_math": False}
    for kind, layer, weights_HTS, queries, keys in maps:
        bottom = top + len(queries)
        for row, token in enumerate(queries):
            axes.text(-0.3, top + row + 0.5, _label(token), ha="right", va="center", **text)
        for left, head in zip(range(0, pitch * len(heads), pitch), heads, strict=True):
            box = left, left + len(keys), bottom, top
            axes.imshow(weights_HTS[head], "viridis", vmin=0, vmax=1, extent=box, interpolation="nearest")
            title = f"{kind} attention, layer {layer}\n" * (not left) + f"head {head}"
            axes.text(left, top - 0.3, title, weight="bold", **text)
            for column, token in enumerate(keys):
                axes.text(left + column + 0.5, bottom + 0.3, _label(token), rotation=90, ha="center", va="top", **text)
        top = bottom + margin + 2
    scale = axes.inset_axes((pitch * len(heads) + 1, 3, 1, len(maps[0].queries)), transform=axes.transData)
    figure.colorbar(axes.images[0], scale).ax.tick_params(labelsize=6)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(path, dpi=130)


def _check_length(ids: list[int], most: int) -> None:
    if len(ids) > most:
        raise UserError(f"the text has {len(ids)} tokens, and at most {most} can be drawn for this model")


def _chosen(name: str, wanted: Sequence[int], count: int) -> Sequence[int]:
    if missing := [number for number in wanted if not 0 <= number < count]:
        raise UserError(f"there is no {name} {missing[0]}; they are numbered from 0 to {count - 1}")
    return wanted or range(count)


def _label(token: str) -> str:
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in token)
    return shown.strip()[:16] or "·" * min(16, max(1, len(shown)))
