"""Write any MODEL as a folder that `transformers` and vLLM load, in bounded memory, or a LoRA run for `peft`."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..configs import Failure, UserError
from ..configs.fields import user_path
from . import store
from .adapter import ADAPTER_WEIGHTS, Adapter, adapter_of
from .card import model_card
from .conversion import Conversion, convert
from .imported import WEIGHT_INDEX, WEIGHTS, Imported
from .preprocessing import as_json
from .save import in_files, write_tensors
from .source import Native, Source, open_source

log = logging.getLogger("manyheads")

DTYPES = ("float32", "bfloat16", "float16")
FILE_BYTES = 2 * 10**9


def export(model: str | Path, out: str | Path, dtype: str | None = None, *, adapter: bool = False) -> dict[str, Any]:
    """`out` appears whole or not at all. By default the weights keep their type, which in a checkpoint is float32.

    A LoRA run is merged into the model that it started from, or with `adapter` written alone.
    """
    out = user_path(out).resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir()) and out != Path.cwd()):
        raise UserError(f"{out} exists; name a new folder")
    if dtype not in (None, *DTYPES):
        raise UserError(f"cannot export in {dtype}; use {', '.join(DTYPES)}")
    source = open_source(model)
    try:
        form = adapter_of(source) if adapter else convert(source)
        files = form.files(dtype := dtype or _stored_dtype(source))
    except UserError as error:
        raise UserError(f"cannot export {model}: {error}") from None
    source.verify()
    card = model_card(source, form.config, form.family, out.name, dtype, adapter)
    files["README.md"] = card.encode(errors="replace")

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".export-", out.parent) as temporary:
        folder, kind = Path(temporary, "model"), getattr(torch, dtype)
        folder.mkdir()
        try:
            size = _write_adapter(form, kind, folder) if isinstance(form, Adapter) else _write_model(form, kind, folder)
        except SafetensorError as error:
            raise Failure(f"could not write {out}: {error}") from None
        for name, content in files.items():
            store.write_durably(folder / name, content)
        folder.rename(out)  # This fails if files have appeared there meanwhile.
    store.sync(out.parent)
    if isinstance(form, Adapter) and isinstance(base := form.source.base, Native):
        log.warning(f"note: this adapter goes on the export of {base.name}")
    return {"out": str(out), "architecture": form.family.architecture, "dtype": dtype, "bytes": size}


def _stored_dtype(source: Source) -> str:
    """Where types are mixed, float32 loses nothing."""
    found = {stored.dtype for stored in source.tensors.values()} if isinstance(source, Imported) else set()
    return found.pop() if len(found) == 1 and found <= set(DTYPES) else "float32"


def _write_model(conversion: Conversion, dtype: torch.dtype, folder: Path) -> int:
    """At most one file's tensors are in memory at a time."""
    links = {link.theirs: link for link in conversion.links}
    sizes = {theirs: dtype.itemsize * conversion.size(link) for theirs, link in links.items()}
    groups, places = list(in_files(sizes, FILE_BYTES)), {}
    for number, group in enumerate(groups, 1):
        name = WEIGHTS if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors = {theirs: conversion.tensor(links[theirs], dtype) for theirs in group}
        write_tensors(folder / name, tensors, {"format": "pt"})
        del tensors
        places |= dict.fromkeys(group, name)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        store.write_durably(folder / WEIGHT_INDEX, as_json(index))
    return sum(sizes.values())


def _write_adapter(adapter: Adapter, dtype: torch.dtype, folder: Path) -> int:
    tensors = adapter.tensors(dtype)
    write_tensors(folder / ADAPTER_WEIGHTS, tensors, {"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())
