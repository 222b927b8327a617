"""Which plug-ins a checkpoint may name. Its config is data: it never imports code on its own say-so."""

import hashlib
import importlib.util
import json
import os
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ..configs import Config, ModelConfig, UserError
from ..configs.fields import is_plugin


def plugins(config: Config | ModelConfig) -> dict[str, str]:
    """The code that a model names, or a whole run, by key."""
    model = config.model if isinstance(config, Config) else config
    names = {"model.mixer": model.mixer, "model.ffn": model.ffn}
    names["rlhf.reward"] = (isinstance(config, Config) and config.rlhf.reward) or ""
    return {key: name for key, name in names.items() if is_plugin(name)}


def find_module(name: str) -> ModuleSpec | None:
    """Where a module is, on the path or in the working folder, without running it."""
    return importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])


def remember_plugins(config: Config) -> None:
    """The user has trained with these, so their checkpoints may name them with the same options."""
    for key, name in plugins(config).items():
        # A compute node's home may be read-only; --trust-code then does the same.
        with suppress(OSError):
            _marker(config, key, name).parent.mkdir(parents=True, exist_ok=True)
            _marker(config, key, name).touch()


def require_known_plugins(config: Config | ModelConfig, folder: Path) -> None:
    for key, name in plugins(config).items():
        if not _marker(config, key, name).exists():
            raise UserError(
                f"{folder} names the code {key}={name}, which you have not trained with; "
                "pass --trust-code to import and run it"
            )


def _marker(config: Config | ModelConfig, key: str, name: str) -> Path:
    model = config.model if isinstance(config, Config) else config
    options = {"model.mixer": model.mixer_options, "model.ffn": model.ffn_options}.get(key, key)
    identity = json.dumps([name, options], sort_keys=True)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "manyheads" / "plugins" / hashlib.sha256(identity.encode()).hexdigest()
