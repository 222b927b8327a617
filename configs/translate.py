"""Between our model section and the config.json of `transformers`. What has no exact equal is refused by name."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .derive import derive
from .errors import UserError
from .families import FAMILIES
from .family import Family, Setting
from .fields import one_of
from .likeness import differences
from .model import ModelConfig
from .schema import Config

CONFIG_FILE = "config.json"
# How images are normalised. The second holds what the first would, as one of its sections.
IMAGE_FILES = "preprocessor_config.json", "processor_config.json"
Settings = Mapping[str, Any]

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


def read_model(folder: Path, where: str) -> ModelConfig:
    """That of a Hugging Face folder."""
    images = next((read_json(folder / name) for name in IMAGE_FILES if (folder / name).exists()), {})
    return from_transformers(read_json(folder / CONFIG_FILE), where, images.get("image_processor", images))


def from_transformers(settings: Settings, where: str, images: Settings | None = None) -> ModelConfig:
    try:
        if (family := FAMILIES.get(settings.get("model_type", ""))) is None:
            raise ValueError(f"its model_type is {settings.get('model_type')}, and not {one_of(FAMILIES)}")
        for key, why in _NEVER.items():
            if settings.get(key):
                raise ValueError(f"its {key} {why}")
        return _read(family, settings, images)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"it would have model.{problem['loc'][0]}={problem['input']}"
    except KeyError as error:
        cause = f"its {CONFIG_FILE} lacks {error}"
    except (UserError, ValueError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        cause = str(error)
    raise UserError(f"cannot import {where}: {cause}")


def to_transformers(model: ModelConfig) -> dict[str, Any]:
    """The settings of the first family that, read back, give this model again. So no key can be lost unnoticed."""
    misfits = {}
    # An encoder's pooler tells its family, even under a head that has none.
    for model_type, family in sorted(FAMILIES.items(), key=lambda item: item[1].always.get("pooler") != model.pooler):
        headed = family.with_head(model.head if model.head in family.heads else next(iter(family.heads)))
        written = _write(headed, model if family.uneven_heads else _with_even_heads(model))
        settings = {"architectures": [headed.architecture], "model_type": model_type} | written
        try:
            theirs = _read(family, settings)
        except (UserError, ValueError):  # With some of our keys left out, the others contradict each other.
            continue
        if not (found := differences(model, theirs)):
            return settings
        if (theirs.architecture, theirs.reads_text) == (model.architecture, model.reads_text):
            misfits[family.title] = found
    nearest = min(misfits, key=lambda title: len(misfits[title]), default=None)
    keys = ", ".join(misfits[nearest]) if nearest else f"model.architecture={model.architecture}"
    hint = f" (the nearest is {nearest})" if nearest else ""
    raise UserError(
        f"no architecture of `transformers` that manyheads writes has {keys} with this model's other keys{hint}; "
        "the other commands take the model as it is"
    )


def _with_even_heads(model: ModelConfig) -> ModelConfig:
    """Heads that do not divide the width become one, so that they show as a difference."""
    one = {"heads": 1, "kv_heads": 1, "head_size": model.width}
    return model.model_copy(update=one) if model.width % model.heads else model


def _read(family: Family, settings: Settings, images: Settings | None = None) -> ModelConfig:
    values, flat = _read_head(family, settings), _flattened(settings)
    for key, value in family.with_head(values["head"]).only.items():
        if settings.get(key, value) != value:
            raise ValueError(f"its {key}={settings[key]} is not supported")
    values |= {ours: _read_setting(setting, flat) for ours, setting in family.settings.items()}
    values |= {**family.always, **_read_rope(family, settings), "init": "normal", "prompt_prefix": "tokenizer"}
    if "window" in values and not _slides(settings, values["layers"]):
        del values["window"]
    if images and "channels" in values:
        values |= _read_normalisation(images, values["channels"])
    model = ModelConfig.model_validate({key: value for key, value in values.items() if value is not None})
    return derive(Config(model=model).replace({"data.seq_len": 1})).model


def _write(family: Family, model: ModelConfig) -> dict[str, Any]:
    settings = {theirs: getattr(model, ours) for theirs, ours in family.dropouts.items()}
    for ours, (key, default, words, _, write, twin) in family.settings.items():
        value = write(model) if write else getattr(model, ours)
        if words:
            value = next((theirs for theirs, meaning in words.items() if meaning == value), default)
        settings |= {key: value} if isinstance(key, str) else dict(zip(key, value or default, strict=True))
        settings |= {twin: value} if twin else {}
    if "window" in family.settings:
        settings |= {"use_sliding_window": model.window is not None, "max_window_layers": 0}
    if labels := ["reward"] if model.head == "reward" else model.labels:
        settings["id2label"] = {str(number): label for number, label in enumerate(labels)}
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
    return _nested({**settings, **family.only, **family.written, **_write_rope(family, model)})


def _flattened(settings: Settings) -> dict[str, Any]:
    """With the entries of sections under dotted keys. Old files override a section with one that ends in `_dict`."""
    sections = sorted(name for name, section in settings.items() if isinstance(section, dict))
    entries = {f"{name.removesuffix('_dict')}.{key}": x for name in sections for key, x in settings[name].items()}
    return {**settings, **entries}


def _nested(flat: Settings) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for dotted, value in flat.items():
        section, _, key = dotted.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[key] = value
    return settings


def _read_setting(setting: Setting, settings: Settings) -> Any:
    key, default, words, read, _, twin = setting
    value = settings.get(key, default) if isinstance(key, str) else tuple(map(settings.get, key, default))
    if twin and settings.get(twin, default) != value:
        raise ValueError(f"its {twin}={settings.get(twin, default)} differs from its {key}={value}")
    if words and value not in words:
        raise ValueError(f"its {key}={value} is not supported; {one_of(words)} would be")
    if read:
        return read(value) if isinstance(key, str) else read(*value)
    return words[value] if words else value


def _read_head(family: Family, settings: Settings) -> dict[str, Any]:
    named = settings.get("architectures") or []
    found = [name for name, head in family.heads.items() if family.stem + head.suffix in named]
    head = (found or list(family.heads))[0]
    if head not in ("labels", "tags"):
        return {"head": head}
    if not found:
        return {"head": head, "labels": ["untrained"]}
    names = settings.get("id2label") or {str(n): f"LABEL_{n}" for n in range(min(settings.get("num_labels", 2), 10**6))}
    if len(names) == 1 and "reward" in found:
        return {"head": "reward"}
    return {"head": head, "labels": [str(names[str(number)]) for number in range(len(names))]}


def _read_normalisation(images: Settings, channels: int) -> dict[str, Any]:
    """Ours is of pixels in [0, 1], and theirs of bytes times a factor."""
    unit = round(255 * (images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 1), 12)
    given = images if images.get("do_normalize", True) else {"image_mean": 0, "image_std": 1}
    found = {key: given[key] for key in ("image_mean", "image_std") if given.get(key) is not None}
    return {key: [x / unit for x in (xs if isinstance(xs, list) else [xs])[:channels]] for key, xs in found.items()}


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
    base_key, fraction_key, usual_fraction, base = family.rope
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    fraction = rope.get("partial_rotary_factor", settings.get(fraction_key, usual_fraction))
    if usual_fraction == 1 and fraction not in (1, None):
        raise ValueError(f"its partial_rotary_factor={fraction} is not supported")
    values = {"rope_base": rope.get("rope_theta", settings.get(base_key, base)), "rope_fraction": fraction}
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
    base_key, fraction_key, usual_fraction, _ = family.rope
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
