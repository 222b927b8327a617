"""Which weights `train.freeze` names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from ..configs import Config, UserError
from ..model import Network


def frozen_names(config: Config) -> set[str]:
    """A shared weight is frozen under any of its names, and listed under its owner's."""
    if not config.train.freeze:
        return set()
    network = Network(config.model)
    names = [name for name, weight in network.named_parameters() if weight.requires_grad]
    frozen = set()
    for pattern in _expanded(config.train.freeze):
        if not (found := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            examples = ", ".join(name for name in names if network.layer_of(name) in (0, 1, config.model.blocks + 1))
            raise UserError(f"train.freeze: {pattern} matches no weight; the names are like {examples}")
        frozen |= {network.shared.get(name, name) for name in found}
    if frozen >= set(names) - network.shared.keys():
        raise UserError(f"train.freeze={','.join(config.train.freeze)} leaves nothing to train")
    return frozen


def _expanded(patterns: Sequence[str]) -> list[str]:
    try:
        return [each for pattern in patterns for each in braceexpand(pattern)]
    except ValueError as error:
        raise UserError(f"train.freeze: {error}") from None
