"""What a person sees of a run: a live line in a terminal, plain lines in a file, and logs/train.log."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

log = logging.getLogger("manyheads")


class Progress(logging.Handler):
    """While open, this shows the package's log, so that its messages and the live line do not collide."""

    def __init__(self, run: Path, last_step: int, seconds_between_lines: float) -> None:
        super().__init__()
        self._last_step, self._interval = last_step, seconds_between_lines
        self._step_seconds, self._steps_seen, self._next_line = 0.0, 0, 0.0
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False) if sys.stderr.isatty() else None
        (run / "logs").mkdir(exist_ok=True)
        self._file = (run / "logs" / "train.log").open("a", buffering=1)
        self._replaced = log.handlers, log.level, log.propagate
        log.handlers, log.propagate = [self], False
        log.setLevel(logging.INFO)
        if self._live:
            self._live.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())

    def update(self, row: Mapping[str, Any]) -> None:
        # The first step includes compiling, so the second replaces it in the average.
        self._steps_seen += 1
        self._step_seconds += (row["seconds"] - self._step_seconds) / min(max(1, self._steps_seen - 1), 50)
        step, speed = row["step"], row["tokens_per_s"] * row["seconds"] / self._step_seconds
        parts = [f"step {step:,}/{self._last_step:,}", f"loss {row['loss']:.4f}", f"{speed:,.0f} tokens/s"]
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        if self._steps_seen > 1:
            parts.append(f"{timedelta(seconds=round((self._last_step - step) * self._step_seconds))} left")
        for name in "reward", "kl", "valid_loss", "valid_accuracy", "valid_reward":
            if name in row:
                parts.append(f"{name.replace('_', ' ')} {row[name]:.4f}")
        line = "  ".join(parts)
        if self._live:
            self._live.update(Text(line, no_wrap=True, overflow="ellipsis"))
        if "valid_loss" in row or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + self._interval
            (self.record if self._live and "valid_loss" not in row else self._show)(line)

    def record(self, line: str) -> None:
        """Only in the log file."""
        self._file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}\n")

    def close(self) -> None:
        super().close()
        if not self._file.closed:
            if self._live:
                self._live.stop()
            log.handlers, level, log.propagate = self._replaced
            log.setLevel(level)
            self._file.close()

    def _show(self, line: str) -> None:
        if self._live:
            self._console.print(Text(line), soft_wrap=True)
        else:
            print(line, file=sys.stderr, flush=True)
        self.record(line)
