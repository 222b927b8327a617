"""Which task a config names."""

from ..checkpoint.source import Source
from ..configs import Config
from ..data import Corpus
from .classifying import Classifying, Rewarding
from .contrast import Contrast
from .dpo import Dpo
from .machine import Machine
from .ppo import Ppo
from .replaced import Replaced
from .task import Task

# By `rlhf.method`, or else by `model.head`.
_TASKS: dict[str, type[Task]] = {
    "tokens": Task,
    "labels": Classifying,
    "tags": Classifying,
    "replaced": Replaced,
    "contrast": Contrast,
    "reward": Rewarding,
    "dpo": Dpo,
    "ppo": Ppo,
}


def make_task(config: Config, corpus: Corpus, machine: Machine, start: Source | None = None) -> Task:
    return _TASKS[config.rlhf.method or config.model.head](config, corpus, machine, start)
