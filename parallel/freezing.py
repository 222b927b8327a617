"""Which weights a run leaves as they are: those that `train.freeze` names, or under LoRA all that it started from."""

from fnmatch import fnmatchcase

from ..configs import Config, UserError
from ..configs.fields import expanded
from ..model import Network


def frozen_names(config: Config) -> set[str]:
    """A shared weight is frozen under any of its names, and listed under its owner's."""
    if not (config.train.freeze or config.lora.rank):
        return set()
    network = Network(config.model)
    names = [name for name, weight in network.named_parameters() if weight.requires_grad]
    if config.lora.rank:
        return {name for name in names if not name.startswith("head.classes.")}
    frozen = set()
    for pattern in expanded("train.freeze", config.train.freeze):
        if not (found := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            examples = ", ".join(name for name in names if network.layer_of(name) in (0, 1, config.model.blocks + 1))
            raise UserError(f"train.freeze: {pattern} matches no weight; the names are like {examples}")
        frozen |= {network.shared.get(name, name) for name in found}
    if frozen >= set(names) - network.shared.keys():
        raise UserError(f"train.freeze={','.join(config.train.freeze)} leaves nothing to train")
    return frozen
