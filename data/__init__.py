"""Readers, tokenizers, shards, and the way from a step to its batch. Nothing here needs torch."""

import importlib
from typing import TYPE_CHECKING, Any

from .batches import Batches
from .corpus import Corpus, open_corpus
from .dataset import Dataset, describe, dump, is_dataset
from .prefetching import prefetch
from .rows import UNSCORED, Form, Rows
from .tokenizer import Tokenizer, load_tokenizer
from .validation import Validation

if TYPE_CHECKING:
    from .plan import plan_parts, prepare_tokenizer
    from .preparation import finish_parts, prepare, write_parts

__all__ = [
    "UNSCORED",
    "Batches",
    "Corpus",
    "Dataset",
    "Form",
    "Rows",
    "Tokenizer",
    "Validation",
    "describe",
    "dump",
    "finish_parts",
    "is_dataset",
    "load_tokenizer",
    "open_corpus",
    "plan_parts",
    "prefetch",
    "prepare",
    "prepare_tokenizer",
    "write_parts",
]


def __getattr__(name: str) -> Any:
    """Import the half that writes datasets on first use, so that opening one does not wait for it."""
    if name in __all__:
        module = ".plan" if name in ("plan_parts", "prepare_tokenizer") else ".preparation"
        return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
