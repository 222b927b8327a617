"""Text from tokens as they come."""

from collections.abc import Callable, Iterable, Iterator


def pieces_of_text(decode: Callable[[list[int]], str], before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """What the tokens add to the text `before` them, in whole characters.

    A token's text may depend on those before it, so each is decoded together with the last piece that was not blank.
    """
    fresh, shown = list[int](), len(decode(before))
    for token in tokens:
        fresh.append(token)
        text = decode(before + fresh)[shown:]
        if text and not text.endswith("\ufffd"):
            yield text
            before, fresh = fresh if text.strip() else before + fresh, []
            shown = len(decode(before))
    if text := decode(before + fresh)[shown:]:
        yield text
