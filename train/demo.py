"""The dataset that needs no download: the source of this Python's standard library."""

import fcntl
import sys
import sysconfig
from pathlib import Path

from .. import data
from ..data.manifest import MANIFEST

NAME = "python-stdlib"

# Other people's packages, test fixtures in odd encodings, and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def stdlib_dataset() -> Path:
    """Prepared on first use."""
    out = Path("datasets", f"{NAME}-{sys.version_info.major}.{sys.version_info.minor}")
    out.parent.mkdir(exist_ok=True)
    # Under torchrun every rank gets here.
    with out.with_name(f".{out.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Once made it stays, so that an update of Python does not change the data under a run.
        if not (out / MANIFEST).exists():
            data.prepare(_sources(), out, vocab_size=2048)
    return out


def _sources() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in root.iterdir() if path.name not in _LEFT_OUT]
    files = [file for top in tops for file in ([top] if top.suffix == ".py" else top.rglob("*.py"))]
    return sorted(file for file in files if file.is_file() and _LEFT_OUT.isdisjoint(file.relative_to(root).parts))
