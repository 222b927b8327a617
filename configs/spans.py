"""The lengths of T5's span corruption, which are the same in every row."""

from typing import NamedTuple

MEAN_SPAN = 3


class Spans(NamedTuple):
    text: int
    """Tokens of text that go into a row."""
    hidden: int
    """Those of them that the spans cover."""
    number: int

    @property
    def target(self) -> int:
        """Each span after its sentinel, and then eos."""
        return self.hidden + self.number + 1


def spans_for(source_len: int, rate: float) -> Spans:
    """What fills a source exactly: the kept tokens, a sentinel for each span, and eos."""
    count = max(1, round((source_len - 1) * rate / (MEAN_SPAN * (1 - rate) + rate)))
    kept = source_len - 1 - count
    hidden = max(count, round(kept * rate / (1 - rate)))
    return Spans(kept + hidden, hidden, count)
