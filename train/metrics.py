"""metrics.jsonl and TensorBoard, with each step in them once however often the run resumes."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.summary.writer.record_writer import RecordWriter

from ..checkpoint.store import sync
from ..configs.jsontext import to_json


class Metrics:
    def __init__(self, run: Path, sizes: Mapping[str, int]) -> None:
        """Rewind the files to the `sizes` that a checkpoint recorded, which takes no longer for a long run."""
        self._run, self._rows = run, run / "metrics.jsonl"
        (run / "tensorboard").mkdir(exist_ok=True)
        for path in self._paths():
            size = sizes.get(str(path.relative_to(run)), 0)
            if not size:
                path.unlink()
            elif path.stat().st_size > size:
                os.truncate(path, size)
        # A new file each time, named to sort last: a TensorBoard that is running never reads backwards.
        self._events = run / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.manyheads"
        self._row_file, self._event_file = self._rows.open("ab", buffering=0), self._events.open("xb")
        self._write_event(Event(file_version="brain.Event:2"))

    def write(self, row: Mapping[str, Any], extra: Mapping[str, Any]) -> None:
        """`extra` goes only to TensorBoard."""
        line = to_json(row).encode() + b"\n"
        if self._row_file.write(line) != len(line):
            raise OSError(f"no space left on the device for {self._rows}")
        event = Event(step=row["step"])
        for name, value in {**row, **extra}.items():
            for tag, scalar in _scalars(name, value):
                event.summary.value.add(tag=tag, simple_value=scalar)
        self._write_event(event)

    def sizes(self) -> dict[str, int]:
        return {str(path.relative_to(self._run)): path.stat().st_size for path in self._paths()}

    def sync(self) -> None:
        sync(self._rows)
        sync(self._events)

    def close(self) -> None:
        self._row_file.close()
        self._event_file.close()

    def _paths(self) -> list[Path]:
        return [
            *self._run.glob("metrics.jsonl"),
            *self._run.glob("tensorboard/events.out.tfevents.*.manyheads"),
        ]

    def _write_event(self, event: Any) -> None:
        event.wall_time = time.time()
        RecordWriter(self._event_file).write(event.SerializeToString())
        self._event_file.flush()


def _scalars(name: str, value: Any) -> list[tuple[str, float]]:
    if isinstance(value, Mapping):
        return [pair for key, item in value.items() for pair in _scalars(f"{name}/{key.strip('/')}", item)]
    return [] if name == "step" or value is None else [(name, float(value))]
