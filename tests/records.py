"""Small byte-level datasets of each kind of record, in which there is something to learn."""

import json
import random

import numpy as np
from PIL import Image

from manyheads.data import prepare


def _word(rng, letters="abcde", longest=4):
    return "".join(rng.choices(letters, k=rng.randint(1, longest)))


def _record(kind, rng):
    word, label = _word(rng), rng.randrange(3)
    words = [_word(rng, rng.choice(["ab", "XY"]), 2) for _ in range(rng.randint(1, 3))]
    return {
        "chats": {"prompt": f"{word} ", "completion": word.upper()},
        "preferences": {"prompt": f"{word} ", "chosen": _word(rng, "aeo"), "rejected": _word(rng, "dst")},
        "labels": {"text": _word(rng, ["ab", "cd", "ef"][label], 6), "label": ["low", "mid", "top"][label]},
        "tags": {"tokens": words, "tags": ["upper" if word.isupper() else "lower" for word in words]},
    }[kind]


def _draw(folder, kind, count, rng):
    """Noise, in which one of the three colours is stronger."""
    for number in range(count):
        colour = ["red", "green", "blue"][number % 3]
        pixels = np.random.default_rng(rng.randrange(2**32)).integers(128, size=(18, 20, 3), dtype=np.uint8)
        pixels[..., number % 3] += 100
        path = folder / (colour if kind == "images" else "") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        if kind == "captions":
            path.with_suffix(".txt").write_text(f"{colour} {_word(rng)}")


def make_records(kind, folder):
    rng, suffix = random.Random(0), "" if kind in ("images", "captions") else ".jsonl"
    for name, count in ("train", 300 if suffix else 60), ("valid", 23):
        if suffix:
            (folder / f"{name}{suffix}").write_text(
                "".join(json.dumps(_record(kind, rng)) + "\n" for _ in range(count))
            )
        else:
            _draw(folder / name, kind, count, rng)
    tokenizer = None if kind == "images" else "bytes"
    prepare(
        [folder / f"train{suffix}"], folder / "out", valid=[folder / f"valid{suffix}"], tokenizer=tokenizer, workers=1
    )
    return folder / "out"
