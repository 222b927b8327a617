"""The typed schema, its loader and presets, and the arithmetic of a run. Nothing here imports torch."""

from .errors import Diverged, Failure, Interrupted, UserError
from .load import Overrides, config_from_dict, load_config, preset_names, to_yaml
from .model import ModelConfig
from .schema import Config, OptimConfig

__all__ = [
    "Config",
    "Diverged",
    "Failure",
    "Interrupted",
    "ModelConfig",
    "OptimConfig",
    "Overrides",
    "UserError",
    "config_from_dict",
    "load_config",
    "preset_names",
    "to_yaml",
]
