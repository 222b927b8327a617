"""Where a dataset's files are read from: what every store offers, and the store for a local folder."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ..configs import UserError
from ..configs.fields import user_path
from .manifest import Shard
from .shards import Damaged, read_tokens

_SIZES_CHECKED_AT_ONCE = 1000  # Beyond this, asking for every size would load a cluster's file system.


Span = tuple[Shard, int, int]  # Its first token, and the one after its last.


class Store(ABC):
    """Reading a file that does not exist raises FileNotFoundError."""

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def read_file(self, name: str) -> bytes: ...

    @abstractmethod
    def read_range(self, shard: Shard, size: int, offset: int) -> bytes:
        """Bytes of a shard as they are, unchecked."""

    @abstractmethod
    def read_spans(self, spans: Sequence[Span], width: int) -> list[bytes]:
        """The tokens of each span, checked."""

    @abstractmethod
    def admit(self, shards: Sequence[Shard]) -> None:
        """Learn of the dataset's shards, and refuse them if a quick look finds a fault."""

    def fault(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.path.rstrip('/')}/{name} {problem}; copy or prepare the dataset again")

    def check_size(self, shard: Shard, size: int) -> None:
        if size != shard.size:
            problem = "is truncated" if size < shard.size else "was altered"
            raise self.fault(shard.name, f"{problem}: it has {size:,} bytes instead of {shard.size:,}")

    def altered(self, shard: Shard) -> UserError:
        return self.fault(shard.name, "was altered: its contents do not match their checksum")


class LocalStore(Store):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._folder = user_path(path).absolute()

    def read_file(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except NotADirectoryError:
            raise FileNotFoundError(name) from None
        except PermissionError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None

    def read_range(self, shard: Shard, size: int, offset: int) -> bytes:
        descriptor = self._open(shard)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def read_spans(self, spans: Sequence[Span], width: int) -> list[bytes]:
        by_shard: dict[str, list[int]] = defaultdict(list)
        for number, span in enumerate(spans):
            by_shard[span[0].name].append(number)
        results = [b""] * len(spans)
        for numbers in by_shard.values():
            shard = spans[numbers[0]][0]
            descriptor = self._open(shard)
            read = partial(os.pread, descriptor)
            try:
                for number in numbers:
                    _, start, stop = spans[number]
                    results[number] = read_tokens(read, shard, width, start, stop)
            except Damaged:
                raise self.altered(shard) from None
            finally:
                os.close(descriptor)
        return results

    def admit(self, shards: Sequence[Shard]) -> None:
        present = {entry.name for entry in os.scandir(self._folder)}
        for shard in shards:
            if shard.name not in present or len(shards) <= _SIZES_CHECKED_AT_ONCE:
                os.close(self._open(shard))

    def _open(self, shard: Shard) -> int:
        path = f"{self._folder}/{shard.name}"
        try:
            self.check_size(shard, os.stat(path).st_size)  # noqa: PTH116 (a Path costs more than the call)
            return os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise self.fault(shard.name, "is missing") from None
        except PermissionError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
