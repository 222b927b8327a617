"""The suite runs on the CPU. With --gpu the same tests run on the GPUs, as far as there are enough of them."""

import os
import random

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPUs, with NCCL")


def pytest_configure(config):
    # The models are tiny, and idle threads that spin would slow the ranks that share their cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs --gpu")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the list of trusted plug-ins out of the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory):
    """Byte-level datasets, so with an odd vocabulary, of short documents of made-up sentences."""
    from manyheads.data import prepare

    def make(seed, words="the a cat dog sees likes follows small old red bird fish and but quickly", documents=200):
        folder, rng = tmp_path_factory.mktemp("dataset"), random.Random(seed)
        for name, count in ("train", documents), ("valid", 12):
            texts = (" ".join(rng.choices(words.split(), k=rng.randint(1, 20))) + "." for _ in range(count))
            (folder / f"{name}.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
        prepare([folder / "train.jsonl"], folder / "out", valid=[folder / "valid.jsonl"], tokenizer="bytes", workers=1)
        return folder / "out"

    return make


@pytest.fixture(scope="session")
def dataset(make_dataset):
    return make_dataset(0)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Byte-level pairs of a few letters, whose target is the source backwards, in capitals, and with a full stop."""
    from manyheads.data import prepare

    folder, rng = tmp_path_factory.mktemp("pairs"), random.Random(0)
    for name, count in ("train", 600), ("valid", 23):
        words = ["".join(rng.choices("abcde", k=rng.randint(1, 6))) for _ in range(count)]
        lines = (f'{{"source": "{word}", "target": "{" ".join(word[::-1].upper())}."}}\n' for word in words)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    prepare([folder / "train.jsonl"], folder / "out", valid=[folder / "valid.jsonl"], tokenizer="bytes", workers=1)
    return folder / "out"


@pytest.fixture(scope="session")
def records(tmp_path_factory, dataset, pairs):
    """The dataset of a kind of record, made when it is first asked for."""
    from records import make_records

    made = {"text": dataset, "pairs": pairs}
    return lambda kind: made.get(kind) or made.setdefault(kind, make_records(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def base(dataset, tmp_path_factory):
    """A small decoder to tune, with biases and fewer key-value heads."""
    from support import tiny

    from manyheads.train import train

    run = tmp_path_factory.mktemp("base")
    train(tiny(dataset, run, "model.bias=true", "model.kv_heads=2", "train.steps=40", "data.seq_len=32"))
    return run
