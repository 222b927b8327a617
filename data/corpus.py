"""The datasets of one run, with their weights."""

import math
from collections.abc import Mapping
from fractions import Fraction

from ..configs import UserError
from .dataset import Dataset
from .tokenizer import Tokenizer


class Corpus:
    def __init__(self, datasets: list[Dataset], weights: list[float]) -> None:
        self.datasets = datasets
        vocabulary = datasets[0].manifest.vocabulary
        self.vocab_size = vocabulary.size
        self.eos_id = vocabulary.eos_id
        self.tokenizer_fingerprint = vocabulary.fingerprint
        # In decimal, as typed, so that 0.7 : 0.3 and 7 : 3 are one mix to the last bit.
        exact = [Fraction(str(weight)) for weight in weights]
        pairs = sorted(zip([dataset.fingerprint for dataset in datasets], exact, strict=True))
        self.identity = {fingerprint: float(weight / sum(exact)) for fingerprint, weight in pairs if weight}

    @property
    def tokenizer(self) -> Tokenizer:
        return self.datasets[0].tokenizer


def open_corpus(sources: Mapping[str, float], *, cache_dir: str | None = None, cache_gib: float = 50) -> Corpus:
    """Open datasets, given as paths or URLs with their weights. One of weight 0 is only evaluated."""
    for path, weight in sources.items():
        if not 0 <= weight < math.inf:
            raise UserError(f"data.mix gives {path} the weight {weight}; use a positive number")
    if not any(sources.values()):
        raise UserError("there is nothing to train on; set data.path, or give data.mix a positive weight")
    datasets = [Dataset(path, cache_dir=cache_dir, cache_gib=cache_gib) for path in sources]
    first, seen = datasets[0], {}
    for dataset in datasets:
        if dataset.manifest.vocabulary.fingerprint != first.manifest.vocabulary.fingerprint:
            raise UserError(
                f"{first.path} and {dataset.path} have different tokenizers, so they cannot be mixed; "
                f"prepare the second again with --tokenizer {first.path}"
            )
        if (twin := seen.setdefault(dataset.fingerprint, dataset)) is not dataset:
            raise UserError(f"{twin.path} and {dataset.path} are the same dataset; list it once in data.mix")
    return Corpus(datasets, list(sources.values()))
