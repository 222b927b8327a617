"""Training speed of every family beside `transformers` on the same shape, at a short and a long sequence.

    python benchmarks/families.py [FAMILY ...] [KEY=VALUE ...]

Ours is the whole loop of `train`. Theirs is a bare loop over the same batches, with autocast and fused AdamW.
Both use AdamW and no dropout. Theirs is never compiled, and ours only with train.compile=true. Of their two plain
ways to run experts, the faster counts.
"""

import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from manyheads.configs import Config, ModelConfig, load_config
from manyheads.configs.translate import to_transformers
from manyheads.data import Rows, prepare
from manyheads.parallel.devices import choose_dtype
from manyheads.train import preflight, train
from manyheads.train.state import RunState

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE = "model.layers=4 model.width=256 model.heads=4 model.dropout=0 model.vocab_size=8192"
RUN = "optim.name=adamw optim.lr=1e-4 train.compile=false train.steps=12 eval.tokens=1 checkpoint.every=0"
# A GPU gets larger batches.
SCALE = 16 if DEVICE.type == "cuda" else 1
TEXT = [f"data.seq_len={length} train.batch={SCALE * 2048 // length}" for length in (128, 1024)]
IMAGES = [f"model.image_size={side} train.batch={SCALE * images}" for side, images in ((112, 32), (448, 2))]

# The kind of record, the keys, and the two lengths.
FAMILIES = {
    **{name: ("text", name, TEXT) for name in ("gpt2", "llama", "bert", "roberta", "albert", "electra", "t5", "bart")},
    **{name: ("text", name, TEXT) for name in ("mamba", "rwkv", "moe", "jamba")},
    "linear": ("text", "llama model.mixer=linear", TEXT),
    "vit": ("images", "vit", IMAGES),
    "swin": ("images", "swin model.width=96 model.heads=3", IMAGES),
    "clip": ("captions", "clip model.patch_size=16 data.seq_len=32", IMAGES),
}


def make_data(kind: str, folder: Path) -> Path:
    rng, raw = random.Random(0), folder / f"raw {kind}"
    for number in range(64 * (kind != "text")):
        path = raw / (str(number % 4) if kind == "images" else "") / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)).resize(
            (128, 128)
        ).save(path)
        if kind == "captions":
            path.with_suffix(".txt").write_text(f"picture number {number}")
    if kind == "text":
        raw.write_text("".join(rng.choices("abcdefgh ", k=200_000)))
    prepare([raw], folder / kind, tokenizer=None if kind == "images" else "bytes", workers=1)
    return folder / kind


def their_model(model: ModelConfig) -> nn.Module:
    """They have no linear attention, so its peer is the same Llama with softmax."""
    keys = {"mixer": model.mixer.replace("linear", "attention")} | (
        {"max_positions": 1024} if model.position != "learned" else {}
    )
    settings = to_transformers(model.model_copy(update=keys))
    config = transformers.AutoConfig.for_model(**settings, **({"use_cache": False} if model.causal else {}))
    return getattr(transformers, settings["architectures"][0])(config).to(DEVICE).train()


def their_loss(config: Config) -> tuple[nn.Module, Callable[[Rows], Tensor]]:
    shape = config.model
    apart = {"architecture": "encoder", "encoder_width": None} if shape.head == "replaced" else {}
    model = their_model(shape.model_copy(update=apart))
    if apart:
        generator = their_model(
            shape.at(0).model_copy(update=apart | {"head": "tokens", "embedding_width": shape.width})
        )

        def detection(rows: Rows) -> Tensor:
            filled, masked = generator(rows.inputs, labels=rows.targets), rows.targets >= 0
            drawn = filled.logits[masked].detach().float().softmax(1).multinomial(1)[:, 0]
            written = rows.inputs.masked_scatter(masked, drawn)
            return filled.loss + 50 * model(written, labels=masked & (written != rows.targets)).loss

        return nn.ModuleList([generator, model]), detection

    def loss(rows: Rows) -> Tensor:
        pixels = None if rows.images is None else rows.images / 127.5 - 1
        if shape.head == "contrast":
            return model(rows.inputs, pixels, return_loss=True).loss
        if pixels is not None:
            return model(pixels, labels=rows.targets[:, 0]).loss
        if shape.translates:
            return model(rows.sources, rows.source_segments, rows.inputs, labels=rows.targets).loss
        return model(rows.inputs, labels=rows.inputs if shape.causal else rows.targets).loss

    return model, loss


def their_seconds(config: Config, experts: str | None) -> float:
    """Where a step takes many seconds, fewer are timed."""
    config, corpus = preflight.check_training(config)
    (model, loss), batches, times = their_loss(config), RunState().batches(config, corpus), []
    if experts:
        model.set_experts_implementation(experts)
    optimizer, dtype = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        choose_dtype(config.train.precision, DEVICE),
    )
    while len(times) < config.train.steps and sum(times) < config.train.steps / 2:
        rows = batches.rows(len(times), range(config.train.batch))
        started = time.perf_counter()
        with torch.autocast(DEVICE.type, dtype, dtype != torch.float32):
            value = loss(Rows._make(x if x is None else torch.from_numpy(x).to(DEVICE) for x in rows))
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        value.item()
        times.append(time.perf_counter() - started)
    return statistics.median(times[len(times) // 2 :])


def our_seconds(config: Config) -> float:
    train(config)
    times = [json.loads(row)["seconds"] for row in Path(config.run.dir, "metrics.jsonl").read_text().splitlines()]
    return statistics.median(times[len(times) // 2 :])


def alone(function: Callable[..., float], *arguments: object) -> float:
    """In a process of its own, so that neither side inherits the other's heap and threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def main(arguments: list[str]) -> None:
    overrides, names = [word for word in arguments if "=" in word], [word for word in arguments if "=" not in word]
    print("| family | sequence | ours, tokens/s | `transformers` | ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        data = {kind: make_data(kind, Path(temporary)) for kind in ("text", "images", "captions")}
        for name in names or FAMILIES:
            kind, keys, lengths = FAMILIES[name]
            preset, *own = keys.split()
            for number, length in enumerate(lengths):
                paths = f"data.path={data[kind]}", f"run.dir={temporary}/{name}-{number}"
                config = load_config(preset, [*paths, *f"{SHAPE} {RUN} {length}".split(), *own, *overrides])
                ways = ["grouped_mm", "eager"] if name == "moe" else [None]
                theirs, ours = min(alone(their_seconds, config, way) for way in ways), alone(our_seconds, config)
                sequence = config.model.image_tokens() or config.data.seq_len
                speeds = (f"{config.train.batch * sequence / seconds:,.0f}" for seconds in (ours, theirs))
                print(f"| {name} | {sequence:,} | {' | '.join(speeds)} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["transformers.modeling_utils", "torch._dynamo"])
    main(sys.argv[1:])
