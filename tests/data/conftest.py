import io
import itertools
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest

from manyheads.data import UNSCORED, Batches, Dataset, dump, open_corpus, prepare
from manyheads.data.manifest import MANIFEST, Manifest, Split
from manyheads.data.rows import AS_STORED
from manyheads.data.shards import ShardSeries
from manyheads.data.tokenizer import Numbers


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the sample corpora are not beside the repository")
    return folder


@pytest.fixture(scope="session")
def awkward():
    """Documents that tokenizers and readers tend to change."""
    return [
        "def f(x):\n\tif x:\n        return  x  \n\n\n",
        "Windows\r\nline ends\r\nand a lone\rreturn",
        "emoji 👩‍👩‍👧 and é, e\u0301, ﬁ, ①",
        "天下大势，分久必合，合久必分。",
        "▁starts, has ▁▁ and ▅ and ends with▁",
        "spells </s>, <s>, <unk>, <0x41> and <|endoftext|>",
        "",
        "  leading, trailing, \x00 null, \u2028 \x85 \x1c and \ufeff  ",
        'commas, semicolons; "quotes"\tand tabs',
    ]


@pytest.fixture(scope="session")
def prose():
    """Makes `count` different documents of about `words` words."""

    def make(count, words=60, seed=0):
        rng = random.Random(seed)
        lexicon = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 8))) for _ in range(400)]
        lexicon += ["and,", "so.\n", "it's", "(1984)", "naïve", " "]
        return [
            f"Number {number}: " + " ".join(rng.choices(lexicon, k=rng.randint(words // 2, words * 3 // 2)))
            for number in range(count)
        ]

    return make


@pytest.fixture(scope="session")
def write_jsonl():
    def write(path, texts):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path

    return write


@pytest.fixture(scope="session")
def write_pairs():
    def write(path, pairs):
        path.write_text("".join(json.dumps({"source": source, "target": target}) + "\n" for source, target in pairs))
        return path

    return write


@pytest.fixture(scope="session")
def as_tar():
    def pack(members):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as tar:
            for name, data in members.items():
                header = tarfile.TarInfo(name)
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
        return file.getvalue()

    return pack


@pytest.fixture(scope="session")
def pairs():
    return lambda path, split="train": [(record["source"], record["target"]) for record in dump(path, split)]


@pytest.fixture(scope="session")
def texts():
    return lambda path, split="train": [record["text"] for record in dump(path, split)]


@pytest.fixture(scope="session")
def tokens():
    return lambda path, split="train": np.concatenate(list(Dataset(path).splits[split].scan())).tolist()


@pytest.fixture(scope="session")
def contents():
    return lambda folder: {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


@pytest.fixture
def prepare_all(tmp_path):
    """Prepares inputs with nothing held out, by default as bytes, and gives the dataset's folder."""
    valid, names = tmp_path / ".valid.txt", itertools.count()
    valid.write_text("")

    def run(*inputs, **options):
        out = tmp_path / f".dataset-{next(names)}"
        prepare(inputs, out, **{"valid": [valid], "tokenizer": "bytes", "workers": 1} | options)
        return out

    return run


@pytest.fixture(scope="session")
def counting(tmp_path_factory):
    """Makes a dataset whose tokens count up from `first`, so that each one tells where it came from."""
    made = {}

    def make(size, first=1, *, valid=0, shard_tokens=10**9, vocab_size=2**24, out=None):
        key = size, first, valid, shard_tokens, vocab_size, out
        if key not in made:
            made[key] = out = out or tmp_path_factory.mktemp("counting")
            out.mkdir(parents=True, exist_ok=True)
            tokenizer, splits = Numbers(vocab_size, 0), {}
            for name, count in ("train", size), ("valid", valid):
                with ShardSeries(out / name, tokenizer.dtype.str, shard_tokens, []) as series:
                    series.write((np.arange(first, first + count) % vocab_size).astype(tokenizer.dtype))
                splits[name] = Split(1, None, series.done)
            for name, content in tokenizer.files().items():
                (out / name).write_bytes(content)
            (out / MANIFEST).write_bytes(Manifest(tokenizer.vocabulary, splits, 0).serialize())
        return str(made[key])

    return make


@pytest.fixture(scope="session")
def prepare_records(tmp_path_factory):
    """Prepares JSON records, by default as bytes and with the same records for validation."""

    def run(records, valid=True, **options):
        folder = tmp_path_factory.mktemp("records")
        for name in "a.jsonl", "b.jsonl":
            (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        options = {"valid": [folder / "b.jsonl"] * valid, "tokenizer": "bytes", "workers": 1} | options
        prepare([folder / "a.jsonl"], folder / "out", **options)
        return str(folder / "out")

    return run


@pytest.fixture(scope="session")
def epoch():
    """All the training rows of one epoch."""

    def rows(path, seq_len, form=AS_STORED, number=0, seed=0):
        corpus = open_corpus({str(path): 1})
        count = round(Batches(corpus, seq_len=seq_len, batch=1, seed=seed, form=form).rows_per_epoch)
        return Batches(corpus, seq_len=seq_len, batch=count, seed=seed, form=form).rows(number, range(count))

    return rows


@pytest.fixture(scope="session")
def segments():
    """The inputs and targets of each segment in order, after checking the numbering and the padding."""

    def unpack(rows):
        found = []
        for inputs, targets, numbers in zip(rows.inputs, rows.targets, rows.segments, strict=True):
            assert numbers.tolist() == sorted(numbers, key=lambda number: number or np.inf)
            assert (targets[numbers == 0] == UNSCORED).all()
            found += [
                (inputs[numbers == n].tolist(), targets[numbers == n].tolist()) for n in range(1, numbers.max() + 1)
            ]
        return found

    return unpack
