"""Reading images that are not in archives: files with others of their name beside them, and MNIST's idx files."""

import logging
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ..configs import UserError
from .fields import BadRecord, Wanted, parse_json
from .inputs import InputFile
from .pieces import Piece

log = logging.getLogger("manyheads")

_IMAGE = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|p[bgpn]m)$", re.IGNORECASE)
_BESIDE = (".txt", ".cls", ".json")


def group_images(files: list[InputFile]) -> list[InputFile]:
    """If most of the files are images or belong to one, a sample for each image. Otherwise the files as they are."""
    images = [file for file in files if _IMAGE.search(file.path)]
    stems = {file.path.rpartition(".")[0] for file in images}
    beside, archives, others = defaultdict(list), [], []
    for file in files:
        if (stem := file.path.rpartition(".")[0]) in stems and file.path.lower().endswith(_BESIDE):
            beside[stem].append(file)
        elif not _IMAGE.search(file.path):
            (archives if file.format in ("tar", "parquet") else others).append(file)
    if len(images) <= len(others) + len(archives):
        return files
    if others:
        log.warning(f"files among the images that are passed over: {len(others):,}, such as {others[0].path}")
    samples = [(image, *beside[image.path.rpartition(".")[0]]) for image in images]
    return [InputFile(s[0].path, "image", None, sum(file.size for file in s), s) for s in samples] + archives


def read_sample(
    files: dict[str, bytes], wanted: Wanted, piece: Piece, to_utf8: Callable[[bytes], Iterator[bytes]], folder: str = ""
) -> Piece:
    """An image with the caption in its `.txt`, the label in its `.cls`, or either in its `.json`.

    Failing those, its label is its `folder`.
    """
    record = {"label": folder} if folder else {}
    images = [data for name, data in files.items() if _IMAGE.search(name)]
    try:
        for name, data in sorted(files.items(), key=lambda item: not item[0].endswith(".json")):
            text = b"".join(to_utf8(data)) if name.endswith(_BESIDE) else b""
            if name.endswith(".json") and isinstance(parsed := parse_json(text), dict):
                record |= parsed
            elif name.endswith((".txt", ".cls")):
                key = "caption" if name.endswith(".txt") else "label"
                record[key] = text.decode(errors="surrogateescape").rstrip("\r\n")
        if len(images) != 1:
            raise BadRecord(f"the sample has {len(images)} images instead of one")
        return piece._replace(data=wanted.take(record | {"image": None}), image=images[0])
    except BadRecord as cause:
        return piece.bad(str(cause))


def read_idx(images: BinaryIO, labels: BinaryIO, file: InputFile, wanted: Wanted) -> Iterator[Piece]:
    (count, height, width), (labelled,) = _idx_shape(images, 3, file.sides[0]), _idx_shape(labels, 1, file.sides[1])
    if count != labelled:
        raise UserError(f"{file.path} has {count:,} images, but {file.sides[1].path} has {labelled:,} labels")
    try:
        fields = [wanted.take({"image": None, "label": label}) for label in range(256)]
    except BadRecord as cause:
        raise UserError(f"{file.path}: {cause}") from None
    header = b"P5 %d %d 255\n" % (width, height)  # With it the pixels are a file.
    for number in range(1, count + 1):
        pixels, label = images.read(height * width), labels.read(1)
        if len(pixels) < height * width or not label:
            raise UserError(f"{file.sides[not label].path} is truncated: it ends at image {number:,} of {count:,}")
        yield Piece("text", fields[label[0]], file.path, number, "image", image=header + pixels)


def _idx_shape(stream: BinaryIO, dimensions: int, file: InputFile) -> tuple[int, ...]:
    header = stream.read(4 + 4 * dimensions).ljust(4 + 4 * dimensions, b"\xff")
    magic, *shape = struct.unpack(f">{1 + dimensions}I", header)
    if magic != 0x800 + dimensions or math.prod(shape[1:]) > 2**24:
        raise UserError(f"{file.path} is not an idx file of bytes in {dimensions} dimensions")
    return tuple(shape)
