"""From what the user typed to the files that it means, in a fixed order, each with its format."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand

from ..configs import UserError

FORMATS = ("text", "json", "csv", "tsv", "parquet", "tar", "megatron")

_BY_SUFFIX = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines"], "json"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".tar", ".tgz"], "tar"),
    ".csv": "csv",
}
_COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
_UNREADABLE = {
    **dict.fromkeys([".zip", ".7z", ".rar", ".lz4"], "unpack it first"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "save it as CSV"),
    **dict.fromkeys([".pdf", ".doc", ".docx", ".epub"], "convert it to plain text"),
    ".arrow": "convert it to Parquet",
}
_IDX = re.compile(r"(.*)(?:images([-.])idx3|labels([-.])idx1)([-.]ubyte(\.\w+)?)")  # As MNIST names its files.
_NOTES = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_LITTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


class InputFile(NamedTuple):
    path: str
    format: str
    compression: str | None
    size: int
    sides: tuple["InputFile", ...] = ()  # If this stands for several files: source and target, or images and theirs.

    @staticmethod
    def aligned(source: "InputFile", target: "InputFile") -> "InputFile":
        path = f"{source.path} and {target.path}"
        return InputFile(path, "aligned", None, source.size + target.size, (source, target))

    @staticmethod
    def from_json(saved: list[Any]) -> "InputFile":
        return InputFile._make([*saved[:-1], tuple(map(InputFile.from_json, saved[-1]))])

    @property
    def on_disk(self) -> tuple["InputFile", ...]:
        return self.sides or (self,)

    @property
    def real_paths(self) -> tuple[Path, ...]:
        return tuple(Path(file.path).resolve() for file in self.on_disk)

    @property
    def has_fields(self) -> bool:
        return self.format not in ("text", "megatron")

    @property
    def text_size(self) -> int:
        """A guess at the bytes of text within, for dividing work."""
        if self.sides:
            return sum(side.text_size for side in self.sides)
        return self.size * (3 if self.compression else 2 if self.format in ("parquet", "megatron") else 1)


def find_files(inputs: Sequence[str | Path], format: str | None, exclude: Path) -> list[InputFile]:
    """Each file once, in the order given; those of a folder or glob by name. Nothing under `exclude`."""
    if format not in (None, *FORMATS):
        raise UserError(f"--format {format} is unknown; use one of {', '.join(FORMATS)}")
    files: dict[str, InputFile] = {}
    exclude = exclude.resolve()
    for given in map(str, inputs):
        matches = list(_matches(given, exclude))
        paths = [path for match in matches for path in _walk(match, exclude, ())]
        if not paths:
            raise UserError(f"{given} holds no files to read" + ("" if matches else " outside the folder of --out"))
        for file in _without_notes([_identify(path, format) for path in paths]):
            files.setdefault(os.path.realpath(file.path), file)
    return list(files.values())


def _without_notes(files: list[InputFile]) -> list[InputFile]:
    """A README or a licence is about the data if all the other files are records rather than plain text."""
    others = [file for file in files if not (file.format == "text" and _NOTES.match(Path(file.path).name))]
    return others if others and all(file.format != "text" for file in others) else files


def _matches(given: str, exclude: Path) -> Iterator[Path]:
    if "://" in given:
        raise UserError("an input is a URL, but `prepare` reads local files; download it first")
    try:
        patterns = [given] if os.path.lexists(given) else braceexpand(given, escape=False)
    except ValueError:  # Unbalanced braces.
        patterns = [given]
    for pattern in map(os.path.expanduser, patterns):
        if os.path.lexists(pattern):
            yield Path(pattern)
        elif os.path.lexists(f"{pattern}.idx"):  # Megatron names a dataset without its suffixes.
            yield Path(f"{pattern}.idx")
        elif found := glob.glob(pattern, recursive=True):  # noqa: PTH207 (Path.glob refuses absolute patterns)
            outside = (path for path in found if not Path(os.path.realpath(path)).is_relative_to(exclude))
            yield from map(Path, sorted(outside, key=_natural))
        else:
            raise UserError(f"{pattern} {'matches no file' if glob.has_magic(pattern) else 'does not exist'}")


def _walk(path: Path, exclude: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path.absolute()
    elif not path.is_dir():
        what = "a pipe or a device, which cannot be read twice" if path.exists() else "a link to nothing"
        raise UserError(f"{path} is {what}; give an ordinary file")
    elif (real := path.resolve()) != exclude and real not in above:
        try:
            names = [child.name for child in path.iterdir()]
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        for name in sorted(names, key=_natural):
            if not name.startswith(".") and name not in _LITTER:
                yield from _walk(path / name, exclude, (*above, real))


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts `part-2` before `part-10`."""
    return [int(run) if odd % 2 else run for odd, run in enumerate(re.split(r"(\d+)", name))], name


def _identify(path: Path, format: str | None) -> InputFile:
    suffix = path.suffix.lower()
    if format == "megatron" or (not format and suffix in (".bin", ".idx")):
        index, tokens = path.with_suffix(".idx"), path.with_suffix(".bin")
        if not (index.is_file() and tokens.is_file()):
            raise UserError(f"{path} is not half of a Megatron dataset, which needs {tokens.name} and {index.name}")
        return InputFile(str(tokens), "megatron", None, tokens.stat().st_size)
    if not format and (named := _IDX.fullmatch(path.name)):
        halves = [
            path.with_name(f"{named[1]}{half}{named[2] or named[3]}idx{n}{named[4]}")
            for half, n in [("images", 3), ("labels", 1)]
        ]
        if not all(half.is_file() for half in halves):
            raise UserError(f"{path} is half of a dataset, which needs {halves[0].name} and {halves[1].name}")
        sides = tuple(_identify(half, "text") for half in halves)
        return InputFile(sides[0].path, "idx", None, sum(side.size for side in sides), sides)
    compression = _COMPRESSIONS.get(suffix)
    if compression and suffix not in _BY_SUFFIX:
        suffix = Path(path.stem).suffix.lower()
    if suffix in _UNREADABLE and not format:
        raise UserError(f"{path} is a {suffix} file, which `prepare` does not read; {_UNREADABLE[suffix]}")
    return InputFile(str(path), format or _BY_SUFFIX.get(suffix, "text"), compression, path.stat().st_size)
