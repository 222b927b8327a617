"""Describe runs, checkpoints and Hugging Face models, and show what a step trained on. Nothing here imports torch."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint import store
from ..checkpoint.imported import Imported
from ..configs import UserError, config_from_dict, load_config
from ..configs.arithmetic import parameters
from ..data import UNSCORED
from . import preflight, rundir
from .state import RunState, starting_state


def describe_checkpoint(folder: Path, verify: bool = False) -> dict[str, Any]:
    manifest = store.read_manifest(folder)
    store.verify(folder, manifest, None if verify else [store.INDEX])
    state = RunState.model_validate(manifest.state)
    return {
        "checkpoint": str(folder),
        "format": store.FORMAT,
        "step": manifest.step,
        "tokens": manifest.tokens,
        "parameters": sum(map(math.prod, store.weight_shapes(folder).values())),
        "valid_loss": state.validation.get("loss"),
        "skipped_steps": state.skipped,
        "kept_as": manifest.kept_as,
        "bytes": sum(file.bytes for file in manifest.files.values()),
        "verified": verify,
        "model": manifest.config["model"],
    }


def describe_imported(source: Imported, verify: bool = False) -> dict[str, Any]:
    """Only to `verify` are the weights fetched."""
    if verify:
        source.verify()
    return {
        "name": source.name,
        "architecture": source.family.architecture,
        "parameters": parameters(source.config.model),
        "tokenizer": source.tokenizer.kind if source.has_tokenizer else None,
        "verified": verify,
        "model": source.config.to_dict()["model"],
    }


def describe_run(run: Path, verify: bool = False) -> dict[str, Any]:
    config, folders, row = load_config(run / "config.yaml"), store.list_checkpoints(run), last_row(run)
    described = folders if verify else list(store.readable_checkpoints(run))[-1:]
    newest = [describe_checkpoint(folder, verify) for folder in described][-1:]
    return {
        "run": str(run),
        "state": rundir.read_record(run).get("ending") or "unfinished",
        "step": row.get("step", 0),
        "steps": config.train.steps,
        "tokens": row.get("tokens", 0),
        "loss": row.get("loss"),
        **{name: newest[0][name] for name in ("valid_loss", "parameters", "skipped_steps") if newest},
        "data": list(config.data.sources),
        "branch_from": config.run.branch_from,
        "pretrained": config.model.pretrained,
        "checkpoints": [folder.name for folder in folders],
        "verified": verify,
    }


def last_row(run: Path) -> dict[str, Any]:
    """The last whole row of metrics.jsonl, read from the end. Empty if there is none."""
    path = run / "metrics.jsonl"
    if not path.exists():
        return {}
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**18))
        lines = file.read().split(b"\n")
    return json.loads(lines[-2]) if len(lines) > 1 else {}


def batch_text(run: Path, step: int) -> list[str]:
    """Each sequence of a step's batch, with the ends of documents marked."""
    if saved := list(store.readable_checkpoints(run).values()):
        config, corpus = preflight.open_data(config_from_dict(saved[-1].config))
        state = RunState.model_validate(saved[-1].state)
        if state.data != corpus.identity:
            raise UserError(f"the data at {', '.join(config.data.sources)} are not what {run} was trained on")
    else:
        config, corpus = preflight.open_data(load_config(run / "config.yaml"))
        parent = config.run.branch_from
        state = starting_state(config, corpus, store.read_manifest(Path(parent)) if parent else None)
    if step <= state.branched_at:
        raise UserError(f"step {step} was before {run} began; inspect the run of {config.run.branch_from}")

    def texts(tokens: list[int]) -> list[str]:
        documents: list[list[int]] = [[]]
        for token in tokens:
            if token == corpus.eos_id:
                documents.append([])
            elif token != UNSCORED:
                documents[-1].append(token)
        return list(map(corpus.tokenizer.decode, documents))

    rows = state.batches(config, corpus).rows(state.batch_index(step), range(config.train.batch))
    if corpus.kind == "images":
        return [corpus.labels[label] for label in rows.targets[:, 0].tolist()]
    if rows.segments is not None and rows.sources is None:
        rows = rows._replace(inputs=np.where(rows.segments > 0, rows.inputs, UNSCORED))
    # Only running text and pairs have all their tokens among the targets.
    whole = corpus.kind == "pairs" or (corpus.kind == "text" and not config.data.noise)
    documents = list(map(texts, (rows.targets if whole or rows.sources is not None else rows.inputs).tolist()))
    if rows.sources is not None:
        sides = zip(map(texts, rows.sources.tolist()), documents, strict=True)
        documents = [
            list(map("<|target|>".join, zip(sources, targets[:-1], strict=False))) for sources, targets in sides
        ]
    return list(map("<|end of document|>".join, documents))
