"""The form of a table that describes a family of `transformers`. Each table serves both directions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from .model import ModelConfig

Names = Mapping[str, str]
"""Their module or weight by ours, with {} for a block's number. Ours that share one of theirs are joined, in this
order. Theirs may also hold the number of an {expert}, or of a {stage} and of the block {within} it."""


class Setting(NamedTuple):
    """One of our model keys, as their config.json holds it."""

    key: str | tuple[str, ...]
    """Several of theirs may make one of ours. Their values then come as a tuple. A dot enters a section."""
    default: Any
    """Theirs, for a file that lacks the key."""
    values: Mapping[Any, Any] | None = None
    """If they have other words for it: ours by theirs. The first that fits is written, and others are refused."""
    read: Callable[..., Any] | None = None
    """If it has to be computed: ours from theirs."""
    write: Callable[[ModelConfig], Any] | None = None
    twin: str | None = None
    """Their key for the other stack, which must have the same value."""


class Head(NamedTuple):
    suffix: str
    """The end of their class's name."""
    names: Names
    only: Mapping[str, Any] = {}
    """As a family's."""


class Rope(NamedTuple):
    """Their older keys and their defaults. If the default fraction is 1, it is the only one."""

    base_key: str = "rope_theta"
    fraction_key: str = "partial_rotary_factor"
    fraction: float = 1
    base: float = 10_000


class Family(NamedTuple):
    title: str
    stem: str
    """The start of their classes' names."""
    heads: Mapping[str, Head]
    """By `model.head`. A model that names none of them is read as the first."""
    names: Names
    settings: Mapping[str, Setting]
    always: Mapping[str, Any]
    """Our keys on which they have no choice, where that is not our default."""
    only: Mapping[str, Any] = {}
    """Their keys of which we can do only the default."""
    dropouts: Mapping[str, str] = {}
    """Our key by theirs. These are only written: a run chooses its own dropout."""
    written: Mapping[str, Any] = {}
    """Their keys that we never read, and whose default would not do."""
    rope: Rope | None = None
    uneven_heads: bool = False
    """Whether the number of heads need not divide the width."""
    variants: Sequence[tuple[Callable[[ModelConfig], object], Names]] = ()
    """Names that only some models or blocks have."""
    spare: Mapping[str, str] = {}
    """What a file may have for another head than its own."""
    unused: tuple[str, ...] = ()
    """The starts of the names of their tensors that no head of ours needs."""
    copies: Mapping[str, str] = {}
    """Their usual name for a tensor, by each name that a file may give it as well or instead."""
    zeros: tuple[str, ...] = ()
    """Their tensors that we lack, and that must be zero."""
    base: str = "model."
    """The prefix that the names lack in a model saved without its head."""
    shapes: Mapping[str, tuple[int | str, ...]] = {}
    """By the end of its name, their shape for the same numbers in the same order. A word is one of our keys."""
    transposed: tuple[str, ...] = ()
    """The last part of the names of their modules that store (in, out) matrices."""
    joined_by_head: bool = False
    """Joined rows go q, k, v of the first head, then of the second, and so on."""
    unadaptable: tuple[str, ...] = ()
    """The ends of the names of their linear layers on which `peft` refuses an adapter, or would miscompute it."""
    in_memory: Mapping[str, str] = {}
    """What `transformers` 5 replaces in names as it loads a file. `peft` knows only the result."""
    chosen: str = ""
    """The head of one model, once `with_head` has set it."""

    def with_head(self, head: str) -> Self:
        return self._replace(chosen=head, only={**self.only, **self.heads[head].only})

    @property
    def head(self) -> Head:
        return self.heads[self.chosen]

    @property
    def architecture(self) -> str:
        return self.stem + self.head.suffix


UNGATED = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}
LIKE_GPT2 = {"position": "learned", "norm": "layer", "qk_norm": False, "bias": True}


def within(ours: str, theirs: str, names: Names) -> dict[str, str]:
    return {f"{ours}.{own}": f"{theirs}.{other}" for own, other in names.items()}


def blocks(theirs: str, names: Names, stack: str = "blocks") -> dict[str, str]:
    return within(f"{stack}.{{}}", f"{theirs}.{{}}", names)


def shape(vocabulary: int, width: int, layers: int, heads: int, ffn: int, positions: int) -> dict[str, Setting]:
    """Their usual keys, with these defaults. A model of images has no vocabulary and no `positions`."""
    settings = {
        "vocab_size": Setting("vocab_size", vocabulary),
        "width": Setting("hidden_size", width),
        "layers": Setting("num_hidden_layers", layers),
        "heads": Setting("num_attention_heads", heads),
        "ffn_width": Setting("intermediate_size", ffn),
        "max_positions": Setting("max_position_embeddings", positions),
    }
    return {key: setting for key, setting in settings.items() if setting.default}
