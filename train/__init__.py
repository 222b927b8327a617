"""Train and evaluate. Each function checks its input first, and only then imports torch."""

from pathlib import Path
from typing import Any

from ..configs import Config, Overrides
from . import preflight
from .signals import stop_requests

__all__ = ["evaluate", "train"]


def train(config: Config) -> dict[str, Any]:
    """Train, or resume if `run.dir` holds a run, in this process: alone, or as a rank of the job it is part of.

    Raises `Interrupted` if a signal stopped the run after saving, and `Diverged` if the loss blew up.
    """
    with stop_requests() as stop:
        config, corpus = preflight.check_training(config)
        preflight.check_weights(config)
        from .lifecycle import carry_on

        return carry_on(config, corpus, stop)


def evaluate(model: str | Path, overrides: Overrides = (), trust_code: bool = False) -> dict[str, Any]:
    """Score a run, a checkpoint or a Hugging Face model on the validation split of `data.path`, by default its own."""
    checked = preflight.check_evaluation(model, overrides, trust_code)
    from .evaluation import score_model

    return score_model(*checked)
