"""The check at start-up: every rank reports its host and device, and joins one timed all-reduce."""

import json
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

from ..configs import Failure, UserError
from ..parallel import devices
from ..parallel.job import Job, abort, host, step_nodes
from ..parallel.mesh import connect
from ..parallel.rendezvous import open_store

_ALL_REDUCE_MIB = {"cpu": 1, "cuda": 128}


class Member(NamedTuple):
    rank: int
    host: str
    device: str
    gpu: str | None
    """Its UUID. An index would not do, as Slurm may show each rank its own GPU as number 0."""
    visible_gpus: int


def join_job(job: Job, device: torch.device, timeout: float) -> list[str]:
    """Connect to the other ranks, or say which are missing or unfit. Rank 0 gets lines for the log."""
    if dist.is_initialized() or job.ranks == 1:
        return _idle_gpus([_introduce(job, device)]) if job.from_srun else []
    # Importing torch from a busy file system can put minutes between the first rank and the last.
    patience = min(max(timeout, 60), 300)
    store = open_store(job, patience)
    members = roll_call(store, job, _introduce(job, device), patience)

    complaint = Failure(
        f"all {job.ranks} ranks are up, but rank {job.rank} on {host()} got no answer to its first all-reduce in "
        f"{patience:g} s; check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and rerun with NCCL_DEBUG=INFO"
    )
    alarm = threading.Timer(patience, abort, [complaint])
    alarm.start()
    try:
        connect(job, device, timeout, store)
        speed = _time_all_reduce(job, device)
    finally:
        alarm.cancel()
    return [*describe(members), speed, *(_idle_gpus(members) if job.from_srun else [])]


def roll_call(store: Store, job: Job, me: Member, patience: float) -> list[Member]:
    """Rank 0 hears from all, and lets them go on only if nothing is wrong."""
    store.set(f"member/{job.rank}", json.dumps(me))
    if job.rank:
        store.wait(["all present"], timedelta(seconds=2 * patience))
        return []
    keys = [f"member/{rank}" for rank in range(job.ranks)]
    with suppress(RuntimeError):
        store.wait(keys, timedelta(seconds=patience))
    members = [Member(*json.loads(store.get(key))) for key in keys if store.check([key])]
    if missing := sorted(set(range(job.ranks)) - {member.rank for member in members}):
        absent = Counter(step_nodes() if job.from_srun else {}) - Counter(member.host for member in members)
        where = f" on {', '.join(absent)}" if absent else ""
        raise Failure(f"{_ranks(missing)}{where} did not report within {patience:g} s")
    check_devices(members)
    store.set("all present", "")
    return members


def check_devices(members: list[Member]) -> None:
    without = [member for member in members if not member.gpu]
    if 0 < len(without) < len(members):
        raise Failure(f"some ranks see no GPU, while the others do: {'; '.join(describe(without))}")
    owners: dict[str, Member] = {}
    for member in members:
        if member.gpu and (owner := owners.setdefault(member.gpu, member)) != member:
            raise UserError(
                f"ranks {owner.rank} and {member.rank} on {member.host} have the same GPU; start one rank for each GPU"
            )


def describe(members: list[Member]) -> list[str]:
    places: dict[tuple[str, str], list[int]] = {}
    for member in members:
        places.setdefault((member.host, member.device), []).append(member.rank)
    return [f"{name}: {_ranks(ranks)} on {device}" for (name, device), ranks in places.items()]


def _introduce(job: Job, device: torch.device) -> Member:
    # A GPU that has failed raises or hangs here, before other ranks wait for it.
    torch.ones(1, device=device).item()
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    return Member(job.rank, host(), devices.device_name(device), gpu, devices.gpu_count())


def _time_all_reduce(job: Job, device: torch.device) -> str:
    """The first sets up the connections, so the second is timed."""
    mib, seconds = _ALL_REDUCE_MIB[device.type], 0.0
    for _ in range(2):
        ones, started = torch.ones(mib * 2**20 // 4, device=device), time.perf_counter()
        dist.all_reduce(ones)
        correct = bool((ones == job.ranks).all())
        seconds = time.perf_counter() - started
        if not correct:
            raise Failure(f"rank {job.rank} on {host()} got a wrong sum from an all-reduce")
    # What each link carries in a ring, which nccl-tests calls the bus bandwidth.
    bandwidth = 2 * (job.ranks - 1) / job.ranks * mib * 2**20 / seconds
    return f"an all-reduce of {mib} MiB took {seconds * 1e3:.1f} ms: {bandwidth / 1e9:.2f} GB/s"


def _idle_gpus(members: list[Member]) -> list[str]:
    if not members:
        return []
    first = members[0]
    if not first.gpu and os.environ.get("SLURM_STEP_GPUS"):
        return [
            "warning: the job has GPUs but torch sees none, so it trains on CPUs; check the driver and torch's build"
        ]
    if (ranks := sum(member.host == first.host for member in members)) < first.visible_gpus:
        return [f"warning: only {ranks} of the {first.visible_gpus} GPUs on {first.host} have a rank"]
    return []


def _ranks(ranks: list[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spans}"
