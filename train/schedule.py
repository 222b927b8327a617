"""The learning rate as a function of the step."""

import math

from ..configs import Config


def learning_rate(config: Config, step: int) -> float:
    """Steps count from 1. A decay reaches its end just after the last step, so that no step is wasted."""
    optim, steps = config.optim, config.train.steps
    warm = min(1.0, step / max(1, optim.warmup_steps))
    if optim.schedule == "inverse_sqrt":
        return optim.lr * min(warm, math.sqrt(max(1, optim.warmup_steps) / step))
    if optim.schedule == "cosine":
        done = max(0, step - optim.warmup_steps) / max(1, steps + 1 - optim.warmup_steps)
        left = (1 + math.cos(math.pi * done)) / 2
    else:
        left = min(1.0, (steps + 1 - step) / (optim.decay_steps + 1))
    return optim.lr * min(warm, optim.final_lr_scale + (1 - optim.final_lr_scale) * left)


def last_step_before_decay(config: Config) -> int | None:
    """Up to here, a run is also the start of every longer run."""
    if config.optim.schedule == "wsd" and 0 < config.optim.decay_steps < config.train.steps:
        return config.train.steps - config.optim.decay_steps
    return None
