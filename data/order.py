"""Which tokens make row number n of a run. This is arithmetic only: nothing here reads a file.

An epoch of shuffled text turns the dataset, as a ring, by a keyed amount and cuts it into rows. The rows
form equal stripes, each of which is walked from its start. A pass takes the next row of every stripe, in an
order keyed by the seed, the epoch and the pass. So any batch is an even sample of the whole dataset,
and what has been used is always the front of each stripe, whatever the sequence length.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_ROUNDS = 20  # Of `permute`; each moves half of the numbers.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # The step of SplitMix64.


class Cursor(NamedTuple):
    """Where one dataset's walk stands."""

    size: int  # Tokens in the dataset.
    seq_len: int
    seed: int
    epoch: int
    turn: int  # The token at which this epoch's ring starts.
    offset: int  # How many of this epoch's tokens are behind us.
    tokens: int  # Drawn so far. Unlike `offset`, it leaves out what a branch passed over.

    @staticmethod
    def resume(saved: dict[str, Any], size: int, seq_len: int, seed: int) -> "Cursor":
        """`saved` is where an earlier run stood, or empty. After `Streams`, a new epoch begins."""
        if "offset" in saved:
            return Cursor(**saved).branch(seq_len, seed)
        tokens = saved.get("tokens", 0)
        epoch = -(-tokens // size)
        return Cursor(size, seq_len, seed, epoch, _turn(seed, epoch, size), offset=0, tokens=tokens)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        """The targets of the `row`th row from here, as starts and lengths: several if an epoch ends in it."""
        size, length = self.size, self.seq_len
        later, offset = divmod(self.offset + row * length, size)
        if offset + length <= size:
            # The epoch's first `head` tokens completed the last row of the epoch before.
            number, head = divmod(offset, length)
            stripes = _stripes(size)
            depth, place = divmod(number, stripes)
            rows = _pass(self.seed, self.epoch + later, depth, (size - head) // length, stripes)
            return [(self._turn(later) + head + rows.item(place) * length, length)]
        ranges = []
        while length:
            taken = min(length, size - offset)
            ranges.append((self._turn(later) + offset, taken))
            later, offset, length = later + 1, 0, length - taken
        return ranges

    def advance(self, rows: int) -> "Cursor":
        drawn = rows * self.seq_len
        return self._at(self.offset + drawn)._replace(tokens=self.tokens + drawn)

    def branch(self, seq_len: int, seed: int) -> "Cursor":
        """Go on with another sequence length or seed, from the nearest place that repeats nothing."""
        changed = self._replace(seq_len=seq_len, seed=seed)
        if changed == self or self.offset == 0:
            return changed
        stripes = _stripes(self.size)
        number, head = divmod(self.offset, self.seq_len)
        passes = -(-number // stripes)
        if seq_len == self.seq_len:
            return changed._at(head + min(passes * stripes, (self.size - head) // seq_len) * seq_len)
        # Stripe s starts less than two rows before token s * size / stripes, and less than one after.
        # Turning back by two old rows makes every new stripe end before the next old one starts.
        turn = (self.turn - 2 * self.seq_len) % self.size
        passes = math.ceil((passes + 3) * self.seq_len / seq_len) + 2
        return changed._replace(turn=turn)._at(min(passes * stripes * seq_len, self.size))

    def _at(self, offset: int) -> "Cursor":
        later, offset = divmod(offset, self.size)
        return self._replace(epoch=self.epoch + later, turn=self._turn(later), offset=offset)

    def _turn(self, later: int) -> int:
        return _turn(self.seed, self.epoch + later, self.size) if later else self.turn


class Streams(NamedTuple):
    """A walk for models with memory: streams, evenly spaced on the ring, that each read straight on for ever."""

    size: int
    seq_len: int
    streams: int
    head: int  # The next token of the first stream.
    tokens: int

    @staticmethod
    def resume(saved: dict[str, Any], size: int, seq_len: int, seed: int, streams: int) -> "Streams":
        tokens = saved.get("tokens", 0)
        return Streams(size, seq_len, streams, saved.get("head", _turn(seed, tokens, size)), tokens)

    def ranges(self, row: int) -> list[tuple[int, int]]:
        segment, stream = divmod(row, self.streams)
        return [(self.head + stream * self.size // self.streams + segment * self.seq_len, self.seq_len)]

    def advance(self, rows: int) -> "Streams":
        drawn = rows * self.seq_len
        return self._replace(head=(self.head + drawn // self.streams) % self.size, tokens=self.tokens + drawn)


class PackedCursor(NamedTuple):
    """A walk over rows that are packed from whole records, of which every epoch has equally many."""

    size: int
    rows: int  # In an epoch.
    widths: list[int]
    seed: int
    epoch: int
    row: int
    tokens: int  # The epochs drawn so far, times `size`.

    @staticmethod
    def resume(saved: dict[str, Any], size: int, rows: int, widths: Sequence[int], seed: int) -> "PackedCursor":
        """Another packing or seed puts other records in each row, so then a new epoch begins."""
        epoch, row = saved.get("epoch", 0), saved.get("row", 0)
        if row and (saved["rows"], saved["widths"], saved["seed"]) != (rows, list(widths), seed):
            epoch, row = epoch + 1, 0
        return PackedCursor(size, rows, list(widths), seed, epoch, row, saved.get("tokens", 0))

    def locate(self, rows: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """For rows counted from here, their numbers within their epochs, and those epochs' keys."""
        later, numbers = zip(*[divmod(self.row + row, self.rows) for row in rows], strict=True)
        keys = {n: _random(1, "packing", self.seed, self.epoch + n)[0] for n in set(later)}
        return np.array(numbers), np.array([keys[n] for n in later])

    def advance(self, rows: int) -> "PackedCursor":
        later, row = divmod(self.row + rows, self.rows)
        drawn = (self.row + rows) * self.size // self.rows - self.row * self.size // self.rows
        return self._replace(epoch=self.epoch + later, row=row, tokens=self.tokens + drawn)


@lru_cache(maxsize=1024)
def _stripes(size: int) -> int:
    """Many, so that neighbouring rows are far apart in a run; long, so that a branch passes over little."""
    return max(16, math.isqrt(size) // 8)


@lru_cache(maxsize=1024)
def _turn(seed: int, epoch: int, size: int) -> int:
    return int(_random(1, "turn", seed, epoch, size)[0]) % size


@lru_cache(maxsize=256)
def _pass(seed: int, epoch: int, depth: int, rows: int, stripes: int) -> np.ndarray:
    """Row `depth` of every stripe that has one, shuffled."""
    bounds = np.arange(stripes + 1) * rows // stripes
    chosen = (bounds[:-1] + depth)[bounds[:-1] + depth < bounds[1:]]
    return chosen[np.argsort(_random(len(chosen), "pass", seed, epoch, depth, rows), kind="stable")]


def _random(count: int, *key: object) -> np.ndarray:
    """From a hash, because NumPy's generators may change between versions and a run's order must not."""
    return np.frombuffer(hashlib.shake_128(" ".join(map(str, key)).encode()).digest(8 * count), "<u8")


def permute(numbers: np.ndarray, sizes: np.ndarray | int, keys: np.ndarray) -> np.ndarray:
    """Each number's place in a shuffle of range(size) that its key chooses.

    This is the swap-or-not shuffle: a round pairs the numbers off, and each couple tosses a coin to trade places.
    """
    round_keys = scramble(keys ^ _random(_ROUNDS, "rounds")[:, None])
    for key, pivot in zip(round_keys, (round_keys >> 1).astype(np.int64) % sizes, strict=True):
        partners = (pivot - numbers) % sizes
        heads = scramble(key ^ np.maximum(numbers, partners).astype(np.uint64)) >> 63
        numbers = np.where(heads, partners, numbers)
    return numbers


def row_keys(seed: int | None, positions: np.ndarray) -> np.ndarray:
    """A number below 2^63 for each position in the run with this seed, or with None in a validation split."""
    return (scramble(_random(1, "rows", seed) + positions.astype(np.uint64) * _GOLDEN) >> 1).astype(np.int64)


def uniform(keys: np.ndarray, name: str, count: int) -> np.ndarray:
    """For each key, `count` numbers in [0, 1). Those of another name are independent of them."""
    states = scramble(keys.astype(np.uint64) ^ _random(1, name))
    return (scramble(states[:, None] + np.arange(count, dtype=np.uint64) * _GOLDEN) >> 11) / 2**53


def scramble(values: np.ndarray) -> np.ndarray:
    """The hash of SplitMix64."""
    values = values.astype(np.uint64, copy=False)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


class Mixture:
    """Deals rows to sources in exact proportion, by halving the sources and rounding each half's share.

    After any number of rows, each of k sources is within ceil(log2(k)) / 2 rows of its share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._sources, middle = len(weights), len(weights) // 2
        if middle:
            share = sum(map(Fraction, weights[:middle])) / sum(map(Fraction, weights))
            self._numerator, self._denominator = Fraction(share).as_integer_ratio()
            self._left, self._right = Mixture(weights[:middle]), Mixture(weights[middle:])

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each source gives."""
        if self._sources == 1:
            return [rows]
        left = self._on_left(rows)
        return self._left.counts(left) + self._right.counts(rows - left)

    def locate(self, row: int) -> tuple[int, int]:
        """The source of a row, and how many rows that source gave before."""
        if self._sources == 1:
            return 0, row
        left = self._on_left(row)
        if self._on_left(row + 1) > left:
            return self._left.locate(left)
        source, before = self._right.locate(row - left)
        return self._sources // 2 + source, before

    def _on_left(self, rows: int) -> int:
        return (2 * rows * self._numerator + self._denominator) // (2 * self._denominator)
