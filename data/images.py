"""Images: from a file to what a dataset stores, and from that to the square that a model sees."""

import io
import math
import re
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..configs import UserError
from ..configs.fields import user_path
from .fields import BadRecord
from .manifest import FRAME_DTYPE
from .order import uniform

SHORTER_SIDE, LONGER_SIDE = 512, 2048  # At most, as stored.
MOST_PIXELS = 80_000_000  # Of an input. A small file can claim any size.
_MOST_RAW_PIXELS = 64 * 64  # Decoding a file would take longer than reading these.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")  # Pillow hands some others to outside programs.
_HEADER = struct.Struct("<4i")  # Height, width, channels, and the bytes of the file that follows, or 0 for pixels.
_SMALL_GREY = re.compile(rb"P5 ([1-5]?\d) ([1-5]?\d) 255\n")
_ORIENTATION = 0x0112
_CROP_TRIES = 10


def load_image(path: str | Path, size: int, channels: int) -> np.ndarray:
    """A file as validation would show it to a model: uint8 (channels, size, size)."""
    try:
        return views([store(user_path(path).read_bytes())], size, channels, (), np.zeros(1, np.int64))[0]
    except (OSError, BadRecord) as error:
        raise UserError(f"cannot use {path}: {getattr(error, 'strerror', None) or error}") from None


def store(file: bytes) -> np.ndarray:
    """The field of a frame: the image upright, of bounded size, and in 8 bits of grey or RGB."""
    grey = _SMALL_GREY.match(file)
    if grey and 0 < int(grey[1]) * int(grey[2]) == len(file) - grey.end():  # Ten times as fast as through Pillow.
        data = _HEADER.pack(int(grey[2]), int(grey[1]), 1, 0) + file[grey.end() :]
    else:
        try:
            with warnings.catch_warnings(action="ignore"):
                data = _normalise(file)
        except Exception as error:  # Each of Pillow's decoders has exceptions of its own.
            known = "cannot identify" not in str(error)
            cause = str(error) if known else f"it is damaged, or none of {', '.join(_FORMATS)}"
            raise BadRecord(f"the image cannot be read: {cause}") from None
    return np.frombuffer(data + bytes(-len(data) % 4), FRAME_DTYPE)


def _normalise(file: bytes) -> bytes:
    from PIL import Image, ImageOps

    original = Image.open(io.BytesIO(file), formats=_FORMATS)
    if math.prod(original.size) > MOST_PIXELS:
        raise ValueError(f"it has {original.width:,} x {original.height:,} pixels, more than {MOST_PIXELS:,}")
    scale = min(1, SHORTER_SIDE / min(original.size), LONGER_SIDE / max(original.size))
    size = tuple(max(1, round(side * scale)) for side in original.size)
    as_it_is = original.format in ("JPEG", "PNG") and original.mode in ("L", "RGB") and scale == 1
    as_it_is &= original.getexif().get(_ORIENTATION, 1) == 1 and not original.has_transparency_data
    original.draft(None, (size[0], size[1]))
    image = _eight_bits(original)
    image = ImageOps.exif_transpose(image.resize(size, Image.Resampling.BICUBIC))
    shape = image.height, image.width, len(image.mode)
    if math.prod(size) <= _MOST_RAW_PIXELS:
        return _HEADER.pack(*shape, 0) + image.tobytes()
    if not as_it_is:
        lossy = scale < 1 or original.format in ("JPEG", "MPO", "WEBP")
        image.info.clear()
        image.save(written := io.BytesIO(), "JPEG" if lossy else "PNG", quality=95)
        file = written.getvalue()
    return _HEADER.pack(*shape, len(file)) + file


def _eight_bits(original: Any) -> Any:
    """Grey or RGB, with white behind what is transparent."""
    from PIL import Image

    original.load()
    if original.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; save it with 8 or 16 bits")
    if original.mode.startswith("I"):
        image = Image.fromarray((np.asarray(original).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    elif original.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", original.size, "white"), original.convert("RGBA"))
    else:
        image = original
    image = image.convert("L" if original.mode[0] in "1LI" and original.mode != "LAB" else "RGB")
    image.info = original.info  # It has the orientation.
    return image


def views(
    stored: Sequence[np.ndarray], size: int, channels: int, augment: Sequence[str], keys: np.ndarray
) -> np.ndarray:
    """Stored images as uint8 (images, channels, size, size), each augmented as its key says."""
    margin = max(1, size // 8) if "shift" in augment else 0
    padded = np.zeros((len(stored), size + 2 * margin, size + 2 * margin, channels), np.uint8)
    draws = uniform(keys, "crop", 2 + 2 * _CROP_TRIES).tolist() if "crop" in augment else [None] * len(stored)
    for square, image, drawn in zip(
        padded[:, margin : margin + size, margin : margin + size], stored, draws, strict=True
    ):
        square[:] = _square(image, size, channels, drawn)
    result = padded.transpose(0, 3, 1, 2)
    if margin:
        top, left = (uniform(keys, "shift", 2) * (2 * margin + 1)).astype(np.int64).T
        windows = np.lib.stride_tricks.sliding_window_view(result, (size, size), axis=(2, 3))  # pyright: ignore
        result = windows[np.arange(len(stored)), :, top, left]
    if "flip" in augment:
        result = np.where(uniform(keys, "flip", 1)[:, :, None, None] < 0.5, result[..., ::-1], result)
    return np.ascontiguousarray(result)


def _square(stored: np.ndarray, size: int, channels: int, drawn: list[float] | None) -> np.ndarray:
    """(size, size, 1 or channels)."""
    height, width, bands, length = stored[:4].tolist()
    data = stored[4:].view(np.uint8)
    if not length and height == width == size and bands <= channels and not drawn:
        return data[: size * size * bands].reshape(size, size, bands)
    from PIL import Image

    if length:
        image = Image.open(io.BytesIO(data[:length].tobytes()), formats=("JPEG", "PNG"))
    else:
        image = Image.frombytes("L" if bands == 1 else "RGB", (width, height), data.tobytes())
    if bands > channels:
        image = image.convert("L")
    image = image.resize((size, size), Image.Resampling.BILINEAR, _box(width, height, drawn))
    return np.frombuffer(image.tobytes(), np.uint8).reshape(size, size, -1)


def _box(width: int, height: int, drawn: list[float] | None) -> tuple[float, float, float, float]:
    """The central square; or Inception's crop, with 8% to 100% of the area and sides from 3:4 to 4:3."""
    wide = high = min(width, height)
    across, down, *tries = drawn or (0.5, 0.5)
    for area, ratio in zip(tries[::2], tries[1::2], strict=True):
        side, stretch = math.sqrt((0.08 + 0.92 * area) * width * height), (4 / 3) ** (ratio - 0.5)
        if side * stretch <= width and side / stretch <= height:
            wide, high = side * stretch, side / stretch
            break
    left, top = across * (width - wide), down * (height - high)
    if not drawn:  # Whole pixels, so that an image of the right size is not blurred.
        left, top = int(left), int(top)
    return left, top, min(left + wide, width), min(top + high, height)
