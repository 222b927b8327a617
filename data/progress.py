"""Showing how far a pass over the input is: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("manyheads")

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def show_progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that any thread may call with a further number of bytes done."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield _Lines(what, total).advance
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.advance(task, done)


class _Lines:
    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._started = self._shown = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, done: int) -> None:
        with self._lock:
            self._done += done
            now = time.monotonic()
            if now - self._shown >= _SECONDS_BETWEEN_LINES and 0 < self._done < self._total:
                self._shown, speed = now, self._done / (now - self._started)
                log.info(
                    f"{self._what}: {self._done / self._total:.0%} of {self._total / 1e6:,.0f} MB, "
                    f"{speed / 1e6:,.1f} MB/s, {(self._total - self._done) / speed / 60:,.1f} min left"
                )
