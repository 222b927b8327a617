"""Write any MODEL as a folder that `transformers` and vLLM load, in bounded memory."""

import json
import logging
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from ..configs import Config, Failure, UserError
from ..configs.families import FAMILIES
from ..configs.family import Family
from ..configs.fields import user_path
from ..configs.translate import CONFIG_FILE, to_transformers
from ..data.huggingface import HuggingFace
from ..data.portable import portable_files
from ..data.tokenizer import Numbers
from ..model import Network
from . import store
from .card import model_card
from .foreign import join
from .names import links
from .save import in_files, write_tensors
from .source import (
    GENERATION_FILE,
    WEIGHT_INDEX,
    WEIGHTS,
    Imported,
    Source,
    open_source,
    prompt_prefix,
    trained_context,
)
from .weights import read_whole

log = logging.getLogger("manyheads")

DTYPES = ("float32", "bfloat16", "float16")
FILE_BYTES = 2 * 10**9


def export(model: str | Path, out: str | Path, dtype: str | None = None) -> dict[str, Any]:
    """`out` appears whole or not at all. By default the weights keep their type, which in a checkpoint is float32."""
    out = user_path(out).resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir()) and out != Path.cwd()):
        raise UserError(f"{out} exists; name a new folder")
    if dtype not in (None, *DTYPES):
        raise UserError(f"cannot export in {dtype}; use {', '.join(DTYPES)}")
    source = open_source(model)
    try:
        config, settings = _as_transformers(source)
        files = _tokenizer_files(source, config)
    except UserError as error:
        raise UserError(f"cannot export {model}: {error}") from None
    source.verify()

    family, dtype = FAMILIES[settings["model_type"]].with_head(config.model.head), dtype or _stored_dtype(source)
    ids = {name: settings.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = source.generation or ids if isinstance(source, Imported) else ids
    files[CONFIG_FILE] = _json(settings | {"dtype": dtype, "torch_dtype": dtype})
    files[GENERATION_FILE] = _json(generation)
    files["README.md"] = model_card(source, config, family, out.name, dtype).encode(errors="replace")

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".export-", out.parent) as temporary:
        folder = Path(temporary, "model")
        folder.mkdir()
        try:
            size = _write_weights(source, config, family, getattr(torch, dtype), folder)
        except SafetensorError as error:
            raise Failure(f"could not write {out}: {error}") from None
        for name, content in files.items():
            store.write_durably(folder / name, content)
        folder.rename(out)  # This fails if files have appeared there meanwhile.
    store.sync(out.parent)
    return {"out": str(out), "architecture": family.architecture, "dtype": dtype, "bytes": size}


def _as_transformers(source: Source) -> tuple[Config, dict[str, Any]]:
    """The config of the model as it is exported, and its config.json."""
    config, tokenizer = source.config, source.tokenizer
    if isinstance(source, Imported):
        kept = {key: value for key, value in source.settings.items() if not key.endswith("name_or_path")}
        return config, kept | {"architectures": [source.family.architecture]}
    if config.model.position != "learned":
        config = config.replace({"model.max_positions": trained_context(config)})
    settings = to_transformers(config.model)
    own_class = tokenizer.settings.get("tokenizer_class") if isinstance(tokenizer, HuggingFace) else None
    if settings["model_type"] == "qwen2" and not str(own_class).startswith("Qwen2"):
        # `transformers` gives every Qwen2 the rules of Qwen's own tokenizer. As a Llama it has more biases, of zero.
        config = config.replace({"model.bias": "attention"})
        settings = to_transformers(config.model)
    bos = (prompt_prefix(config, tokenizer) or [tokenizer.start_id])[0]
    return config, settings | {"bos_token_id": bos, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}


def _tokenizer_files(source: Source, config: Config) -> dict[str, bytes]:
    if isinstance(source.tokenizer, Numbers):
        log.warning(f"warning: {source.name} knows only token ids, so it is exported without a tokenizer")
        return {}
    return portable_files(source.tokenizer, prompt_prefix(config, source.tokenizer), config.model.max_positions)


def _stored_dtype(source: Source) -> str:
    """Where types are mixed, float32 loses nothing."""
    found = {stored.dtype for stored in source.tensors.values()} if isinstance(source, Imported) else set()
    return found.pop() if len(found) == 1 else "float32"


def _write_weights(source: Source, config: Config, family: Family, dtype: torch.dtype, folder: Path) -> int:
    """At most one file's tensors are in memory at a time."""
    shapes = {name: weight.shape for name, weight in Network(config.model).named_parameters()}
    stored = dict(Network(source.config.model).named_parameters())
    joined = {theirs: ours for theirs, ours, _ in links(family, config.model) if ours[0] in shapes}
    sizes = {theirs: dtype.itemsize * sum(math.prod(shapes[name]) for name in ours) for theirs, ours in joined.items()}

    def read(name: str) -> Tensor:
        if name not in stored:
            return torch.zeros(shapes[name], dtype=dtype)
        tensor = read_whole(source, name, shapes[name], dtype)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise UserError(f"cannot export {source.name}: {name} is not finite in {dtype}")
        return tensor

    groups, places = list(in_files(sizes, FILE_BYTES)), {}
    for number, group in enumerate(groups, 1):
        name = WEIGHTS if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors = {theirs: join(list(map(read, joined[theirs])), theirs, family, config.model) for theirs in group}
        write_tensors(folder / name, tensors, {"format": "pt"})
        del tensors
        places |= dict.fromkeys(group, name)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        store.write_durably(folder / WEIGHT_INDEX, _json(index))
    return sum(sizes.values())


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
