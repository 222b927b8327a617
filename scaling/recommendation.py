"""The model to train with a budget, its expected loss, and a config for it."""

import math
from typing import Any

from ..configs import Config
from ..configs.arithmetic import parameters
from .design import Arm, for_budget, step_flops, step_tokens
from .law import Cost, Law, interval


def recommend(
    law: Law, draws: Law, cost: Cost, budget: float, arm: Arm, decay: float, own_law: bool
) -> tuple[dict[str, Any], Config]:
    """If the law is the arm's own, the figures are those of the best model that the size dial can build.

    Otherwise they are the law's own optimum, and the config is the nearest to it.
    """
    size, tokens = map(float, law.optimum(budget, cost))
    factors = [2 ** (step / 4) for step in range(-8, 9)] if own_law else [1]
    configs = [for_budget(arm.at_size(max(1, round(size * factor))), budget, decay) for factor in factors]
    config = min(configs, key=lambda config: law.loss(*_size_and_tokens(config)))
    if own_law:
        size, tokens = _size_and_tokens(config)
    else:
        config = for_budget(config, tokens / step_tokens(config) * step_flops(config), decay)
    sizes, lengths = draws.optimum(budget, cost)
    return {
        "flops": budget,
        "parameters": math.ceil(size),
        "tokens": math.ceil(tokens),
        "loss": float(law.loss(size, tokens)),
        "intervals": {
            "parameters": interval(sizes),
            "tokens": interval(lengths),
            "loss": interval(draws.loss(size, tokens)),
        },
    }, config


def _size_and_tokens(config: Config) -> tuple[int, int]:
    return parameters(config.model), config.train.steps * step_tokens(config)
