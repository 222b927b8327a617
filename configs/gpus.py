"""The kinds of GPU that runs are planned for, with their makers' figures."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    memory_gib: float
    tflops: float
    """Dense, in 16 bits."""
    memory_gbps: float
    """GB/s, as are the two below: for each GPU, in one direction."""
    link_gbps: float
    """To the other GPUs of its node."""
    network_gbps: float
    """To other nodes, as such machines are usually built."""
    watts: float


GPUS = {
    "h100": Gpu(80, 989, 3350, 450, 50, 700),
    "h100-pcie": Gpu(80, 756, 2000, 64, 25, 350),
    "h200": Gpu(140, 989, 4800, 450, 50, 700),
    "h100-nvl": Gpu(94, 835, 3900, 300, 25, 400),
    "h200-nvl": Gpu(140, 835, 4800, 450, 25, 600),
    "b200": Gpu(179, 2250, 8000, 900, 50, 1000),
    "a100": Gpu(80, 312, 2039, 300, 25, 400),
    "a100-40gb": Gpu(40, 312, 1555, 300, 25, 400),
    "l40s": Gpu(45, 362, 864, 32, 12.5, 350),
    "rtx4090": Gpu(24, 165, 1008, 32, 1.25, 450),
}


def find_gpu(name: str) -> str | None:
    """The kind that a cluster's name stands for, such as `nvidia_a100-sxm4-40gb`."""
    plain = re.sub(r"[\W_]", "", name.lower())
    kinds = [kind for kind in GPUS if all(part in plain for part in kind.split("-"))]
    return max(kinds, key=len, default=None)
