"""Small models learn from real text. benchmarks/learning.py does the same at the sizes that the docs report."""

import json

import numpy as np
import pytest
from support import SHARED_DATA

from manyheads.configs import load_config
from manyheads.data import Dataset, prepare
from manyheads.train import train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the shared corpora")]

SHRUNK = "model.layers=2", "model.width=64", "model.heads=4", "train.precision=fp32", "train.compile=false"


@pytest.fixture(scope="module")
def novels(tmp_path_factory):
    """As bytes, and the entropy of the held-out ones given the one before, which no bigram model can beat."""
    folder = tmp_path_factory.mktemp("novels")
    prepare([SHARED_DATA / "novels" / "valid.jsonl.xz"], folder, tokenizer="bytes", workers=1)
    held = np.concatenate(list(Dataset(folder).splits["valid"].scan())).astype(int)
    counts = np.bincount(held[:-1] * 257 + held[1:], minlength=257**2).reshape(257, 257)
    return folder, -np.log(counts[held[:-1], held[1:]] / counts.sum(1)[held[:-1]]).mean()


@pytest.mark.parametrize("preset", ["mamba", "rwkv", "jamba model.experts=4", "moe model.experts=4"])
def test_a_language_model_beats_any_bigram_model(novels, tmp_path, preset):
    (name, *keys), (data, bigram) = preset.split(), novels
    keys += f"data.path={data}", f"run.dir={tmp_path}", "data.seq_len=64", "train.batch=8", "train.steps=150"
    assert train(load_config(name, [*SHRUNK, *keys, "eval.tokens=20k"]))["valid_loss"] < bigram - 0.1


def test_a_reward_model_ranks_held_out_reviews(tmp_path):
    for split in "train", "dev":
        rows = [line.split("\t") for line in (SHARED_DATA / "sst2" / f"{split}.tsv").read_text().splitlines()]
        sides = ([text for text, label in rows if label == wanted] for wanted in "10")
        pairs = ({"prompt": "Review:", "chosen": f" {a}", "rejected": f" {b}"} for a, b in zip(*sides, strict=False))
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    prepare([tmp_path / "train.jsonl"], tmp_path / "data", valid=[tmp_path / "dev.jsonl"], tokenizer="words", workers=1)
    keys = f"data.path={tmp_path / 'data'}", f"run.dir={tmp_path / 'run'}", "data.seq_len=128", "train.epochs=2"
    assert train(load_config("reward", [*SHRUNK, *keys, "optim.lr=0.003", "eval.every=0"]))["valid_accuracy"] > 0.7
