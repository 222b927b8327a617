"""Build a config from defaults, presets, files and overrides, in that order."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from .derive import derive
from .errors import UserError
from .fields import ASSUMED_VOCABULARY, DERIVED, user_path
from .parse import Dumper, Setting, read_file, read_mapping, read_override
from .pretrained import has_saved, pretrained_values
from .schema import SECTIONS, Config
from .sizing import sized

Overrides = Iterable[str] | Mapping[str, Any]

PRESETS = Path(__file__).with_name("presets")
RUN_MARKER = "run.json"
# Names the site file, which holds a cluster's `slurm` keys for all runs. Empty means that there is none.
SITE_VARIABLE = "MANYHEADS_SITE"

_LENGTHS = {"train.steps", "train.tokens", "train.epochs"}
# Setting one of a group clears the others.
_ALTERNATIVES = {key: sorted(group - {key}) for group in (_LENGTHS, {"data.path", "data.mix"}) for key in group}

# What a preset says of the keys on the right suits its own size, so it lapses with the key on the left.
_LAPSES = {
    "model.width": (
        *(f"model.{key}" for key in ("ffn_width", "head_size", "encoder_width", "encoder_heads", "joint_width")),
        *("optim.lr", "parallel.tensor", "parallel.pipeline"),
    ),
    "model.heads": ("model.head_size", "model.encoder_heads", "model.encoder_width"),
    "model.channels": ("model.image_mean", "model.image_std"),
    "model.dropout": ("model.attention_dropout", "model.ffn_dropout"),
    "model.memory": ("eval.memory", "eval.max_distance"),
    "model.position": ("eval.max_distance",),
    "data.seq_len": ("eval.max_distance",),
    "optim.name": ("optim.lr",),
    **dict.fromkeys(_LENGTHS, ("optim.warmup_steps", "optim.decay_steps")),
    "data.path": ("model.vocab_size",),
    "data.mix": ("model.vocab_size",),
}
_LAPSES["model.parameters"] = _LAPSES["model.width"] + _LAPSES["train.steps"]

# A config that sets all of these is a resolved one, such as a run's own, and needs nothing from `model.pretrained`.
_RESOLVED = {f"model.{key}" for key in ("architecture", "layers", "width", "position", "norm", "ffn", "init")}


def load_config(name: str | Path = "demo", overrides: Overrides = ()) -> Config:
    """`name` is a preset or a YAML file; `overrides` are KEY=VALUE strings, or values by dotted key."""
    path = _find(str(name), Path())
    layers = _Layers()
    layers.add_file(path, ())
    layers.values.setdefault("run.dir", str(Path("runs", path.stem)))
    # A run's own config, or the copy in one of its checkpoints, names that run wherever it has been moved.
    in_checkpoint = path.absolute().parent.parent.name == "checkpoints"
    if path.name == "config.yaml" and is_run(run := path.absolute().parents[2] if in_checkpoint else path.parent):
        layers.values["run.dir"] = str(run)
    layers.fill_from_site()
    layers.add(_read(overrides))
    return layers.build()


def config_from_dict(values: Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """The inverse of `Config.to_dict`."""
    layers = _Layers()
    layers.add(read_mapping(values))
    layers.add(_read(overrides))
    return layers.build()


def values_of(overrides: Overrides) -> dict[str, Any]:
    """By dotted key, as they were given."""
    return {key: value for key, _, value in _read(overrides)}


def to_yaml(config: Config) -> str:
    return yaml.dump(config.to_dict(), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def is_run(folder: Path) -> bool:
    return (folder / RUN_MARKER).exists() or has_saved(folder)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def _read(overrides: Overrides) -> Iterable[Setting]:
    return read_mapping(overrides) if isinstance(overrides, Mapping) else map(read_override, overrides)


def _find(name: str, folder: Path) -> Path:
    if name.lower() in preset_names():
        return PRESETS / f"{name.lower()}.yaml"
    path = folder / user_path(name)
    if is_run(path):
        return path / "config.yaml"
    if path.is_file():
        return path
    nearest = difflib.get_close_matches(name, preset_names(), n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the presets are {', '.join(preset_names())}"
    raise UserError(f"{path} is neither a config file nor a preset; {hint}")


class _Layers:
    """Values by dotted key, each layer of settings laid over those before it."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._from_presets: set[str] = set()
        self._named: set[str] = set()

    def add_file(self, path: Path, children: tuple[Path, ...]) -> None:
        if path.resolve() in children:
            raise UserError(f"{path} extends itself")
        extends, settings = read_file(path)
        if extends:
            self.add_file(_find(extends, path.parent), (*children, path.resolve()))
            # A file that extends another names another run.
            self.values.pop("run.dir", None)
        self.add(settings)
        if path.parent == PRESETS:
            self._from_presets.update(key for key, _, _ in settings)

    def add(self, layer: Iterable[Setting]) -> None:
        settings = list(layer)
        given = {key: value for key, _, value in settings if value is not None}
        self._from_presets -= {key for key, _, _ in settings}
        self._named |= {key for key, _, _ in settings}
        for key, value in given.items():
            for other in _ALTERNATIVES.get(key, ()):
                if other in given:
                    raise UserError(f"set {key} or {other}, not both")
                self.values.pop(other, None)
            if str(value) != str(self.values.get(key)):
                for lapsed in self._from_presets.intersection(_LAPSES.get(key, ())):
                    self.values.pop(lapsed, None)
        for key, entry, value in settings:
            if entry is not None:
                value = {**self.values.get(key, {}), entry: value}
                value = {name: item for name, item in value.items() if item is not None}
            self.values[key] = value
        self.values = {key: value for key, value in self.values.items() if value is not None}

    def fill_from_site(self) -> None:
        """Only what is still unset, as a run's own config.yaml lists every key."""
        default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "manyheads", "site.yaml")
        if not (name := os.environ.get(SITE_VARIABLE, str(default) if default.exists() else "")):
            return
        site = _Layers()
        site.add_file(user_path(name), ())
        for key, value in site.values.items():
            if not key.startswith(("slurm.", "data.cache_")):
                raise UserError(f"{name} sets {key}, but a site file holds only slurm.* and data.cache_* keys")
            if (own := self.values.get(key)) in (None, []):
                self.values[key] = value
            elif isinstance(own, dict) and isinstance(value, dict):
                self.values[key] = value | own

    def _add_pretrained(self, model: str) -> None:
        """Its architecture and recipe replace a preset's, and yield to what the user set."""
        if "model.parameters" in self.values:
            raise UserError("set model.pretrained or model.parameters, not both")
        chosen = self._named - self._from_presets - {"model.pretrained"}
        if chosen.issuperset(_RESOLVED):
            return
        replaced = {key for key in self._from_presets if key.startswith(("model.", "optim.", "data.noise"))}
        taken = pretrained_values(model, user_path(self.values.get("run.dir", ""))) | {"optim.name": "adamw"}
        if str(self.values.get("rlhf.method")).lower() in ("dpo", "ppo"):
            # Noise in the policy would pass for distance from where it started.
            taken = {key: value for key, value in taken.items() if not key.endswith("dropout")}
        for key in "model.memory", "model.position":
            if str(taken.get(key)) != str(self.values.get(key)):
                replaced |= self._from_presets.intersection(_LAPSES[key])
        self._from_presets -= replaced
        self.values = {key: value for key, value in self.values.items() if key not in replaced}
        self.values |= {key: value for key, value in taken.items() if key not in chosen and value is not None}
        if (
            taken.get("model.position") == "learned"
            and taken.get("model.max_positions")
            and "data.seq_len" not in chosen
        ):
            wanted = self.values.get("data.seq_len", Config().data.seq_len)
            self.values["data.seq_len"] = min(int(wanted), int(taken["model.max_positions"]))

    def build(self) -> Config:
        if isinstance(model := self.values.get("model.pretrained"), str) and model:
            self._add_pretrained(model)
        sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
        for dotted, value in self.values.items():
            name, key = dotted.split(".")
            sections[name][key] = value
        try:
            config = Config.model_validate(sections)
        except ValidationError as error:
            raise UserError("\n".join(_explain(problem) for problem in error.errors())) from None
        if "model.kv_heads" in self._from_presets:
            config = config.replace({"model.kv_heads": math.gcd(config.model.kv_heads, config.model.heads)})
        if "model.attention_every" in self._from_presets and (every := config.model.attention_every):
            period = min(every[0], config.model.layers)
            config = config.replace({"model.attention_every": (period, every[1] * period // every[0])})
        if "model.embedding_width" in self._from_presets and (narrow := config.model.embedding_width):
            config = config.replace({"model.embedding_width": min(narrow, config.model.width)})
        short_memory = config.eval.memory is None and 0 < config.model.memory < config.data.seq_len
        if short_memory and "eval.same_length" in self._from_presets:
            # Equal lengths would hide from a token much of the sequence that it saw in training.
            config = config.replace({"eval.same_length": False})
        return self._dialled(config) if config.model.parameters else derive(config)

    def _dialled(self, config: Config) -> Config:
        fixed = self.values.keys() - self._from_presets
        if fixed & _LENGTHS:
            fixed |= {"train.steps", "optim.warmup_steps"}

        def build(vocab_size: int) -> Config:
            values = sized(config, config.model.parameters or 0, vocab_size, fixed) | {"model.parameters": None}
            return derive(config.replace(values | ({"train.tokens": None} if "train.steps" in values else {})))

        if config.model.vocab_size != DERIVED:
            return build(config.model.vocab_size)
        result = build(ASSUMED_VOCABULARY)
        assumed = result.by_key()
        result._resize = lambda size: {key: new for key, new in build(size).by_key().items() if new != assumed[key]}
        return result


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    return f"{key}={problem['input']}: {problem['msg'].removeprefix('Value error, ').removeprefix('Input ')}"
