"""A copy of the code in the run directory, so that a job runs what was submitted however late it starts.

`python COPY ARGUMENTS` is `manyheads ARGUMENTS`: Python runs a folder's `__main__.py`, and imports from there first.
"""

import shutil
import tempfile
from pathlib import Path

from ..configs import Config
from ..train.versions import Sources, digest, is_installed, own_sources, plugin_sources
from .history import FOLDER

# A larger file in a plug-in's package, such as one of weights, is linked to instead.
_LARGEST_COPY = 4 * 2**20


def copy_path(config: Config) -> Path:
    """Named after its content, so that a later submission never changes the files under an earlier one."""
    return _place(config, _sources(config))


def freeze(config: Config) -> Path:
    sources = _sources(config)
    if not (copy := _place(config, sources)).exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as folder:
            for name, path in sources.items():
                target = Path(folder, "code", name)
                target.parent.mkdir(parents=True, exist_ok=True)
                if _is_copied(path):
                    shutil.copy(path, target)
                else:
                    target.symlink_to(path.resolve())
            Path(folder, "code").rename(copy)
    return copy


def running_copy() -> Path | None:
    """The copy that this process runs from, if it does."""
    root = Path(__file__).parents[2]
    return root if root.parent.name == FOLDER and (root / "__main__.py").exists() else None


def _sources(config: Config) -> Sources:
    own, plugins = own_sources(), plugin_sources(config)
    # An installed package with compiled parts looks for its libraries beside itself, so it stays where it is.
    fixed = {name.split("/")[0] for name, path in plugins.items() if path.suffix == ".so" and is_installed(path)}
    plugins = {name: path for name, path in plugins.items() if name.split("/")[0] not in fixed}
    return {**plugins, **own, "__main__.py": own["manyheads/__main__.py"]}


def _place(config: Config, sources: Sources) -> Path:
    copied = {name: path for name, path in sources.items() if _is_copied(path)}
    return Path(config.run.dir, FOLDER, f"code-{digest(copied)}")


def _is_copied(path: Path) -> bool:
    return path.stat().st_size <= _LARGEST_COPY
