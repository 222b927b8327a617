"""Turn USR1, TERM and Ctrl-C into a request to stop at the next step boundary."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


@contextmanager
def stop_requests(on_signal: Callable[[], None] = lambda: None) -> Iterator[threading.Event]:
    """A second Ctrl-C stops at once. Signals that a launcher held back while this process started arrive now."""
    requested, interrupts = threading.Event(), 0

    def handle(number: int, _: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            raise KeyboardInterrupt
        requested.set()
        on_signal()

    if threading.current_thread() is not threading.main_thread():
        yield requested
        return
    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield requested
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        for number, handler in previous.items():
            # Whoever asked for the stop may ask again, which must not turn a clean exit into a kill.
            if not requested.is_set() or number == signal.SIGINT:
                signal.signal(number, handler)


@contextmanager
def signals_held() -> Iterator[None]:
    """Make stop signals wait, here and in the processes started from here, for `stop_requests`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
