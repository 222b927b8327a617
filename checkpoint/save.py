"""Write checkpoints in the background. Each rank writes its own boxes, and rank 0 commits the folder."""

import json
import logging
import shutil
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..configs import Failure
from ..parallel.mesh import Mesh
from . import store
from .boxes import Box, Boxes


class Saver:
    """Training pauses only to copy `boxes`, views of the live state, into host memory."""

    def __init__(self, boxes: Boxes, mesh: Mesh) -> None:
        self._boxes, self._mesh = boxes, mesh
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        # Pinning or first touching this much memory takes several times as long as the copy itself.
        self._snapshot = self._thread.submit(self._allocate)

    def save(self, folder: Path, manifest: store.Manifest, files: dict[str, bytes]) -> None:
        """Rank 0 adds `files` to the folder."""
        self.wait()
        snapshot = self._snapshot.result()
        for kind, boxes in self._boxes.items():
            for source, target in zip(boxes, snapshot[kind], strict=True):
                target.values.copy_(source.values, non_blocking=True)
        if self._mesh.device.type == "cuda":
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._write, folder, manifest, snapshot, files)

    def in_turn(self, chore: Callable[[], object]) -> None:
        """Do a chore in the background, after the saves begun so far and before any later one."""

        def attempt() -> None:
            try:
                chore()
            except OSError as error:
                logging.getLogger("manyheads").warning("warning: %s", error)

        self._thread.submit(attempt)

    @property
    def failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Until the last save is durable. If it failed anywhere, this raises on every rank."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()

    def _allocate(self) -> Boxes:
        values = [box.values for boxes in self._boxes.values() for box in boxes]
        # Filled by NumPy: a torch kernel would start a second OpenMP team on this thread, and once there are more
        # such threads than cores, all of them sleep between kernels, which can halve the speed of a CPU run.
        buffer = torch.from_numpy(np.full(sum(tensor.numel() for tensor in values), 0, np.float32))
        if self._mesh.device.type == "cuda" and len(buffer):
            # Pinned in place, as torch's own pinned memory is rounded up to a power of two.
            torch.cuda.set_device(self._mesh.device)
            runtime: Any = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
        parts = iter(buffer.split([tensor.numel() for tensor in values]))
        return {
            kind: [box._replace(values=next(parts).view(box.values.shape)) for box in boxes]
            for kind, boxes in self._boxes.items()
        }

    def _write(self, folder: Path, manifest: store.Manifest, snapshot: Boxes, files: dict[str, bytes]) -> None:
        partial, group = store.partial(folder), self._mesh.background
        reports: list[Any] = [None] * self._mesh.world.size
        try:
            partial.mkdir(parents=True, exist_ok=True)
            report = [write_boxes(partial, kind, self._mesh.rank, boxes) for kind, boxes in snapshot.items() if boxes]
        except (OSError, SafetensorError) as error:
            report = f"rank {self._mesh.rank}: {error}"
        dist.gather_object(report, reports if self._mesh.rank == 0 else None, 0, group)

        problem: list[str | None] = [None]
        if self._mesh.rank == 0:
            problem[0] = next((report for report in reports if isinstance(report, str)), None)
            try:
                if not problem[0]:
                    commit(folder, manifest, [written for report in reports for written in report], files)
            except OSError as error:
                problem[0] = str(error)
            shutil.rmtree(partial, ignore_errors=True)
        dist.broadcast_object_list(problem, 0, group)
        if problem[0]:
            raise Failure(f"could not save {folder} ({problem[0]}); the checkpoints before it are intact")


def write_boxes(partial: Path, kind: str, number: int, boxes: list[Box]) -> tuple[str, str, store.File, list[Any]]:
    """One file of a checkpoint, and what `commit` needs to know of it."""
    path = partial / f"{kind}-{number:05d}.safetensors"
    write_tensors(path, {piece_key(box.name, box.corner): box.values for box in boxes})
    pieces = [(box.name, box.whole, box.corner, tuple(box.values.shape)) for box in boxes]
    return kind, path.name, store.describe_file(path), pieces


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    save_file(tensors, path, metadata)
    # safetensors makes its files private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
    store.sync(path)


def in_files(sizes: dict[str, int], limit: int) -> Iterator[list[str]]:
    """The names in runs of at most `limit` in all. What is larger than that goes alone."""
    group, total = [], 0
    for name, size in sizes.items():
        if group and total + size > limit:
            yield group
            group, total = [], 0
        group.append(name)
        total += size
    yield group


def piece_key(name: str, corner: tuple[int, ...]) -> str:
    return f"{name}@{','.join(map(str, corner))}"


def commit(folder: Path, manifest: store.Manifest, written: list[Any], files: dict[str, bytes]) -> None:
    index: dict[str, dict[str, Any]] = {}
    described = {}
    for kind, file_name, described[file_name], pieces in written:
        for name, whole, corner, shape in pieces:
            tensor = index.setdefault(kind, {}).setdefault(name, {"shape": whole, "pieces": []})
            tensor["pieces"].append((file_name, corner, shape))
    for name, content in {**files, store.INDEX: json.dumps(index).encode()}.items():
        store.write_durably(store.partial(folder) / name, content)
        described[name] = store.describe_file(store.partial(folder) / name)
    store.commit(folder, manifest.model_copy(update={"files": described}))
