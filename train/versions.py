"""Which code a run trains with, and whether that has changed since it last did."""

import ast
import hashlib
import importlib.metadata
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..checkpoint.trust import find_module, plugins
from ..configs import Config
from ..configs.load import RUN_MARKER
from . import rundir

log = logging.getLogger("manyheads")

# Files, by their paths below a folder of sys.path.
Sources = dict[str, Path]

_LIBRARIES = ("torch", "deepspeed", "megatron-core", "numpy")


def record_versions(run: Path, config: Config, step: int) -> None:
    """Add to the run's record the code that trains it after `step`, unless that is the same as before."""
    now = {"manyheads": digest(own_sources()), "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            now[library] = importlib.metadata.version(library)
    if code := {name: path for name, path in plugin_sources(config).items() if path.suffix == ".py"}:
        now["plug-ins"] = digest(code)

    # Steps after the checkpoint are trained again, so what trained them no longer counts.
    earlier = [entry for entry in rundir.read_record(run).get("versions", []) if entry["from_step"] <= step]
    before = earlier[-1]["code"] if earlier else {}
    if before and (
        changes := [f"{name} {before.get(name)} -> {now[name]}" for name in now if before.get(name) != now[name]]
    ):
        log.warning(f"warning: this run resumes on other code than it was trained with: {', '.join(changes)}")
    rundir.update_record(run, versions=earlier + [{"from_step": step + 1, "code": now}] * (before != now))


def digest(sources: Sources) -> str:
    total = hashlib.sha256()
    for name in sorted(sources):
        total.update(os.fsencode(name) + b"\0" + hashlib.sha256(sources[name].read_bytes()).digest())
    return total.hexdigest()[:12]


def own_sources() -> Sources:
    """In an editable install each subpackage lies in a folder of its own."""
    names = ["manyheads", *(f"manyheads.{name}" for name in (*importlib.import_module("manyheads")._PACKAGES, "cli"))]
    return {name: path for package in names for name, path in _files(package)}


def plugin_sources(config: Config) -> Sources:
    """The plug-ins' packages, and the modules beside them that they import. None of it is run."""
    sources: Sources = {}
    pending = [name.partition(":")[0].partition(".")[0] for name in plugins(config).values()]
    seen = {"manyheads", *pending}
    while pending:
        for name, path in _files(pending.pop()):
            sources[name] = path
            home = path.parents[name.count("/")]
            if path.suffix == ".py" and not is_installed(path):
                beside = {module for module in _imports(path) - seen if _has_module(home, module)}
                seen |= beside
                pending += beside
    return sources


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _files(module: str) -> Iterator[tuple[str, Path]]:
    spec = find_module(module)
    if spec and spec.origin and spec.has_location and not spec.submodule_search_locations:
        yield Path(spec.origin).name, Path(spec.origin)
    for root in (spec and spec.submodule_search_locations) or ():
        for folder, folders, files in os.walk(root, followlinks=True):
            folders[:] = [name for name in folders if _is_source(name) and not Path(folder, name, RUN_MARKER).exists()]
            for path in (Path(folder, name) for name in files if _is_source(name)):
                if path.is_file():
                    yield f"{module.replace('.', '/')}/{path.relative_to(root).as_posix()}", path


def _is_source(name: str) -> bool:
    return not (name.startswith(".") or name.endswith("~") or name == "__pycache__")


def _has_module(folder: Path, module: str) -> bool:
    return (folder / f"{module}.py").exists() or any((folder / module).glob("*.py"))


def _imports(path: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}
