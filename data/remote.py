"""A dataset behind an fsspec URL: ranged reads with retries, through a cache that a node's ranks share."""

import itertools
import logging
import os
import re
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from ..configs import Failure, UserError
from ..configs.fields import user_path
from .manifest import Shard, digest
from .shards import STEP, Damaged, read_tokens
from .store import Span, Store

log = logging.getLogger("manyheads")
T = TypeVar("T")

# Seconds between attempts: a dropped connection is retried at once, and an outage gets three minutes.
PAUSES = (0.0, 0.0, 0.0, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 30.0, 30.0, 30.0, 30.0)
_ATTEMPTS_AT_FIRST = 9  # A server that has never answered is more likely mistyped than down.
_SILENCE = 30  # Seconds without a byte after which an HTTP request counts as failed.
_CONNECTIONS = 32
_QUERY = re.compile(r"\?[^\s'\"]+")  # Errors quote the URL that a server redirected to, which may be signed.


class Cache:
    """One sparse file of bounded size, in which address `a` is kept at `a` modulo that size.

    It needs no locks and no bookkeeping, because whoever reads it checks the shard's checksums:
    bytes that were never written, overwritten or half written are simply a miss.
    """

    def __init__(self, folder: str | None, gib: float) -> None:
        self.capacity = int(gib * 2**30)
        default = Path(tempfile.gettempdir()) / f"manyheads-cache-{os.getuid()}"
        path = (user_path(folder) if folder else default) / "shards.cache"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            if status.st_uid != os.getuid():  # Its owner could read the data, or forge it with its checksums.
                raise UserError(f"the cache {path} belongs to another user; set data.cache_dir to a folder of yours")
            if status.st_size > self.capacity:
                os.ftruncate(self._descriptor, self.capacity)
        except OSError as error:
            raise UserError(f"cannot keep a cache in {path.parent}: {error.strerror}") from None

    def read(self, size: int, address: int) -> bytes:
        return os.pread(self._descriptor, size, address % self.capacity)

    def write(self, data: bytes, address: int) -> None:
        start = address % self.capacity
        room = self.capacity - start
        status = os.fstatvfs(self._descriptor)
        if status.f_bavail * status.f_frsize < 2**30:  # The disk's last gigabyte is not ours to take.
            return
        with suppress(OSError):  # Such as a quota: the run goes on from the network.
            os.pwrite(self._descriptor, data[:room], start)
            os.pwrite(self._descriptor, data[room : self.capacity], 0)


class RemoteStore(Store):
    def __init__(self, url: str, cache_dir: str | None, cache_gib: float) -> None:
        super().__init__(url)
        try:
            self._files, root = fsspec.core.url_to_fs(url, **_options(url))
        except (ImportError, ValueError) as error:
            raise UserError(f"cannot read {url}: {error}") from None
        self._root = root.rstrip("/")
        self._cache_dir, self._cache_gib = cache_dir, cache_gib
        self._addresses: dict[str, int] = {}
        self._answered = self._fetched = False
        self._whole_shard = "", b""  # The last that a server sent when asked for a range.

    @cached_property
    def _cache(self) -> Cache | None:
        return Cache(self._cache_dir, self._cache_gib) if self._cache_gib > 0 else None

    def admit(self, shards: Sequence[Shard]) -> None:
        """Lay the shards end to end in the cache, so that a dataset that fits never evicts itself."""
        start = int(digest([shard.sha256 for shard in shards[:1]]), 16)
        starts = itertools.accumulate((shard.size for shard in shards), initial=start)
        self._addresses = {shard.name: at for shard, at in zip(shards, starts, strict=False)}

    def read_file(self, name: str) -> bytes:
        return self._retry(name, lambda: self._files.cat_file(f"{self._root}/{name}"))

    def read_range(self, shard: Shard, size: int, offset: int) -> bytes:
        name, whole = self._whole_shard
        if name == shard.name:
            return whole[offset : offset + size]
        try:
            data = self._retry(shard.name, partial(self._request, shard, size, offset))
        except FileNotFoundError:
            raise self.fault(shard.name, "is missing") from None
        if self._cache:
            self._cache.write(data, self._addresses[shard.name] + (offset if len(data) == size else 0))
        if len(data) == size:
            return data
        if not name:
            log.warning(f"the server of {self.path} ignores ranges, so whole shards are downloaded")
        self._whole_shard = shard.name, data
        return data[offset : offset + size]

    def read_spans(self, spans: Sequence[Span], width: int) -> list[bytes]:
        results = [self._cached(span, width) for span in spans]
        missing = [number for number, result in enumerate(results) if not result]
        # Until a server is known to honour ranges, it may answer each request with a whole shard.
        while missing and (self._whole_shard[0] or not self._fetched):
            span = spans[number := missing.pop()]
            results[number] = self._cached(span, width) or self._fetch(span, width)
            self._fetched = True
        if missing:
            # Unlike an executor's, these threads do not hold up the exit while they wait out an outage.
            with ThreadPool(min(len(missing), _CONNECTIONS)) as threads:
                fetched = threads.imap(lambda number: self._fetch(spans[number], width), missing)
                for number, tokens in zip(missing, fetched, strict=True):
                    results[number] = tokens
        return results

    def _cached(self, span: Span, width: int) -> bytes:
        """The span's tokens, or nothing."""
        shard, start, stop = span
        # In a larger shard, two ranges could share both the place of their bytes and that of their checksums.
        if (cache := self._cache) and shard.size <= cache.capacity * STEP // 4:
            base = self._addresses[shard.name]
            with suppress(Damaged):
                return read_tokens(lambda n, at: cache.read(n, base + at), shard, width, start, stop)
        return b""

    def _fetch(self, span: Span, width: int) -> bytes:
        shard, start, stop = span
        try:
            return read_tokens(partial(self.read_range, shard), shard, width, start, stop)
        except Damaged:
            raise self.altered(shard) from None

    def _request(self, shard: Shard, size: int, offset: int) -> bytes:
        """The range, or the whole shard from a server that ignores ranges."""
        path = f"{self._root}/{shard.name}"
        try:
            data = self._files.cat_file(path, start=offset, end=offset + size)
            if len(data) not in (size, shard.size):
                raise ConnectionError(f"received {len(data):,} bytes instead of {size:,}")
        except Exception:
            # A truncated shard fails like a broken connection; only its size tells them apart.
            if actual := self._size(path):
                self.check_size(shard, actual)
            raise
        return data

    def _size(self, path: str) -> int | None:
        with suppress(Exception):
            return self._files.size(path)

    def _retry(self, name: str, request: Callable[[], T]) -> T:
        where = f"{self.path.rstrip('/')}/{name}"
        pauses = iter(PAUSES if self._answered else PAUSES[:_ATTEMPTS_AT_FIRST])
        while True:
            try:
                result = request()
            except (FileNotFoundError, Failure):
                raise
            except Exception as error:  # Each of fsspec's backends has exceptions of its own.
                cause = _QUERY.sub("", str(error)) or type(error).__name__
                if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
                    raise UserError(f"access to {where} was denied: {cause}") from None
                if (pause := next(pauses, None)) is None:
                    raise Failure(f"could not read {where}, after many attempts: {cause}") from None
                if pause >= 4:
                    log.warning("reading %s failed (%s); trying again in %.0f s", where, cause, pause)
                time.sleep(pause)
            else:
                self._answered = True
                return result


def _options(url: str) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        return {}
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
    return {"client_kwargs": {"timeout": timeout, "trust_env": True}}
