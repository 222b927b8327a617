"""Settle what a config leaves to the hardware, and join the job's other ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..configs import Config
from ..configs.layout import Layout
from ..configs.memory import fit_layout
from ..parallel import devices
from ..parallel.job import Job, find_job
from ..parallel.mesh import Mesh, open_mesh
from .startup import join_job


class Machine(NamedTuple):
    mesh: Mesh
    layout: Layout
    dtype: torch.dtype
    compiled: bool
    roll_call: tuple[str, ...] = ()
    """What the check at start-up found, for rank 0 to log."""

    def __str__(self) -> str:
        precision = next(name for name, dtype in devices.DTYPES.items() if dtype == self.dtype)
        hardware = f"{self.layout.ranks} x {devices.device_name(self.mesh.device)}"
        return f"{hardware}, {precision}{', compiled' if self.compiled else ''}: {self.layout}"


@contextmanager
def open_machine(config: Config) -> Iterator[Machine]:
    job = find_job() or Job()
    switch_on = config.train.deterministic and not torch.are_deterministic_algorithms_enabled()
    if switch_on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = devices.claim_device(job)
    roll_call = tuple(join_job(job, device, config.parallel.timeout))
    # The groups do not depend on the micro-batch.
    with open_mesh(job, fit_layout(config, job.ranks, 4, None), device, config.parallel.timeout) as mesh:
        # Nodes may differ in memory, instruction set or compiler, and all must make the same choices.
        dtype = mesh.broadcast(devices.choose_dtype(config.train.precision, device))
        compiled = all(mesh.gather(devices.should_compile(config, device, job.ranks)))
        memory = min(mesh.gather(devices.gpu_bytes(device) or 0))
        layout = fit_layout(config.replace({"train.compile": compiled}), job.ranks, dtype.itemsize, memory or None)
        yield Machine(mesh, layout, dtype, compiled, roll_call)
    if switch_on:
        torch.use_deterministic_algorithms(False)
