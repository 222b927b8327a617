"""Large numbers, as people type and read them."""

import re
import unicodedata

from ..configs import UserError

_SUFFIXES = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def parse_number(text: str, decimal_mark: str = ".") -> float | None:
    """Reads 4e9, 4B, 4,000,000,000 and 4 000 000 000 alike. None if the text is no number."""
    group = rf"[\s_'\u2019{',' if decimal_mark == '.' else '.'}]"
    whole = rf"\d*|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}"
    pattern = rf"\+?({whole})(?:{re.escape(decimal_mark)}(\d*))?(?:e([-+]?\d{{1,3}}))?\s*([kmbgt]?)"
    match = re.fullmatch(pattern, unicodedata.normalize("NFKC", text).strip().lower().replace("\u2212", "-"))
    if not match or not (match[1] or match[2]):
        return None
    return float(f"0{re.sub(group, '', match[1])}.{match[2] or 0}e{int(match[3] or 0) + _SUFFIXES[match[4]]}")


def positive(value: str | float, option: str) -> float:
    number = parse_number(value) if isinstance(value, str) else value
    if number is None or not 0 < number < 1e60:
        raise UserError(f"{option}: {value!r} is not a positive number, such as 3e18 or 70M")
    return number


def short(number: float) -> str:
    """Three digits: 1.23M for a count, and 1.23e15 past what has a usual suffix."""
    number = float(f"{number:.3g}")
    for suffix, power in ("T", 12), ("B", 9), ("M", 6), ("k", 3):
        if 1 <= number / 10**power < 1000:
            return f"{number / 10**power:g}{suffix}"
    return scientific(number)


def scientific(number: float, digits: int = 3) -> str:
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{number:.{digits}g}")
