"""A family's table of names, written out for one model."""

from ..configs import ModelConfig
from ..configs.families import Family

_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")


def modules(family: Family, model: ModelConfig) -> dict[str, str]:
    """Their name for each of our modules. A tied head is stored once, as the embedding."""
    return {
        ours.format(layer): theirs.format(layer)
        for ours, theirs in family.names.items()
        for layer in range(model.layers if "{}" in ours else 1)
        if not (ours == "head" and model.tie_embeddings)
    }


def parts(family: Family, model: ModelConfig) -> dict[str, list[str]]:
    """For each tensor that they may have, those of ours that it joins."""
    found: dict[str, list[str]] = {}
    for ours, theirs in modules(family, model).items():
        for kind in "weight", "bias":
            found.setdefault(f"{theirs}.{kind}", []).append(f"{ours}.{kind}")
    return found


def is_buffer(name: str) -> bool:
    """Old releases of `transformers` saved masks and frequencies among the weights."""
    return name.endswith(_BUFFERS)
