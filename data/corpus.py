"""The datasets of one run, with their weights."""

import math
from collections.abc import Mapping
from fractions import Fraction

from ..configs import UserError
from .dataset import Dataset
from .layouts import LAYOUTS, Layout, Prompts
from .manifest import PROMPTED
from .packing import fits
from .rows import AS_STORED, Form
from .running import RunningText
from .tokenizer import Tokenizer

_ABOUT_EQUAL = 1.1  # Sides whose lengths differ by less than this factor get equal widths.


class Corpus:
    def __init__(self, datasets: list[Dataset], weights: list[float]) -> None:
        self.datasets, self.kind = datasets, datasets[0].kind
        self.labels = datasets[0].manifest.labels
        self.templated = any(dataset.manifest.template for dataset in datasets)
        vocabulary = datasets[0].manifest.vocabulary
        self.vocab_size = vocabulary.size
        self.eos_id = vocabulary.eos_id
        self.tokenizer_fingerprint = vocabulary.fingerprint
        # In decimal, as typed, so that 0.7 : 0.3 and 7 : 3 are one mix to the last bit.
        exact = [Fraction(str(weight)) for weight in weights]
        pairs = sorted(zip([dataset.fingerprint for dataset in datasets], exact, strict=True))
        self.identity = {fingerprint: float(weight / sum(exact)) for fingerprint, weight in pairs if weight}
        by_fingerprint = {dataset.fingerprint: dataset for dataset in datasets}
        self.trained = [by_fingerprint[fingerprint] for fingerprint in self.identity]  # Those that have a weight.

    @property
    def tokenizer(self) -> Tokenizer:
        return self.datasets[0].tokenizer

    def model_vocabulary(self, form: Form) -> int:
        """The tokenizer's ids, and those that the noise needs past them."""
        if not form.noise:
            return self.vocab_size
        needed = max(self.tokenizer.sentinels) if form.noise == "spans" else self.tokenizer.mask_id
        return max(self.vocab_size, needed + 1)

    def source_len(self, seq_len: int) -> int:
        """For pairs, the width at which the source side of a row fills as fast as the target side."""
        ratio = 0.0
        for dataset in self.trained:
            fields = dataset.manifest.splits["train" if dataset.tokens else "valid"].fields
            ratio += self.identity[dataset.fingerprint] * fields["source"].tokens / fields["target"].tokens
        if 1 / _ABOUT_EQUAL <= ratio <= _ABOUT_EQUAL:
            return seq_len
        multiple = 8 if ratio * seq_len >= 128 else 1  # GPUs like multiples of 8, and there they waste little.
        return max(1, round(ratio * seq_len / multiple) * multiple)

    def layout(self, seq_len: int, source_len: int | None, form: Form, streams: bool = False) -> Layout | RunningText:
        """How the records become rows."""
        first = self.datasets[0]
        if self.kind != "text" and (streams or form.noise):
            who = "a model with memory" if streams else "denoising"
            raise UserError(f"{first.path} holds {self.kind}, but {who} needs running text")
        if form.answer_room and self.kind not in PROMPTED:
            raise UserError(f"{first.path} holds {self.kind}, which have no prompts to answer")
        if self.kind == "text":
            return RunningText(first, seq_len, form)
        widths = (source_len or self.source_len(seq_len), seq_len) if self.kind == "pairs" else (seq_len,)
        return (Prompts if form.answer_room else LAYOUTS[self.kind])(first, widths, form)

    def overlong(
        self, seq_len: int, source_len: int | None = None, form: Form = AS_STORED
    ) -> dict[str, tuple[int, int]]:
        """For each split, how many records no row can hold and how many there are. Some must be left to train on.

        It is empty for the kinds that never leave a record out.
        """
        layout, result = self.layout(seq_len, source_len, form), {}
        if isinstance(layout, RunningText) or not layout.leaves_out:
            return {}
        for name, datasets in ("train", self.trained), ("valid", self.datasets):
            left_out = 0
            for dataset in datasets:
                lengths, counts = dataset.catalogs[name].table
                too_long = ~fits(layout.room(lengths), layout.widths)
                if name == "train" and dataset.tokens and too_long.all():
                    raise _nothing_fits(dataset, layout.widths, form)
                left_out += int(counts[too_long].sum())
            result[name] = left_out, sum(dataset.manifest.splits[name].documents for dataset in datasets)
        return result

    def require_training(self) -> None:
        for dataset in self.trained:
            if not dataset.tokens:
                raise UserError(
                    f"{dataset.path} has only a validation split, so it can be evaluated but not trained on"
                )


def _nothing_fits(dataset: Dataset, widths: tuple[int, ...], form: Form) -> UserError:
    fields = dataset.manifest.splits["train"].fields
    (name, first), *others = ((name, field.longest) for name, field in fields.items() if name != "tags")
    record, beside = ("pair", f" with {widths[0]} tokens for sources") if dataset.kind == "pairs" else ("record", "")
    if form.answer_room:
        record, beside, others = "prompt", f" beside {form.answer_room} tokens for the answer", []
    return UserError(
        f"no training {record} of {dataset.path} fits in data.seq_len={widths[-1]}{beside}; raise it: the longest "
        f"{name} has {first:,} tokens" + "".join(f", and {name} {longest:,}" for name, longest in others)
    )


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
        if dataset.kind != first.kind:
            raise UserError(
                f"{first.path} holds {first.kind} and {dataset.path} holds {dataset.kind}, so they cannot be mixed; "
                "give data.mix datasets of one kind"
            )
        if dataset.manifest.vocabulary.fingerprint != first.manifest.vocabulary.fingerprint:
            raise UserError(
                f"{first.path} and {dataset.path} have different tokenizers, so they cannot be mixed; "
                f"prepare the second again with --tokenizer {first.path}"
            )
        if dataset.manifest.labels != first.manifest.labels:
            raise UserError(
                f"{first.path} and {dataset.path} have different classes, so they cannot be mixed; prepare the one "
                "that has fewer again with the other as --tokenizer, or prepare all the inputs together"
            )
        if (twin := seen.setdefault(dataset.fingerprint, dataset)) is not dataset:
            raise UserError(f"{twin.path} and {dataset.path} are the same dataset; list it once in data.mix")
    return Corpus(datasets, list(sources.values()))
