"""Which plug-ins a checkpoint may name. Its config is data: it never imports code on its own say-so."""

import hashlib
import importlib.util
import json
import os
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ..configs import ModelConfig, UserError
from ..configs.fields import is_plugin


def plugins(model: ModelConfig) -> dict[str, str]:
    return {part: getattr(model, part) for part in ("mixer", "ffn") if is_plugin(getattr(model, part))}


def find_module(name: str) -> ModuleSpec | None:
    """Where a module is, on the path or in the working folder, without running it."""
    return importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])


def remember_plugins(model: ModelConfig) -> None:
    """The user has trained with these, so their checkpoints may name them with the same options."""
    for part in plugins(model):
        # A compute node's home may be read-only; --trust-code then does the same.
        with suppress(OSError):
            _marker(model, part).parent.mkdir(parents=True, exist_ok=True)
            _marker(model, part).touch()


def require_known_plugins(model: ModelConfig, folder: Path) -> None:
    for part, name in plugins(model).items():
        if not _marker(model, part).exists():
            raise UserError(
                f"{folder} names the code model.{part}={name}, which you have not trained with; "
                "pass --trust-code to import and run it"
            )


def _marker(model: ModelConfig, part: str) -> Path:
    identity = json.dumps([getattr(model, part), getattr(model, f"{part}_options")], sort_keys=True)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "manyheads" / "plugins" / hashlib.sha256(identity.encode()).hexdigest()
