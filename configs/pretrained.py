"""What `model.pretrained` says of a config: the architecture, and the optimizer with which to go on."""

from pathlib import Path
from typing import Any

from . import hub
from .errors import UserError
from .fields import is_plugin, user_path
from .parse import read_file
from .schema import Config
from .translate import CONFIG_FILE, IMAGE_FILES, read_model

_OWN_CONFIG = "config.yaml"


def locate(model: str) -> tuple[str, Path]:
    """A MODEL's lasting name, and its folder. Of a model on the hub, only the configs are fetched."""
    if hub.is_name(model):
        folder = hub.fetch(model, [CONFIG_FILE, *IMAGE_FILES])
        return hub.pinned(model, folder), folder
    folder = user_path(model).resolve()
    return str(folder), folder


def not_a_model(model: str | Path, folder: Path) -> UserError:
    problem = f"has no checkpoint and no {CONFIG_FILE}" if folder.exists() else "does not exist"
    return UserError(
        f"{model} {problem}; name a run directory, such as runs/demo, one of its checkpoints, or a Hugging Face "
        "name or folder"
    )


def has_saved(run: Path) -> bool:
    return any(run.glob("checkpoints/step-*/manifest.json"))


def pretrained_values(model: str, run: Path) -> dict[str, Any]:
    """By dotted key. A run that has saved knows them itself, so resuming needs neither the hub nor the folder."""
    if has_saved(run) and (run / _OWN_CONFIG).exists():
        values = _own_values(run)
        if hub.is_pin_of(values.get("model.pretrained") or "", model):
            return values

    name, folder = locate(model)
    if (folder / _OWN_CONFIG).exists() and not (folder / CONFIG_FILE).exists():
        return _own_values(folder) | {"model.pretrained": name}
    if not (folder / CONFIG_FILE).exists():
        raise not_a_model(f"model.pretrained={model}", folder)
    section = Config(model=read_model(folder, model)).to_dict()["model"] | {"pretrained": name}
    return {f"model.{key}": value for key, value in section.items()}


def _own_values(folder: Path) -> dict[str, Any]:
    """Without plug-ins: only the user's own config may name code."""
    values = {key: value for key, _, value in read_file(folder / _OWN_CONFIG)[1] if key.startswith("model.")}
    for key in "model.mixer", "model.ffn":
        if is_plugin(str(values.get(key))):
            values |= {key: None, f"{key}_options": None}
    return values
