"""Checkpoint folders: their manifests, how they are committed and checked, and which are kept."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..configs import UserError
from ..configs.fields import user_path
from ..configs.load import is_run

FORMAT = 1
MANIFEST = "manifest.json"
INDEX = "tensors.json"

KeptAs = Literal["milestone", "before decay", "final"]

_COMPLETE = re.compile(r"step-(\d{8,})")
# A checkpoint has this name while it is written, and again while it is deleted.
_PARTIAL = ".partial"


class Damaged(UserError):
    """A checkpoint is not what its manifest says."""


class File(BaseModel):
    bytes: int
    sha256: str


class Manifest(BaseModel):
    step: int
    tokens: int
    config: dict[str, dict[str, Any]]
    tokenizer: str
    """The tokenizer's fingerprint."""
    kept_as: KeptAs | None
    state: dict[str, Any]
    """What else the loop needs to carry on."""
    files: dict[str, File] = {}
    base: dict[str, File] = {}
    """Files that identify `model.pretrained`, if the run goes on needing it."""


def folder_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first, by step and never by file time."""
    found = [path for path in (run / "checkpoints").glob("step-*") if _COMPLETE.fullmatch(path.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def is_checkpoint(path: Path) -> bool:
    return (path / INDEX).exists() or (path.is_dir() and bool(_COMPLETE.fullmatch(path.name)))


def find_checkpoint(model: str | Path) -> Path:
    """A run's newest checkpoint, or the checkpoint that is named."""
    path = user_path(model)
    if is_checkpoint(path):
        return path
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    if is_run(path):
        raise UserError(f"the run {path} has not saved a checkpoint yet")
    problem = "is neither a run nor a checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{path} {problem}; name a run directory, such as runs/demo, or one of its checkpoints")


def read_manifest(folder: Path) -> Manifest:
    try:
        envelope = json.loads((folder / MANIFEST).read_bytes())
        intact = envelope.pop("sha256") == _digest(envelope)
    except PermissionError as error:
        raise UserError(f"cannot read {folder / MANIFEST}: {error.strerror}") from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or unreadable") from None
    if not intact:
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not match its hash")
    if envelope.get("format") != FORMAT:
        raise UserError(f"{folder} has format {envelope.get('format')}, not {FORMAT}; upgrade manyheads to open it")
    try:
        manifest = Manifest.model_validate(envelope)
    except ValidationError as error:
        raise Damaged(f"{folder} is damaged: {MANIFEST} has a bad {error.errors()[0]['loc'][0]}") from None
    if INDEX not in manifest.files or any(Path(name).name != name for name in manifest.files | manifest.base):
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not list the checkpoint's own files")
    # 0.1.0 had no such key, and took matrices whole.
    manifest.config.get("optim", {}).setdefault("muon_rows", 0)
    return manifest


def verify(folder: Path, manifest: Manifest, names: Iterable[str] | None = None) -> None:
    """Check the size and hash of these files, by default all."""

    def check(name: str) -> None:
        path, expected = folder / name, manifest.files[name]
        if not path.is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing")
        if (size := path.stat().st_size) != expected.bytes:
            raise Damaged(f"{folder} is damaged: {name} has {size:,} bytes instead of {expected.bytes:,}")
        if describe_file(path) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its hash")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, manifest.files if names is None else names))


def weight_files(manifest: Manifest) -> list[str]:
    """All files but the optimizer's moments."""
    return [name for name in manifest.files if name.startswith("weights-") or not name.endswith(".safetensors")]


def weight_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    index = json.loads((folder / INDEX).read_bytes())["weights"]
    return {name: tuple(entry["shape"]) for name, entry in index.items()}


def describe_file(path: Path) -> File:
    with path.open("rb") as file:
        return File(sha256=hashlib.file_digest(file, "sha256").hexdigest(), bytes=file.tell())


def partial(folder: Path) -> Path:
    return folder.with_name(folder.name + _PARTIAL)


def commit(folder: Path, manifest: Manifest) -> None:
    """Make `partial(folder)`, whose files are already durable, visible as `folder`."""
    envelope = {"format": FORMAT, **manifest.model_dump()}
    write_durably(partial(folder) / MANIFEST, json.dumps({**envelope, "sha256": _digest(envelope)}, indent=1).encode())
    partial(folder).rename(folder)
    sync(folder.parent)


def write_durably(path: Path, content: bytes) -> None:
    """After a crash the file has its old content or all of the new."""
    temporary = partial(path)
    temporary.write_bytes(content)
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_aside(folder: Path) -> Path:
    copies = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
    return folder.rename(folder.with_name(f"{folder.name}.damaged{f'-{copies}' if copies else ''}"))


def remove_partials(run: Path) -> None:
    for folder in (run / "checkpoints").glob(f"step-*{_PARTIAL}"):
        shutil.rmtree(folder, ignore_errors=True)


def readable_checkpoints(run: Path) -> dict[Path, Manifest]:
    """Oldest first. The files are not verified."""
    manifests = {}
    for folder in list_checkpoints(run):
        try:
            manifests[folder] = read_manifest(folder)
        except Damaged:
            continue
    return manifests


def prune(run: Path, keep: int) -> None:
    """Remove all but the newest `keep` and those kept for good."""
    for folder, manifest in list(readable_checkpoints(run).items())[:-keep]:
        if not manifest.kept_as:
            shutil.rmtree(folder.rename(partial(folder)))


def _digest(envelope: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(envelope, sort_keys=True).encode()).hexdigest()
