"""Between our model section and the config.json of `transformers`. What has no exact equal is refused by name."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .derive import derive
from .errors import UserError
from .families import FAMILIES, Family, Setting
from .fields import one_of
from .model import ModelConfig
from .schema import Config

CONFIG_FILE = "config.json"
Settings = Mapping[str, Any]

# Our keys that leave the function that the weights compute as it is.
_INCIDENTAL = {"pretrained", "parameters", "init", "prompt_prefix", "adaptive_shrink", "max_positions"}
_INCIDENTAL |= {"chat", "dropout", "attention_dropout", "ffn_dropout"}
_NEVER = {"auto_map": "names code in the repository, which is never run", "quantization_config": "quantises weights"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content


def from_transformers(settings: Settings, where: str) -> ModelConfig:
    try:
        if (family := FAMILIES.get(settings.get("model_type", ""))) is None:
            raise ValueError(f"its model_type is {settings.get('model_type')}, and not {one_of(FAMILIES)}")
        for key, why in _NEVER.items():
            if settings.get(key):
                raise ValueError(f"its {key} {why}")
        return _read(family, settings)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"it would have model.{problem['loc'][0]}={problem['input']}"
    except KeyError as error:
        cause = f"its {CONFIG_FILE} lacks {error}"
    except (UserError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        cause = str(error)
    raise UserError(f"cannot import {where}: {cause}")


def to_transformers(model: ModelConfig) -> dict[str, Any]:
    """The settings of the first family that, read back, give this model again. So no key can be lost unnoticed."""
    misfits = {}
    for model_type, family in FAMILIES.items():
        if model.width % model.heads and not family.uneven_heads:
            continue
        settings = {"architectures": [family.architecture], "model_type": model_type} | _write(family, model)
        try:
            misfits[family.title] = _differences(model, _read(family, settings))
        except UserError:  # With some of our keys left out, the others contradict each other.
            continue
        if not misfits[family.title]:
            return settings
    misfits = misfits or {"Mistral": [f"model.head_size={model.head_size}"]}
    nearest = min(misfits, key=lambda title: len(misfits[title]))
    raise UserError(
        f"no architecture of `transformers` that manyheads writes has {', '.join(misfits[nearest])} with this "
        f"model's other keys (the nearest is {nearest}); `eval --tasks` and `generate` take the model as it is"
    )


def _read(family: Family, settings: Settings) -> ModelConfig:
    for key, value in family.only.items():
        if settings.get(key, value) != value:
            raise ValueError(f"its {key}={settings[key]} is not supported")
    values = {ours: _read_setting(setting, settings) for ours, setting in family.settings.items()}
    values |= {**family.always, **_read_rope(family, settings), "init": "normal", "prompt_prefix": "tokenizer"}
    if "window" in values and not _slides(settings, values["layers"]):
        del values["window"]
    model = ModelConfig.model_validate({key: value for key, value in values.items() if value is not None})
    return derive(Config(model=model).replace({"data.seq_len": 1})).model


def _write(family: Family, model: ModelConfig) -> dict[str, Any]:
    settings = dict(family.only) | {theirs: getattr(model, ours) for theirs, ours in family.dropouts.items()}
    for ours, (key, default, words) in family.settings.items():
        value = getattr(model, ours)
        if words:
            value = next((theirs for theirs, meaning in words.items() if meaning == value), default)
        settings |= {key: value} if isinstance(key, str) else dict(zip(key, value, strict=True))
    if "window" in family.settings:
        settings |= {"use_sliding_window": model.window is not None, "max_window_layers": 0}
    return settings | _write_rope(family, model)


def _read_setting(setting: Setting, settings: Settings) -> Any:
    key, default, words = setting
    value = settings.get(key, default) if isinstance(key, str) else tuple(map(settings.get, key, default))
    if words and value not in words:
        raise ValueError(f"its {key}={value} is not supported; {one_of(words)} would be")
    return words[value] if words else value


def _slides(settings: Settings, layers: int) -> bool:
    """Whether `sliding_window` applies. Qwen has a switch, and spares the blocks before `max_window_layers`."""
    qwen = settings["model_type"].startswith("qwen")
    if qwen and not settings.get("use_sliding_window"):
        return False
    spared = settings.get("max_window_layers", 28) if qwen else 0
    usual = ["full_attention" if layer < spared else "sliding_attention" for layer in range(layers)]
    kinds = set(settings.get("layer_types") or usual)
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        raise ValueError("its layer_types or max_window_layers give only some blocks a sliding window")
    return kinds == {"sliding_attention"}


def _read_rope(family: Family, settings: Settings) -> dict[str, Any]:
    if not family.rope:
        return {}
    base_key, fraction_key, usual_fraction = family.rope
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    fraction = rope.get("partial_rotary_factor", settings.get(fraction_key, usual_fraction))
    if usual_fraction == 1 and fraction not in (1, None):
        raise ValueError(f"its partial_rotary_factor={fraction} is not supported")
    values = {"rope_base": rope.get("rope_theta", settings.get(base_key, 10_000)), "rope_fraction": fraction}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        original = rope["original_max_position_embeddings"]
        wavelengths = original / rope["high_freq_factor"], original / rope["low_freq_factor"]
        values["rope_stretch"] = rope["factor"], *wavelengths
    elif kind != "default":
        raise ValueError(f"its rope_type={kind} is not supported; default or llama3 would be")
    return values


def _write_rope(family: Family, model: ModelConfig) -> dict[str, Any]:
    """With the older keys, which vLLM and every release of `transformers` read."""
    if not family.rope:
        return {}
    base_key, fraction_key, usual_fraction = family.rope
    settings: dict[str, Any] = {base_key: float(model.rope_base)}
    if usual_fraction != 1:
        settings[fraction_key] = model.rope_fraction
    if model.rope_stretch:
        factor, short, long = model.rope_stretch
        settings["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "original_max_position_embeddings": math.ceil(long),
            "low_freq_factor": math.ceil(long) / long,
            "high_freq_factor": math.ceil(long) / short,
        }
    return settings


def _differences(model: ModelConfig, other: ModelConfig) -> list[str]:
    def essence(of: ModelConfig) -> dict[str, Any]:
        values = of.model_dump(mode="json", exclude=_INCIDENTAL)
        values["rope_stretch"] = of.rope_stretch and [float(f"{number:.12g}") for number in of.rope_stretch]
        values["adaptive_cutoffs"] = [ids.start for ids, _ in of.clusters[1:]]
        return {key: value for key, value in values.items() if model.position == "rope" or "rope_" not in key}

    theirs = essence(other)
    return [f"model.{key}={value}" for key, value in essence(model).items() if value != theirs[key]]
