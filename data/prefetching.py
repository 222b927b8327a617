"""Computing the next batches while the present one trains."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def prefetch(fetch: Callable[[int], T], indices: range, depth: int = 2) -> Iterator[Iterator[T]]:
    """`fetch(i)` for each index in order, up to `depth` ahead. An error surfaces at the item that failed."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room = threading.Semaphore(max(depth, 1))
    stopped = threading.Event()

    def produce() -> None:
        for index in indices:
            room.acquire()
            if stopped.is_set():
                return
            try:
                ready.put((fetch(index), None))
            except BaseException as error:
                ready.put((None, error))
                return

    def consume() -> Iterator[T]:
        for _ in indices:
            item, error = ready.get()
            if error:
                raise error
            room.release()
            yield item

    thread = threading.Thread(target=produce, name="prefetch", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopped.set()
        room.release()
        thread.join(timeout=1)  # A fetch that waits for the network must not hold up the exit.
