"""The text of a batch script. Whatever a user wrote stays text in it, but for the set-up lines."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..configs import UserError
from ..configs.slurm import SlurmConfig

# sbatch's long options by name. True is an option without a value, and None leaves one out.
Options = Mapping[str, str | int | bool | None]

_CPUS_PER_GPU = 4


def batch_script(slurm: SlurmConfig, name: str, log: str, options: Options, body: Iterable[str]) -> str:
    """`options` say what the job needs, and `slurm` where it may get that. `log` comes from `output_path`."""
    lines = {
        "job-name": re.sub(r"[^\w.+-]", "_", name),
        **options,
        "mem": slurm.memory,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "exclude": slurm.exclude,
        "output": log,
        "open-mode": "append",
        "requeue": True,
    }
    extra = [(name[2:], value if equals else True) for name, equals, value in (o.partition("=") for o in slurm.options)]
    header = [_directive(name, value) for name, value in (*lines.items(), *extra) if value is not None]
    exports = [f"export {name}={quote(value)}" for name, value in slurm.env.items()]
    return "\n".join(["#!/bin/bash", *header, "", "set -e", *slurm.setup, *exports, "", *body, ""])


def training_options(slurm: SlurmConfig) -> Options:
    gpus = f"{slurm.gpu_type}:{slurm.gpus_per_node}" if slurm.gpu_type else slurm.gpus_per_node
    # Some clusters take GPUs only through --gres.
    asked = any(re.match(r"--gres=(.*,)?gpu\b", option) for option in slurm.options)
    return {
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.tasks_per_node,
        "gpus-per-node": gpus if slurm.gpus_per_node and not asked else None,
        "cpus-per-task": slurm.cpus_per_rank or (_CPUS_PER_GPU if slurm.gpus_per_node else 1),
        "signal": f"USR1@{slurm.warning}",
    }


def interpreter(slurm: SlurmConfig) -> str:
    """The Python for the batch script itself, which runs outside any container."""
    return sys.executable if slurm.container else slurm.python or sys.executable


def output_path(path: Path) -> str:
    """Slurm expands `%j` in the path of a log, unless that has a backslash, which then escapes what follows it."""
    if re.search(r"[\n\r]", text := str(path)):
        raise UserError(f"Slurm cannot write a log to {text!r}, which has a line break; choose another folder")
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def option_names(script: str) -> list[str]:
    return re.findall(r"^#SBATCH\s+--([a-z-]+)", script, re.MULTILINE)


def command_line(words: Sequence[str | Path]) -> str:
    return " ".join(quote(str(word)) for word in words)


def quote(text: str) -> str:
    """One word for bash, on one line: sbatch refuses a script with a carriage return in it."""
    if text.isprintable():
        return shlex.quote(text)
    plain = {byte for byte in range(32, 127) if chr(byte) not in "\\'"}
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def _directive(name: str, value: str | int) -> str:
    """sbatch splits these lines itself. It knows quotes, backslashes and comments, and expands nothing."""
    if value is True:
        return f"#SBATCH --{name}"
    if re.fullmatch(r"[\w@%+=:,./-]+", text := str(value)):
        return f"#SBATCH --{name}={text}"
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    return f'#SBATCH --{name}="{escaped}"'
