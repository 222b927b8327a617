"""How a task of srun gets its Python: directly, or inside an Apptainer or Pyxis container."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ..configs import UserError
from ..configs.fields import user_path
from ..configs.slurm import SlurmConfig


def rank_command(slurm: SlurmConfig, paths: Iterable[str | Path | None]) -> tuple[list[str], list[str]]:
    """Options for srun, and the words that start Python. A container sees `paths` where the host does."""
    if not (image := slurm.container):
        return [], [slurm.python or sys.executable]
    local = [user_path(path).absolute() for path in (Path.cwd(), *paths) if path and "://" not in str(path)]
    for path in local:
        if set(",:") & set(str(path)):
            raise UserError(f"slurm.container cannot mount {path}, as its name has a comma or a colon; rename it")
    mounts = ",".join([*dict.fromkeys(f"{path}:{path}" for path in local), *slurm.mounts])
    python = slurm.python or "python3"
    if not image.endswith(".sif"):
        options = {"image": image, "mounts": mounts, "workdir": Path.cwd()}
        return [f"--container-{name}={value}" for name, value in options.items()], [python]
    if "://" not in image and not Path(image).exists():
        raise UserError(f"slurm.container={image} does not exist")
    return [], ["apptainer", "exec", *["--nv"] * bool(slurm.gpus_per_node), "--bind", mounts, image, python]
