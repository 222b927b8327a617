"""Only one job at a time may write a run directory.

File locks fail on many shared file systems, or outlive a dead node by minutes. Instead the holder keeps
rewriting a numbered file; a successor that sees it stand still creates the next number, which only one can.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..configs import UserError
from ..parallel.job import abort

BEAT_SECONDS = 0.5
STALE_SECONDS = 6.0


def holder(run: Path) -> str | None:
    """Who is writing the run, if anyone. Takes up to STALE_SECONDS if a job on another host was killed."""
    return _watch(_newest(run))


@contextmanager
def hold(run: Path) -> Iterator[None]:
    last = _newest(run)
    who = _watch(last)
    path = run / f".lease-{_number(last) + 1 if last else 1}"
    me = {"token": uuid.uuid4().hex, "where": _where(), "pid": os.getpid(), "started": _started(os.getpid())}
    me["folder"] = run.stat().st_ino
    try:
        if who:
            raise FileExistsError
        file = path.open("x+b", buffering=0)
    except FileExistsError:
        raise UserError(f"{run} is in use by {who or 'another job'}; wait for it, or choose another run.dir") from None

    def beat() -> None:
        os.pwrite(file.fileno(), json.dumps({**me, "beat": f"{time.time_ns():020d}"}).encode(), 0)
        # Other hosts see only what has reached the server.
        os.fsync(file.fileno())

    def keep_alive() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError):
                beat()
                if _newest(run) != path or _read(path).get("token", me["token"]) != me["token"]:
                    abort(UserError(f"{run} was removed, or taken over by another job"))

    released = threading.Event()
    thread = threading.Thread(target=keep_alive, name="lease", daemon=True)
    with file:
        beat()
        thread.start()
        try:
            for older in set(run.glob(".lease-*")) - {path}:
                older.unlink(missing_ok=True)
            yield
        finally:
            released.set()
            thread.join()
            path.unlink(missing_ok=True)


def _watch(path: Path | None) -> str | None:
    if path is None:
        return None
    first, deadline = _read(path), time.monotonic() + STALE_SECONDS
    if first.get("where") == _where():
        # A copy of a live run has a copy of its lease.
        live = _started(first["pid"]) == first["started"] and first["folder"] == path.parent.stat().st_ino
        return _describe(first) if live else None
    while time.monotonic() < deadline and path.exists():
        time.sleep(BEAT_SECONDS / 2)
        if (now := _read(path)) and now != first:
            return _describe(now)
    return None


def _newest(run: Path) -> Path | None:
    return max((run / name for name in _names(run)), key=_number, default=None)


def _names(run: Path) -> list[str]:
    try:
        return [path.name for path in run.iterdir() if path.name.startswith(".lease-")]
    except FileNotFoundError:
        return []


def _number(path: Path) -> int:
    return int(path.name.removeprefix(".lease-"))


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _where() -> list[str]:
    """Process ids mean the same only within one host and one container."""
    return [socket.gethostname(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]]


def _started(pid: int) -> int | None:
    """Tells a process from a later one with its id. Counted from boot, so that setting the clock changes nothing."""
    try:
        process = psutil.Process(pid)
        return (
            None
            if process.status() == psutil.STATUS_ZOMBIE
            else round((process.create_time() - psutil.boot_time()) * 100)
        )
    except psutil.Error:
        return None


def _describe(lease: dict[str, Any]) -> str:
    return f"process {lease['pid']} on {lease['where'][0]}"
