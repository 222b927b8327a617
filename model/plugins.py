"""Mixers, feed-forwards and other code from a researcher's own package."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ..configs import ModelConfig, UserError


def import_named(key: str, name: str) -> Any:
    """What `package.module:name` names, or None."""
    module, _, attribute = name.partition(":")
    # `python -m manyheads` finds modules in the working folder, so `manyheads` must too.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise UserError(f"{key}={name}: {error}; install its package, or put it on PYTHONPATH") from None


def build_plugin(key: str, name: str, options: Mapping[str, Any], config: ModelConfig, layer: int) -> nn.Module:
    kind, (module, _, attribute) = import_named(key, name), name.partition(":")
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"{key}={name}: {module} has no torch.nn.Module class named {attribute}")
    try:
        inspect.signature(kind).bind(config, layer, **options)
    except TypeError as error:
        raise UserError(f"{key}={name}: {error}; it is built as {attribute}(config, layer, **{key}_options)") from None
    return kind(config, layer, **options)
