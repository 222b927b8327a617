"""Processes that apply one function to chunks, and that never outlive the command."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, TypeVar

from ..configs import Failure, UserError

T = TypeVar("T")

_function: Callable[[Any], Any]  # Set in each worker, which keeps it, and so its caches, between chunks.


def count_workers(asked: int | None) -> int:
    """By default, the cores that this process may use, which under Slurm are those of its allocation."""
    if asked is not None and asked < 1:
        raise UserError(f"--workers {asked} is impossible; use 1 or more")
    return asked or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class Workers(Generic[T]):
    def __init__(self, count: int, function: Callable[[Any], T]) -> None:
        self.count = count
        self.closed = False
        # Forked, because spawning would run an unguarded calling script again in every worker.
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _start, (function, os.getpid()))
        collecting = gc.isenabled()
        gc.disable()  # Until each worker has frozen what it inherits.
        try:
            self._pool.submit(int).result()  # Forks them all now, before the caller starts any thread.
        finally:
            if collecting:
                gc.enable()

    def __enter__(self) -> "Workers[T]":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if isinstance(error, BrokenProcessPool):
            raise Failure("a worker was killed, perhaps for lack of memory; rerun with fewer --workers") from None

    def close(self) -> None:
        self.closed = True
        self._pool.shutdown(cancel_futures=True)

    def map(self, chunks: Iterable[Any]) -> Iterator[T]:
        """Results in order, with few chunks in flight. Several threads may call this at once."""
        pending: deque[Future[T]] = deque()
        for chunk in chunks:
            pending.append(self._pool.submit(_apply, chunk))
            if len(pending) > 3 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    # The parent's garbage must not be collected here: its destructors may wait for threads that were not forked.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process; the parent acts on it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _apply(chunk: Any) -> Any:
    return _function(chunk)
