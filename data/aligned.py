"""Reading pairs from two text files, in which line n of one belongs with line n of the other."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from ..configs import UserError
from .fields import SEPARATOR
from .inputs import InputFile
from .pieces import CHUNK, LONGEST_RECORD, Piece, too_long


def read_lines(blocks: Iterator[bytes], path: str) -> Iterator[Piece]:
    """Whole lines, each ended by LF. A lone CR, a form feed or U+2028 is text, as it is to `wc -l`."""
    line, unfinished = 1, []
    for block in blocks:
        if end := block.rfind(b"\n") + 1:
            yield Piece("lines", b"".join([*unfinished, block[:end]]).replace(b"\r\n", b"\n"), path, line)
            line, unfinished = line + block.count(b"\n"), []
        unfinished.append(block[end:])
        if len(unfinished) * CHUNK > LONGEST_RECORD:
            raise too_long(path, line)
    if last := b"".join(unfinished):
        if line == 1 and b"\r" in last:
            raise UserError(f"{path} has CR but no LF, so it would be a single line; convert it with tr '\\r' '\\n'")
        yield Piece("lines", last + b"\n", path, line)


def align(file: InputFile, sides: Iterable[Iterator[Piece]]) -> Iterator[Piece]:
    lines = [(line for piece in side for line in piece.data.split(b"\n")[:-1]) for side in sides]
    for number, pair in enumerate(zip_longest(*lines), 1):
        if None in pair:
            raise UserError(f"{file.path} no longer have equally many lines; mend them, and run the command again")
        yield Piece("text", SEPARATOR.join(pair), file.path, number)


def require_equal_lines(file: InputFile, sides: Iterable[Iterator[Piece]]) -> None:
    source, target = (sum(piece.data.count(b"\n") for piece in side) for side in sides)
    if source != target:
        raise UserError(
            f"{file.sides[0].path} has {source:,} lines but {file.sides[1].path} has {target:,}; "
            "aligned files need one line for each pair, and an empty line counts"
        )
