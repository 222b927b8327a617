"""Choosing the validation split when the user gives none. The choice depends on the documents alone."""

from dataclasses import dataclass

import numpy as np

from .encoding import Encoded
from .tokenizer import Tokenizer
from .tokens import Tokens

SHARE = 0.02
CAP = 10_000_000  # Tokens.
PAIRS_CAP = 250_000  # About 4,000 pairs of sentences: evaluation may translate every one.
RECORDS_SHARE, RECORDS_CAP = 0.1, 2000  # For the records of fine-tuning and for images, counted whole.
_FIRST_HELD = 4  # A class of only so many records keeps them all.
_SHORTEST_CUT = 1000  # A single document of fewer tokens is left whole.


@dataclass
class Tally:
    documents: int = 0
    tokens: int = 0
    bytes: int = 0

    def add(self, documents: int, tokens: int, bytes: int) -> None:
        self.documents += documents
        self.tokens += tokens
        self.bytes += bytes


def by_tokens(encoded: Encoded, kept: Tally, held: Tally, share: float, budget: int) -> np.ndarray:
    """Which documents to hold out: one whenever the held-out tokens have fallen behind their share.

    That spreads them over the whole input, and does not favour short documents as waiting for one that fits would.
    """
    chosen = np.zeros(len(encoded.passages), bool)
    seen, taken = kept.tokens, held.tokens
    for number, (tokens, _, starts, ends) in enumerate(encoded.passages.tolist()):
        if taken < share * seen and starts and ends and 1 < tokens <= min(budget, seen / 4) - taken:
            chosen[number] = True
            taken += tokens
        else:
            seen += tokens
    return chosen


def by_class(classes: list[str], seen: dict[str, int], share: float) -> np.ndarray:
    """Which records to hold out: one of each run of a class's, in a place that moves on. `seen` counts them."""
    chosen = np.zeros(len(classes), bool)
    if share:
        period = round(1 / share)
        for number, name in enumerate(classes):
            run, place = divmod(seen.get(name, 0), period)
            chosen[number], seen[name] = place == (_FIRST_HELD + run) % period, seen.get(name, 0) + 1
    return chosen


def divide(encoded: Encoded, chosen: np.ndarray, kept: Tally, held: Tally) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to keep and those to hold out, added to the two tallies."""
    for tally, passages in (kept, encoded.passages[~chosen]), (held, encoded.passages[chosen]):
        tokens, size, _, ends = passages.sum(axis=0).tolist()
        tally.add(ends, tokens, size)
    mask = np.repeat(chosen, encoded.passages[:, 0])
    return encoded.tokens[~mask], encoded.tokens[mask]


def find_tail(train: Tokens, held: int, tokenizer: Tokenizer) -> int:
    """Where to cut the training split if documents were too few for `divide`; its length if they were not.

    The last documents go whole if they can. Otherwise the cut is inside the last, at the start of a line.
    """
    total = len(train)
    wanted = max(1, min(round(total * SHARE), CAP))
    if held * 4 >= wanted:
        return total
    start = max(0, total - (CAP - held) - 1)
    tokens = train.read([(start, total - start)])
    is_eos = tokens == tokenizer.eos_id
    starts = start + 1 + np.flatnonzero(is_eos[:-1] & ~is_eos[1:])
    starts = starts[(starts >= total // 4) & (starts <= total - wanted)]
    if len(starts):
        return int(starts[-1])
    if total < _SHORTEST_CUT:
        return total
    first = max(1, total - wanted - start)
    cuts = [at for at in range(first, min(first + 500, first + wanted // 2)) if not is_eos[at - 1 : at + 1].any()]
    at_lines = (at for at in cuts if tokenizer.decode(tokens[at - 1 : at]).endswith("\n"))
    at_characters = (at for at in cuts if not tokenizer.decode(tokens[at : at + 4]).startswith("\ufffd"))
    return start + (next(at_lines, 0) or next(at_characters, 0) or len(tokens))
