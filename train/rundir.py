"""A run directory's own files: the marker that says it is one, and its config."""

import json
import os
from pathlib import Path
from typing import Any

from ..checkpoint import store
from ..configs import Config, UserError, to_yaml
from ..configs.load import RUN_MARKER

FORMAT = 1


def read_record(run: Path) -> dict[str, Any]:
    """Empty if the folder holds no run. `saved` says that it has had a checkpoint, `ending` how it last ended."""
    try:
        record = json.loads((run / RUN_MARKER).read_bytes())
        version = record["format"]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{run / RUN_MARKER} is unreadable; delete it, and the run resumes from its checkpoints"
        ) from None
    if version != FORMAT:
        raise UserError(f"{run} has format {version}, not {FORMAT}; upgrade manyheads to open it")
    return record


def update_record(run: Path, **changes: Any) -> None:
    old = read_record(run)
    if (new := {"format": FORMAT, **old, **changes}) != old:
        store.write_durably(run / RUN_MARKER, json.dumps(new, indent=1).encode())


def write_config(config: Config) -> None:
    """Without `train.stop_at`, so that training from this file carries on to the end."""
    run = Path(config.run.dir)
    update_record(run)
    store.write_durably(run / "config.yaml", to_yaml(config.replace({"train.stop_at": None})).encode())


def check_usable(run: Path) -> None:
    existing = next(path for path in (run, *run.parents) if path.exists())
    if not existing.is_dir():
        raise UserError(f"run.dir={run} cannot be made, as {existing} is a file")
    if not os.access(existing, os.W_OK):
        raise UserError(f"run.dir={run} cannot be written: no permission for {existing}")
    if not read_record(run) and not store.list_checkpoints(run):
        for name in "config.yaml", "metrics.jsonl", "checkpoints", "tensorboard":
            if (run / name).exists():
                raise UserError(f"run.dir={run} is not a run, and its {name} would be overwritten; choose another")
