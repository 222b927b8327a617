"""What each family and each way of tuning learns from real data.

    python benchmarks/learning.py FOLDER languages DATASET [PRESET ...]
    python benchmarks/learning.py FOLDER images IDX_FOLDER       # Fashion-MNIST
    python benchmarks/learning.py FOLDER sentences SST2_FOLDER   # train.tsv and dev.tsv: sentence, tab, label
    python benchmarks/learning.py FOLDER rlhf SST2_FOLDER
    python benchmarks/learning.py FOLDER instructions FILE       # such as Alpaca's records

Datasets and runs go into FOLDER, and a rerun goes on from them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from manyheads.configs import load_config
from manyheads.data import Dataset, prepare
from manyheads.train import evaluate, train

SHRUNK = "model.layers=4 model.width=64 model.heads=4 model.dropout=0 eval.tokens=100k"
CAUSAL = f"{SHRUNK} data.seq_len=128 train.batch=16 train.steps=400"
# Only the hidden tokens teach these, and they must first learn where their neighbours are.
DENOISING = f"{SHRUNK} data.seq_len=16 data.noise_rate=0.25 train.batch=128 train.steps=2000"
LANGUAGES = {
    **{preset: f"{preset} {CAUSAL}" for preset in ("decoder", "mamba", "rwkv", "jamba", "moe")},
    "linear": f"decoder model.mixer=linear {CAUSAL}",
    **{preset: f"{preset} {DENOISING}" for preset in ("bert", "roberta", "albert", "t5", "bart")},
    # A quarter of this width would be too little for a generator.
    "electra": f"electra {DENOISING} model.encoder_width=64",
}


def run(folder: Path, name: str, data: Path, keys: str, *more: str) -> dict[str, Any]:
    preset, *overrides = keys.split()
    common = f"data.path={data}", f"run.dir={folder / name}", "eval.every=0", "log.seconds=60"
    result = train(load_config(preset, [*common, *overrides, *more]))
    show(name, {key: value for key, value in result.items() if key.startswith("valid_") or key in ("step", "tokens")})
    return result


def show(name: str, figures: dict[str, Any]) -> None:
    print(f"{name:12}", *(f"{key} {value:.4g} " for key, value in figures.items() if value is not None), flush=True)


def bigram_loss(dataset: Dataset) -> float:
    """Counted on the whole training split, and interpolated with the unigram model by Witten and Bell's rule."""
    size = dataset.manifest.vocabulary.size
    seen, held = (np.concatenate(list(dataset.splits[name].scan())).astype(np.int64) for name in ("train", "valid"))
    pairs = np.bincount(seen[:-1] * size + seen[1:], minlength=size**2).reshape(size, size)
    alone, kinds = (pairs.sum(0) + 1) / (len(seen) + size), np.maximum(np.count_nonzero(pairs, 1), 1)
    before, after = held[:-1], held[1:]
    return -np.log((pairs[before, after] + kinds[before] * alone[after]) / (pairs.sum(1) + kinds)[before]).mean()


def languages(folder: Path, data: Path, *names: str) -> None:
    show("bigram", {"valid_loss": bigram_loss(Dataset(data))})
    for name in names or LANGUAGES:
        run(folder, name, data, LANGUAGES[name])


def images(folder: Path, files: Path) -> None:
    prepare([*files.glob("train-images*")], data := folder / "images", valid=[*files.glob("t10k-images*")])
    for preset in "vit-tiny", "swin-tiny":
        run(folder, preset, data, preset)


def sentences(folder: Path, files: Path) -> None:
    model, columns = "google-bert/bert-base-uncased", {"text_key": "column:1", "label_key": "column:2"}
    prepare([files / "train.tsv"], data := folder / "sst2", valid=[files / "dev.tsv"], tokenizer=model, **columns)
    run(folder, "bert-sst2", data, f"finetune model.pretrained={model} data.seq_len=128 train.epochs=1")


def instructions(folder: Path, file: Path) -> None:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prepare([file], data := folder / "instructions", tokenizer=model)
    show("before", evaluate(model, [f"data.path={data}", "data.seq_len=512"]))
    run(folder, "lora", data, f"finetune model.pretrained={model} lora.rank=16 train.batch=4 train.steps=20")


def rlhf(folder: Path, files: Path) -> None:
    """A favourable sentence is preferred to an unfavourable one, and a policy goes on from a sentence's first words."""
    model, made = "distilbert/distilgpt2", {}
    for split in "train", "dev":
        rows = [line.rsplit("\t", 1) for line in (files / f"{split}.tsv").read_text().splitlines()]
        sides = ([f" {text}" for text, label in rows if label == wanted] for wanted in "10")
        made["pairs", split] = [{"prompt": "Review:", "chosen": a, "rejected": b} for a, b in zip(*sides, strict=False)]
        made["prompts", split] = [{"prompt": " ".join(["Review:", *text.split()[:3]])} for text, _ in rows]
    for (kind, split), records in made.items():
        if not (path := folder / f"{kind}-{split}.jsonl").exists():
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
    for kind in "pairs", "prompts":
        prepare([folder / f"{kind}-train.jsonl"], folder / kind, valid=[folder / f"{kind}-dev.jsonl"], tokenizer=model)

    start, keys = f"model.pretrained={model}", "data.seq_len=192 train.batch=4 train.epochs=0.4"
    sampling = f"rlhf.reward={folder / 'reward'}", "rlhf.max_tokens=16", "data.seq_len=32", "eval.tokens=4096"
    run(folder, "reward", folder / "pairs", f"reward {start} {keys}")
    run(folder, "dpo", folder / "pairs", f"dpo {start} {keys} lora.rank=16")
    run(folder, "ppo", folder / "prompts", f"ppo {start} lora.rank=16 train.steps=20", *sampling)
    for name, policy in ("before", model), ("after dpo", folder / "dpo"), ("after ppo", folder / "ppo"):
        show(
            name, evaluate(policy, ["rlhf.method=ppo", f"data.path={folder / 'prompts'}", "train.batch=32", *sampling])
        )


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (languages, images, sentences, instructions, rlhf)}
    if len(sys.argv) < 4 or sys.argv[2] not in stages:
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    stages[sys.argv[2]](Path(sys.argv[1]), Path(sys.argv[3]), *sys.argv[4:])
