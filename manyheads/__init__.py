"""Train Transformers on anything from a laptop to a Slurm cluster: one config names one run."""

import importlib
from types import ModuleType

_PACKAGES = ("checkpoint", "configs", "data", "infer", "launch", "model", "parallel", "scaling", "train")


def __getattr__(name: str) -> ModuleType:
    """Import a subpackage on first use, so that `import manyheads` does not wait for torch."""
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
