"""The `slurm` section: what a job asks of the cluster, and how it prepares a node."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from .errors import UserError
from .fields import Count, Section, Size, Text

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_LONGEST_DEFAULT_WARNING = 300


def parse_time(text: str) -> int | None:
    """Seconds, read as Slurm reads them. None if the text is no length of time, such as UNLIMITED."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, *clock = match.groups()
    clock = [int(part) for part in clock if part]
    units = (3600, 60, 1) if days or len(clock) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(clock, units, strict=False))


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {expected}")
        return value

    return AfterValidator(check)


Line = Annotated[str, _matching(r"[^\0\n\r]+", "one line of text")]
Script = Annotated[str, _matching(r"[^\0]*", "text without a NUL character")]
Time = Annotated[str, _matching(_TIME.pattern, "minutes, hours:minutes:seconds or days-hours, as in 90, 4:00:00, 2-0")]
Memory = Annotated[str, _matching(r"(?i)\d+([KMGT]B?)?", "a size such as 500G, or 0 for all of a node's memory")]
Option = Annotated[
    str, _matching(r"--[a-z][a-z-]*(=[^\0\n\r]*)?", "a long option, as in --exclusive or --reservation=lab")
]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")]


class SlurmConfig(Section):
    nodes: Size = 1
    """Nodes to ask for. A run may be resubmitted on another number."""
    gpus_per_node: Count = 8
    """GPUs on each node, each with one rank. 0 runs on CPUs."""
    gpu_type: Line | None = None
    """The cluster's name for a kind of GPU, such as `h100`."""
    ranks_per_node: Size | None = None
    """Ranks on each node of a job without GPUs. Default: 1."""
    cpus_per_rank: Size | None = None
    """CPUs for each rank. Default: 4 with GPUs, else 1."""
    memory: Memory | None = None
    """Host memory on each node, such as `500G`; `0` is all of it. Default: the cluster's."""
    time: Time | None = None
    """Time limit of one job, not of the run: minutes, `4:00:00` or `2-0` (two days). Default: the partition's."""
    partition: Line | None = None
    """Partition to queue in."""
    account: Line | None = None
    """Account to charge."""
    qos: Line | None = None
    """Quality of service."""
    constraint: Line | None = None
    """Features that the nodes must have."""
    exclude: Line | None = None
    """Nodes to leave out, such as `n7,n[12-15]`."""
    options: list[Option] = Field(default=[])
    """More `#SBATCH` options, such as `--exclusive`. They come last, so they win."""
    setup: list[Script] = Field(default=[])
    """Shell lines that the batch script runs first, such as `module load cuda`."""
    env: dict[Variable, Script] = Field(default={})
    """Environment variables, taken literally. They are stored with the run; the job also inherits the
    environment of `submit`, which is not."""
    container: Line | None = None
    """An image for the ranks to run in: a `.sif` file through Apptainer, anything else through Pyxis."""
    mounts: list[Line] = Field(default=[])
    """More folders for the container to see, besides the run, its data and the working folder."""
    python: Text | None = None
    """The interpreter on the nodes. Default: the one that runs `submit`, or a container's `python3`."""
    warning_seconds: Annotated[Size, Field(le=65535)] | None = None
    """How long before the time limit the job stops to save; it needs one step and one checkpoint.
    Default: 300, or a quarter of `slurm.time` if that is less."""
    restarts: Count = 5
    """How often to start again after a crash, a hang or a dead node, with no new checkpoint in between."""

    @property
    def tasks_per_node(self) -> int:
        return self.gpus_per_node or self.ranks_per_node or 1

    @property
    def warning(self) -> int:
        limit = parse_time(self.time or "") or 4 * _LONGEST_DEFAULT_WARNING
        return self.warning_seconds or min(_LONGEST_DEFAULT_WARNING, max(limit, 60) // 4)

    def check(self) -> None:
        """Refuse combinations that cannot work. Only a job that is submitted needs them to."""
        if self.gpus_per_node and self.ranks_per_node not in (None, self.gpus_per_node):
            raise UserError(
                f"slurm.ranks_per_node={self.ranks_per_node} is for jobs without GPUs; add slurm.gpus_per_node=0, "
                f"or ask for slurm.gpus_per_node={self.ranks_per_node}"
            )
        if self.warning_seconds and 0 < (parse_time(self.time or "") or 0) <= self.warning_seconds:
            raise UserError(
                f"slurm.warning_seconds={self.warning_seconds} leaves nothing of slurm.time={self.time} to train in; "
                "lower the first or raise the second"
            )
