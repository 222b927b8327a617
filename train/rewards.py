"""PPO's reward: a reward model, or a function of the user's."""

import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

from ..checkpoint import keeping, trust
from ..checkpoint.source import prompt_prefix
from ..configs import Config, UserError
from ..configs.fields import is_plugin
from ..data import Corpus, Tokenizer

if TYPE_CHECKING:
    import torch

KEPT_REWARD = "reward"
# The ids of prompts, and of their answers without the token that ended them, to a number for each.
Reward = Callable[[list[list[int]], list[list[int]]], list[float]]


def check_reward(config: Config, corpus: Corpus) -> Config:
    """The config, with a reward model's name replaced by one that lasts. This does not import torch."""
    if not (name := config.rlhf.reward):
        raise UserError("PPO needs rlhf.reward: a run of the preset `reward`, or package.module:function of your own")
    if is_plugin(name):
        return config
    source = keeping.find(config, name, KEPT_REWARD)
    model = source.config.model
    if model.head != "reward":
        raise UserError(f"rlhf.reward={name} predicts {model.head}, not a reward; train one with the preset `reward`")
    trust.require_known_plugins(model, source.folder)
    if (corpus.templated or model.chat) and not _agree(source.tokenizer, corpus.tokenizer):
        raise UserError(f"rlhf.reward={name} has another tokenizer than the policy, so it cannot read its chats")
    return config.replace({"rlhf.reward": source.name})


def open_reward(config: Config, corpus: Corpus, device: "torch.device") -> Reward:
    from ..infer import load
    from ..model.plugins import import_named

    name, tokenizer = config.rlhf.reward or "", corpus.tokenizer
    if is_plugin(name):
        function = import_named("rlhf.reward", name)
        if not callable(function):
            raise UserError(f"rlhf.reward={name}: its module has no such function")
        return lambda *sides: (
            _numbers(function(*(list(map(tokenizer.decode, side)) for side in sides)), name, len(sides[0]))
            if sides[0]
            else []
        )

    model = load(keeping.find(config, name, KEPT_REWARD), device=device)
    own, prefix = model.tokenizer, prompt_prefix(model.config, model.tokenizer)
    alike = corpus.templated or (_agree(own, tokenizer) and prefix == prompt_prefix(config, tokenizer))

    def sequence(prompt: list[int], answer: list[int]) -> list[int]:
        """As in the reward model's training, and if too long for it, without the start of the prompt."""
        if alike:
            return [*prompt, *answer, own.turn_end_id if corpus.templated else own.eos_id][-model.longest :]
        text = tokenizer.decode(prompt[len(prompt_prefix(config, tokenizer)) :] + answer)
        return [*prefix, *[*own.encode(text), own.eos_id][len(prefix) - model.longest :]]

    return lambda prompts, answers: _numbers(model.rewards(list(map(sequence, prompts, answers))), name, len(prompts))


def _agree(first: Tokenizer, second: Tokenizer) -> bool:
    return first.fingerprint == second.fingerprint or first.pieces() == second.pieces()


def _numbers(result: Any, name: str, count: int) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not (
        isinstance(values, list | tuple)
        and len(values) == count
        and all(isinstance(value, Real) and math.isfinite(value) for value in values)
    ):
        raise UserError(
            f"rlhf.reward={name} must give {count} finite numbers, one for each answer, not {result!r:.200}"
        )
    return list(map(float, values))
