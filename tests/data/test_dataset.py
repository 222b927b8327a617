import hashlib
import io
import json
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.data import Batches, Dataset, describe, dump, is_dataset, open_corpus, prepare

# Written once by `prepare`, from these documents, and never to be written again.
VERSION_1 = Path(__file__).parent / "version-1"
TRAIN, VALID = ["def f(x):\r\n\treturn x  # </s>", "", "天下 ▁ 😀 and the other end"], ["the end"]


@pytest.fixture
def folder(counting, tmp_path):
    return Path(counting(3000, valid=100, shard_tokens=1000, out=tmp_path / "dataset"))


def epoch(folder):
    """Rows until the whole dataset has been drawn."""
    batches = Batches(open_corpus({str(folder): 1}), seq_len=10, batch=1, seed=0)
    return (batches.rows(step, range(1))[:2] for step in range(300))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([2**16, 2**24]), st.integers(0, 6), st.integers(-70, 70), st.integers(1, 200_000))
def test_any_range_reads_back_across_blocks_and_shards(counting, vocab_size, block, shift, length):
    tokens = Dataset(counting(400_000, 0, shard_tokens=210_000, vocab_size=vocab_size)).splits["train"]
    start = block * 65_536 + shift
    assert np.array_equal(tokens.read([(start, length)]), np.arange(start, start + length) % 400_000 % vocab_size)


@pytest.mark.slow
def test_the_plain_webdataset_library_reads_our_shards(counting):
    import webdataset

    shards = sorted(map(str, Path(counting(400_000, 0, shard_tokens=210_000)).glob("train-*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert len({sample["__key__"] for sample in samples}) == len(samples) == 7
    assert np.array_equal(np.concatenate([sample["npy"] for sample in samples]), np.arange(400_000))


def test_a_shard_is_laid_out_as_the_format_page_says(counting):
    folder = Path(counting(400_000, 0, shard_tokens=210_000))
    shard = json.loads((folder / "manifest.json").read_text())["splits"]["train"]["shards"][0]
    data = (folder / shard["name"]).read_bytes()
    assert (len(data), hashlib.sha256(data).hexdigest()) == (shard["size"], shard["sha256"])
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        index = tar.getmember("__index__")
    assert index.offset_data == shard["index_at"]
    sums = np.frombuffer(data, "<u4", index.size // 4, index.offset_data) ^ shard["salt"]
    assert len(sums) == index.offset // 128 + 1
    assert [sums[n] for n in (0, 1, 999, -1)] == [zlib.crc32(data[:n]) for n in (0, 128, 999 * 128, index.offset)]
    for token in 0, 65_535, 65_536, 209_999:
        assert np.frombuffer(data, "<u4", 1, 640 + 1024 * (token // 65_536) + 4 * token) == [token]


@pytest.mark.parametrize(("size", "problem"), [(None, "is missing"), (2048, "is truncated"), (10**5, "was altered")])
def test_a_missing_or_resized_shard_is_named_on_opening_and_during_a_run(folder, size, problem):
    rows, shard = epoch(folder), folder / "train-00001.tar"
    shard.write_bytes(shard.read_bytes().ljust(size)[:size]) if size else shard.unlink()
    for action in lambda: open_corpus({str(folder): 1}), lambda: list(rows):
        with pytest.raises(UserError, match=f"train-00001.tar {problem}"):
            action()


@pytest.mark.parametrize("where", ["first token", "last token", "index"])
def test_an_altered_shard_is_named_before_a_wrong_token_is_delivered(folder, where):
    path, index_at = folder / "train-00001.tar", Dataset(folder).manifest.splits["train"].shards[1].index_at
    data = bytearray(path.read_bytes())
    data[{"first token": 640, "last token": 640 + 4 * 999, "index": index_at + 40}[where]] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match=r"train-00001\.tar was altered"):
        for inputs, targets in epoch(folder):
            assert np.array_equal(inputs % 3000 + 1, targets)


def test_a_sound_shard_in_the_wrong_place_is_noticed(folder):
    (folder / "train-00001.tar").write_bytes((folder / "train-00002.tar").read_bytes())
    with pytest.raises(UserError, match=r"train-00001\.tar was altered"):
        list(epoch(folder))


@pytest.mark.parametrize("name", ["valid-00000.tar", "vocabulary.json"])
def test_verify_checks_every_byte_of_every_file(folder, name):
    assert describe(folder, verify=True)["verified"]
    (folder / name).write_bytes((folder / name).read_bytes()[:-1] + b" ")
    with pytest.raises(UserError, match=f"{name} was altered"):
        describe(folder, verify=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2.*upgrade"),
        ('"version": 1,\n "records"', '"version": 2, "renamed"', "format version 2.*upgrade"),
        ('"text"', '"sounds"', "sounds records.*upgrade"),
        ('"text"', '"pairs"', "damaged"),
        ('"train-00000.tar"', '"../train-00000.tar"', "not the name of a file inside"),
        ('"vocabulary.json"', '"/vocabulary.json"', "not the name of a file inside"),
        ('"tokens": 1000', '"tokens": 999', "damaged"),
        ('"splits"', "", "damaged"),
        ("manyheads-dataset", "web-app", "not the manifest of a dataset"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(folder, old, new, message):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        open_corpus({str(folder): 1})


def test_what_is_not_a_dataset_is_told_how_to_become_one(folder, tmp_path):
    (tmp_path / "book.txt").write_text("text")
    assert is_dataset(folder) and not is_dataset(tmp_path) and not is_dataset(tmp_path / "book.txt")
    with pytest.raises(UserError, match="does not exist; make it with `manyheads prepare"):
        open_corpus({str(tmp_path / "typo"): 1})
    with pytest.raises(UserError, match=r"manyheads prepare \S+book\.txt --out"):
        open_corpus({str(tmp_path / "book.txt"): 1})
    with pytest.raises(UserError, match="no split 'test'; use train or valid"):
        next(dump(folder, "test"))


def test_reading_batches_imports_no_heavy_library(folder):
    script = (
        "import sys; from manyheads.data import Batches, open_corpus;"
        f"Batches(open_corpus({{{str(folder)!r}: 1}}), seq_len=8, batch=2, seed=0).rows(0, range(2));"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "manyheads.data.batches" in modules.split()
    assert not {"torch", "webdataset", "pyarrow", "fsspec", "tokenizers", "sentencepiece"} & set(modules.split())


def test_a_dataset_of_version_1_opens_and_gives_the_batches_it_always_gave(texts):
    assert describe(VERSION_1, verify=True)["fingerprint"] == "8cc28af8132a5b4d3aab79db84fc931c"
    assert (texts(VERSION_1), texts(VERSION_1, "valid")) == (TRAIN, VALID)
    batches = Batches(open_corpus({str(VERSION_1): 1}), seq_len=3, batch=2, seed=0)
    assert [batches.rows(step, range(2)).targets.tolist() for step in (0, 1000)] == [
        [[279, 270, 260], [2, 2, 298]],
        [[293, 2, 2], [229, 288, 284]],
    ]


def test_prepare_still_writes_version_1_byte_for_byte(tmp_path, write_jsonl, contents):
    train, valid = write_jsonl(tmp_path / "a.jsonl", TRAIN), write_jsonl(tmp_path / "b.jsonl", VALID)
    prepare([train], tmp_path / "out", valid=[valid], tokenizer=VERSION_1, shard_tokens=24, workers=1)
    (tmp_path / "out" / "recipe.json").unlink()
    assert contents(tmp_path / "out") == contents(VERSION_1)


def test_fingerprints_are_as_the_format_page_says():
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]

    manifest = json.loads((VERSION_1 / "manifest.json").read_text())
    v, splits = manifest["vocabulary"], manifest["splits"]
    files = {name: hashlib.sha256((VERSION_1 / name).read_bytes()).hexdigest() for name in v["files"]}
    shards = {name: [[s["tokens"], s["sha256"]] for s in splits[name]["shards"]] for name in ("train", "valid")}
    assert v["fingerprint"] == digest(files)
    assert manifest["fingerprint"] == digest(
        [[v["kind"], v["size"], v["eos_id"], v["fingerprint"], v["files"]], shards]
    )
