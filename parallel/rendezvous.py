"""The key-value store through which the ranks of a job find each other. On one machine it stays on loopback."""

# torch.distributed documents its stores, but does not list them as exports.
# pyright: reportPrivateImportUsage=false

import os
import socket
import sys
from datetime import timedelta

import torch.distributed as dist

from ..configs import Failure
from .job import JOB_FOLDER, Job, host, meeting_point, step_name


def open_store(job: Job, timeout: float) -> dist.Store:
    if job.local_ranks == job.ranks:
        _use_loopback()
    if job.ranks == 1:
        return dist.HashStore()
    if job.from_srun:
        # Should two jobs pick one port, the ranks of the second must not join the first.
        return dist.PrefixStore(step_name(), _tcp_store(job, timeout))
    if JOB_FOLDER in os.environ:
        return dist.FileStore(f"{os.environ[JOB_FOLDER]}/store", job.ranks)
    # torchrun's store outlives the ranks that it restarts.
    store, _, _ = next(dist.rendezvous("env://", job.rank, job.ranks, timeout=timedelta(seconds=timeout)))
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _tcp_store(job: Job, timeout: float) -> dist.Store:
    address, port = meeting_point()
    if local := address.startswith("127.") or address == "localhost":
        _use_loopback()
    try:
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((address, port)).detach() if local and job.rank == 0 else None
        return dist.TCPStore(
            address,
            port,
            job.ranks,
            is_master=job.rank == 0,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener,
        )
    except (OSError, dist.DistError) as error:
        task = "reach rank 0 at" if job.rank else "listen on"
        raise Failure(f"rank {job.rank} on {host()} cannot {task} {address}:{port}: {error}") from None


def _use_loopback() -> None:
    for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
