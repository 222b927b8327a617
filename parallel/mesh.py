"""The grid of ranks, from which every process group comes."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from ..configs import Failure
from ..configs.layout import Layout
from .job import Job
from .rendezvous import open_store

# Tensor ranks are adjacent, so that they share a node. Pipeline ranks, which exchange least, are farthest apart.
AXES = ("pipeline", "data", "tensor")

T = TypeVar("T")


class Axis(NamedTuple):
    """The ranks that differ from this one only along some axes."""

    group: dist.ProcessGroup
    rank: int
    size: int


class Mesh:
    def __init__(self, layout: Layout, device: torch.device, timeout: float) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self._grid = torch.arange(layout.ranks).view([getattr(layout, axis) for axis in AXES])
        self._timeout = _group_timeout(timeout)
        self._groups: dict[tuple[tuple[int, ...], str | None], dist.ProcessGroup] = {}
        self.world = self._axis(*AXES)
        self.pipeline, self.data, self.tensor = map(self._axis, AXES)
        self.stage = self._axis("data", "tensor")
        self.model = self._axis("pipeline", "tensor")
        # For small messages between hosts, and for the thread that writes checkpoints.
        backend = "fake" if dist.get_backend() == "fake" else "gloo"
        self.host = self._axis(*AXES, backend=backend)
        self.background = cast(dist.ProcessGroup, dist.new_group(timeout=self._timeout, backend=backend))

    def _axis(self, *names: str, backend: str | None = None) -> Axis:
        dims = [AXES.index(name) for name in names]
        lines = self._grid.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        lines = lines.reshape(-1, lines.shape[-1]).tolist()
        mine = next(line for line in lines if self.rank in line)
        if (key := (tuple(mine), backend)) not in self._groups:
            group, _ = dist.new_subgroups_by_enumeration(lines, self._timeout, backend)
            self._groups[key] = cast(dist.ProcessGroup, group)
        return Axis(self._groups[key], mine.index(self.rank), len(mine))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.host.size
        dist.all_gather_object(values, value, self.host.group)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, 0, self.host.group)
        return box[0]

    def on_all(self, function: Callable[[], T]) -> T:
        """Call `function` on every rank. If it fails on any, all raise that failure."""
        result, failure = None, None
        try:
            result = function()
        except Failure as error:
            failure = error
        for error in self.gather(failure):
            if error:
                raise error
        return cast(T, result)

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and give every rank its result or its failure."""
        return self.broadcast(self.on_all(lambda: function() if self.rank == 0 else None))

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device)
        dist.all_reduce(votes, group=self.world.group)
        return [bool(count) for count in votes.tolist()]

    def close(self) -> None:
        for group in (self.background, *self._groups.values()):
            dist.destroy_process_group(group)


@contextmanager
def open_mesh(job: Job, layout: Layout, device: torch.device, timeout: float) -> Iterator[Mesh]:
    """After an error the groups are left alone: closing them would wait for ranks that are not coming."""
    connect(job, device, timeout)
    atexit.unregister(_disconnect)
    mesh = Mesh(layout, device, timeout)
    yield mesh
    mesh.close()
    atexit.register(_disconnect)


def connect(job: Job, device: torch.device, timeout: float, store: Store | None = None) -> None:
    """Join the job's other ranks. The connection lasts as long as the process, over any number of runs."""
    if dist.is_initialized():
        return
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store or open_store(job, timeout),
        rank=job.rank,
        world_size=job.ranks,
        timeout=_group_timeout(timeout),
    )


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _group_timeout(seconds: float) -> timedelta:
    """Later than the watchdog, which can say which rank hangs."""
    return timedelta(seconds=2 * seconds + 60)
