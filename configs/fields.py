"""The kinds of value that config keys hold, accepted as people type them."""

import math
import os
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from braceexpand import braceexpand
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from .errors import UserError

# The default of a key whose value follows from other keys. It is negative, so no user can set it.
DERIVED = -1
# Stands in for a dataset's vocabulary where there is no dataset.
ASSUMED_VOCABULARY = 32_768

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?(?:e\+?\d{1,2})?)\s*([kmbt]?)")
_PLUGIN = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def _count(value: Any) -> Any:
    """Read 2e9, 2B and 2_000_000_000 alike."""
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    if isinstance(value, str) and (match := _COUNT.fullmatch(value.strip().lower())):
        return Decimal(match[1]) * _SUFFIXES[match[2]]
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _switch(value: Any) -> Any:
    words = {"true": True, "yes": True, "on": True, "1": True}
    words |= {"false": False, "no": False, "off": False, "0": False}
    return words.get(_lower(value), _lower(value)) if isinstance(value, str) else value


def _items(value: Any) -> Any:
    """Read [1, 2] and 1,2 alike."""
    return re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else value


def _patterns(value: Any) -> Any:
    """Like `_items`, but an item may hold brackets, and commas within braces."""
    if not isinstance(value, str):
        return value
    listed = value.strip()[1:-1] if re.fullmatch(r"\s*\[.*\]\s*", value) else value
    return re.findall(r"(?:\{[^}]*\}|[^\s,'\"])+", listed)


def user_path(path: str | Path) -> Path:
    """With ~ expanded. Unlike pathlib, this leaves an unknown ~name as it is, for the caller's error to name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(min(number, 2**40)) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def one_of(choices: Iterable[object]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def expanded(key: str, patterns: Iterable[str]) -> list[str]:
    """With their braces written out."""
    try:
        return [each for pattern in patterns for each in braceexpand(pattern)]
    except ValueError as error:
        raise UserError(f"{key}: {error}") from None


def is_plugin(name: str) -> bool:
    return bool(_PLUGIN.fullmatch(name))


def builtin_or_plugin(*names: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, str) and _PLUGIN.fullmatch(value):
            return value
        if _lower(value) in names:
            return _lower(value)
        raise ValueError(f"should be {', '.join(names)}, or package.module:Class of your own")

    return BeforeValidator(check)


AnyCase = BeforeValidator(_lower)
Items = BeforeValidator(_items)
Patterns = BeforeValidator(_patterns)
Switch = BeforeValidator(_switch)
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_count)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_count)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """A group of keys. The string under each key is its entry in the reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
