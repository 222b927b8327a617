"""What a sweep is: its arms, budgets and seeds, and how they are stored in its folder."""

import itertools
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..checkpoint.store import write_durably
from ..configs import Config, Overrides, UserError, config_from_dict, load_config
from ..configs.arithmetic import flops_per_token
from ..configs.fields import DERIVED
from ..configs.parse import read_mapping, read_override
from ..configs.schema import KEYS
from ..configs.sizing import TOKENS_PER_PARAMETER, sized
from ..train import preflight
from .units import short

FORMAT = 1
FILE = "sweep.json"
RESULTS = "results.csv"
BASELINE = "baseline"
# Short, so that branching saves much: five doubling budgets then cost 61% of five separate runs.
DECAY = 0.2

_SET_BY_SIZE = {key for key, field in KEYS.items() if field.default == DERIVED} - {"model.vocab_size"}
_SET_BY_BUDGET = ("model.parameters", "train.steps", "train.tokens", "optim.decay_steps", "run.branch_from")


class Arm(BaseModel):
    name: str
    config: dict[str, dict[str, Any]]
    given: list[str]
    """The keys that the user overrode. They hold at every size."""

    @property
    def folder(self) -> str:
        safe = re.sub(r"[^\w+-]", "_", self.name[:1]) + re.sub(r"[^\w.=,+-]", "_", self.name[1:60])
        return safe if safe == self.name else f"{safe}-{zlib.crc32(ascii(self.name).encode()):08x}"

    def check(self, owned: Sequence[str], budgeted: bool) -> None:
        if clash := next((key for key in (*owned, *_SET_BY_BUDGET * budgeted) if key in self.given), None):
            raise UserError(f"this command sets {clash} itself; leave it out")
        if budgeted and self.config["model"].get("pretrained"):
            raise UserError("the budget decides a model's size, which model.pretrained fixes; leave one of them out")
        if budgeted and {"model.layers", "model.width"} <= set(self.given):
            raise UserError("the budget decides a model's size, so give model.layers or model.width, not both")

    def at_size(self, parameters: int) -> Config:
        """At the size's usual length, so that the batch, warm-up and rates depend on the size alone."""
        base = config_from_dict(self.config)
        values: dict[str, Any] = dict.fromkeys([*_SET_BY_SIZE, *_SET_BY_BUDGET, "optim.schedule"])
        values = {key: None for key in values if key in KEYS and key not in self.given}
        values |= sized(base, parameters, base.model.vocab_size, [*self.given, "parallel.tensor"])
        return config_from_dict(self.config, values)


class Design(BaseModel):
    arms: list[Arm]
    budgets: list[float] = []
    """FLOPs, ascending. Without any, each arm is trained once, as it is."""
    sizes: list[int] = []
    """Without any, each budget gets `count` sizes around `ratio` tokens a parameter."""
    count: int = 5
    ratio: float = TOKENS_PER_PARAMETER
    seeds: int = 1
    decay: float = DECAY
    widen: bool = True

    def save(self, folder: Path) -> None:
        write_durably(folder / FILE, json.dumps({"format": FORMAT, **self.model_dump()}, indent=1).encode())

    def check(self) -> None:
        for option, sound, wanted in (
            ("--count", self.count >= 3, "at least 3, to find a minimum"),
            ("--seeds", self.seeds >= 1, "at least 1"),
            ("--decay", 0 < self.decay < 1, "between 0 and 1"),
            ("--sizes", self.budgets or not self.sizes, "given with --budgets"),
        ):
            if not sound:
                raise UserError(f"{option} should be {wanted}")
        for arm in self.arms:
            arm.check(["run.dir", "train.stop_at"], bool(self.budgets))


def load_design(folder: Path) -> Design:
    try:
        stored = json.loads((folder / FILE).read_bytes())
        if stored["format"] != FORMAT:
            raise UserError(f"{folder} has format {stored['format']}, not {FORMAT}; upgrade manyheads to open it")
        design = Design.model_validate(stored)
        for arm in design.arms:
            # 0.1.0 had no such key, and took matrices whole.
            if "muon_rows" not in arm.config["optim"]:
                arm.config["optim"]["muon_rows"] = 0
                arm.given.append("optim.muon_rows")
        return design
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{folder} is not a sweep: it has no {FILE}") from None
    except (ValueError, KeyError, TypeError, ValidationError):
        raise UserError(
            f"{folder / FILE} is unreadable; delete it and {RESULTS}, and repeat the sweep's whole command"
        ) from None


def make_arms(
    name: str | Path, overrides: Overrides, arms: Mapping[str, Overrides], grid: Mapping[str, Sequence[Any]]
) -> list[Arm]:
    """The baseline and each variant, at every point of the grid."""
    for title in arms:
        if not (title[:1].isalnum() and title.isprintable()):
            raise UserError(f"the arm {title!r} needs a name that starts with a letter or digit")
    axes = [[text for value in values for text in as_text({key: value})] for key, values in grid.items()]
    for key, axis in zip(grid, axes, strict=True):
        if not axis or len(set(axis)) < len(axis):
            raise UserError(f"--grid {key} needs a list of different values, as in optim.lr=1e-3,2e-3")
    made = []
    for (title, own), cell in itertools.product({BASELINE: (), **arms}.items(), itertools.product(*axes)):
        keys = [*as_text(overrides), *as_text(own), *cell]
        config, _ = preflight.open_data(load_config(name, keys))
        title = ",".join([title] * bool(arms or not cell) + list(cell))
        made.append(Arm(name=title, config=config.to_dict(), given=given_keys(keys)))
    return made


def given_keys(overrides: Sequence[str]) -> list[str]:
    last = {key: value for key, _, value in map(read_override, overrides)}
    return sorted(key for key, value in last.items() if value is not None)


def as_text(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [
        f"{key}{f'.{entry}' if entry else ''}={value if isinstance(value, str) else json.dumps(value)}"
        for key, entry, value in read_mapping(overrides)
    ]


def for_budget(config: Config, flops: float, decay: float) -> Config:
    steps = max(1, round(flops / step_flops(config)))
    decay_steps = max(1, round(decay * steps)) if config.optim.schedule == "wsd" else 0
    return config.replace({"train.steps": steps, "optim.decay_steps": decay_steps})


def repeats(config: Config, who: str) -> list[str]:
    """A warning for each dataset that this run reads more than once."""
    config, corpus = preflight.open_data(config)
    weights, warnings = config.data.sources, []
    for dataset in corpus.datasets:
        tokens = config.train.steps * step_tokens(config) * weights[dataset.path] / sum(weights.values())
        if tokens > dataset.tokens:
            warnings.append(
                f"data will repeat: {who} reads the {short(dataset.tokens)} tokens of {dataset.path} "
                f"{tokens / dataset.tokens:,.2f} times"
            )
    return warnings


def step_tokens(config: Config) -> int:
    return config.train.batch * config.data.seq_len


def step_flops(config: Config) -> float:
    return step_tokens(config) * flops_per_token(config.model, config.data.seq_len)
