import csv
import gzip
import io
import json
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from support import COMMAND

from manyheads.configs import UserError
from manyheads.data import (
    Batches,
    Dataset,
    Validation,
    describe,
    finish_parts,
    open_corpus,
    plan_parts,
    prepare,
    prepare_tokenizer,
    write_parts,
)

BYTES = {"tokenizer": "bytes", "workers": 1}
PAIRS = [("one, two", "eins\tzwei"), ("", "leer"), ("empty", ""), ('"a"\rb\x0c\x85\u2028', " é </s> "), ("text", "x")]
RECORDS = [{"Target": target, "id": 1, "source": source} for source, target in PAIRS]


def as_table(delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([RECORDS[0], *(record.values() for record in RECORDS)])
    return table.getvalue().encode()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


@pytest.fixture
def write(tmp_path):
    def run(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return run


@pytest.fixture
def aligned(write):
    """Writes pairs to two files, and gives the options that name them."""

    def run(pairs, name="train"):
        source, target = ("".join(f"{line}\n" for line in side) for side in zip(*pairs, strict=True))
        return {"source": write(f"{name}.en", source), "target": write(f"{name}.de", target)}

    return run


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.csv", as_table(";")),
        ("a.tsv.gz", gzip.compress(as_table("\t"))),
        ("a.parquet", as_parquet(RECORDS)),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_pairs_are_told_from_their_fields_in_every_format(tmp_path, write, pairs, name, data):
    path, empty = write(name, data), write("empty.jsonl", "")
    result = prepare([path], tmp_path / "out", valid=[empty], **BYTES)
    assert pairs(tmp_path / "out") == PAIRS
    assert (result["records"], result["longest_source"], result["longest_target"]) == ("pairs", 12, 10)
    assert result["bytes"] == len("".join(map("".join, PAIRS)).encode()) == result["tokens"] - 2 * len(PAIRS)


@pytest.mark.slow
def test_pairs_are_read_from_the_members_or_the_json_of_a_webdataset(tmp_path, write, pairs, as_tar):
    members = {f"{n}.{key}": record[key].encode() for n, record in enumerate(RECORDS) for key in ("Target", "source")}
    layouts = [
        {f"{name}.txt": data for name, data in members.items()},
        members,
        {f"{n}.json": json.dumps(record).encode() for n, record in enumerate(RECORDS)},
    ]
    tars = [write(f"{number}.tar", as_tar(layout)) for number, layout in enumerate(layouts)]
    prepare(tars, tmp_path / "out", valid=[write("empty.jsonl", "")], **BYTES)
    assert pairs(tmp_path / "out") == PAIRS * 3


def test_a_record_with_all_three_fields_is_a_pair_unless_its_text_is_asked_for(tmp_path, write, texts, pairs, caplog):
    path = write("a.jsonl", '{"text": "a", "source": "b", "target": "c"}')
    prepare([path], tmp_path / "pairs", **BYTES)
    prepare([path], tmp_path / "text", text_key="text", **BYTES)
    assert (pairs(tmp_path / "pairs"), texts(tmp_path / "text")) == ([("b", "c")], ["a"])
    assert "pass --text-key text" in caplog.text
    assert len(Validation(Dataset(tmp_path / "pairs"), seq_len=8)) == 0


def test_a_cell_that_says_text_does_not_make_its_row_a_header(tmp_path, write, pairs):
    prepare([write("a.tsv", "source\ttarget\nimages,text,sound\tx\na,b,c\ty\n")], tmp_path / "out", **BYTES)
    assert pairs(tmp_path / "out") == [("images,text,sound", "x"), ("a,b,c", "y")]


def test_only_a_line_feed_ends_a_line_and_empty_lines_keep_their_place(tmp_path, write, pairs, monkeypatch):
    monkeypatch.setattr("manyheads.data.readers.CHUNK", 5)
    sources, targets = zip(*PAIRS, strict=True)
    source = write("a.csv.gz", gzip.compress(("\ufeff" + "\r\n".join(sources)).encode()))
    target = write("a.de", ("\n".join(targets) + "\n").encode("utf-16"))
    prepare([], tmp_path / "out", source=source, target=target, valid=[write("empty.csv", "")], **BYTES)
    assert pairs(tmp_path / "out") == PAIRS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"source": "a\nb\n\n", "target": "a\nb"}, r"source has 3 lines but \S+target has 2"),
        ({"source": "a", "target": "a", "valid_source": "", "valid_target": "a"}, "has 0 lines but .* has 1"),
        ({"source": "a"}, "each file of --source needs one of --target, but there are 1 and 0"),
        ({"source": "a\rb\r", "target": "c\rd\r"}, "has CR but no LF"),
        ({"source": "a\nb", "target": b"c\n\xff"}, r"source and \S+target, line 2: the byte 0xFF"),
        ({"source": b"a\nb\xe9", "target": "c\nd"}, "line 2: the byte 0xE9"),
        ({"source": "\n", "target": "\n"}, "hold no text"),
        ({"source": "a", "target": "b", "valid": "c"}, "valid is plain text, but other inputs hold pairs"),
        ({"valid_source": "a", "valid_target": "b"}, "no training split needs the model's tokenizer"),
    ],
)
def test_bad_aligned_files_are_refused_before_anything_is_written(tmp_path, write, files, message):
    with pytest.raises(UserError, match=message):
        prepare([], tmp_path / "out", workers=1, **{option: write(option, data) for option, data in files.items()})
    assert not list(tmp_path.glob("out/*.tar"))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("b.jsonl", '{"text": "a"}', "line 1: there is no field 'source'.*of one kind"),
        ("b.jsonl", '{"source": "a", "target": ["b"]}', "line 1: the field 'target' must be a string"),
        ("b.json", '["a"]', "must be an object"),
        ("b.csv", "source,tgt\na,b\n", "no field 'target'; the fields are 'source', 'tgt'"),
        ("b.parquet", as_parquet([{"source": "a", "target": t} for t in ("b", None)]), "row 2: .*'target'.*null"),
        ("b.parquet", as_parquet([{"source": b"a\xffb", "target": "c"}]), "row 1: the byte 0xFF"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_record_that_is_not_a_pair_is_refused_among_pairs(tmp_path, write, write_pairs, name, data, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare([write_pairs(tmp_path / "a.jsonl", PAIRS), write(name, data)], tmp_path / "out", **BYTES)


def test_one_tokenizer_learns_both_sides_and_whole_pairs_are_held_out(tmp_path, aligned, pairs):
    given = [(f"{number} zebrafish", f"{number} Донской") for number in range(1000)]
    result = prepare([], tmp_path / "out", **aligned(given), workers=1)
    train, valid = pairs(tmp_path / "out"), pairs(tmp_path / "out", "valid")
    assert 15 <= len(valid) == result["valid_documents"] <= 25 and train == [p for p in given if p not in valid]
    tokenizer = Dataset(tmp_path / "out").tokenizer
    assert [len(tokenizer.encode(word)) for word in (" zebrafish", " Донской")] == [1, 1]
    words = prepare_tokenizer([], tmp_path / "words", **aligned(given), tokenizer="words", workers=1)
    assert sorted(words.encode("zebrafish Донской")) == [2, 3] and words.vocab_size == 1004


def test_the_bytes_are_the_same_for_any_workers_and_machines_and_after_an_error(tmp_path, prose, aligned, contents):
    lines = [text.replace("\n", " ") for text in prose(2400, words=200)]
    files = [aligned(zip(lines[:1000], lines[1000:2000], strict=True), "a"), aligned([(s, "t") for s in lines], "b")]
    options = {side: [pair[side] for pair in files] for side in ("source", "target")}
    options |= {"tokenizer": "bytes", "shard_tokens": 200_000}
    good = files[1]["target"].read_bytes()
    files[1]["target"].write_bytes(good[:-2] + b"\xe9\n")
    with pytest.raises(UserError, match="line 2400"):
        prepare([], tmp_path / "resumed", workers=1, **options)
    first = (tmp_path / "resumed/train-00001-00000.tar").stat().st_mtime_ns
    files[1]["target"].write_bytes(good)
    prepare([], tmp_path / "resumed", workers=1, **options)
    assert (tmp_path / "resumed/train-00001-00000.tar").stat().st_mtime_ns == first
    assert plan_parts([], tmp_path / "array", **options) == 2
    for task in 1, 0:
        write_parts(tmp_path / "array", task, 2, workers=3)
    finish_parts(tmp_path / "array")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "array")


def test_the_catalog_is_as_the_format_page_says_and_damage_to_it_is_found(tmp_path, write_pairs):
    out = tmp_path / "out"
    prepare([write_pairs(tmp_path / "a.jsonl", [("abc", "d"), ("a", "bc"), ("def", "g")])], out, **BYTES)
    data = bytearray((out / "catalog-train-00000.tar").read_bytes())
    assert memoryview(data[640 : 640 + 8 * 9]).cast("q").tolist() == [6, 0, 11, 2, 3, 1, 4, 2, 2]
    data[640] ^= 1
    (out / "catalog-train-00000.tar").write_bytes(data)
    for action in lambda: describe(out, verify=True), lambda: open_corpus({str(out): 1}).overlong(8):
        with pytest.raises(UserError, match=r"catalog-train-00000\.tar was altered"):
            action()


@pytest.mark.slow
def test_the_command_prepares_a_test_set_that_can_be_scored_but_not_trained_on(tmp_path, aligned, pairs):
    files, out = aligned(PAIRS), tmp_path / "out"
    arguments = ["--valid-source", files["source"], "--valid-target", files["target"], "--tokenizer", "bytes"]
    subprocess.run([*COMMAND, "prepare", *arguments, "--out", out], check=True)
    assert (pairs(out), pairs(out, "valid")) == ([], PAIRS)
    assert next(Dataset(out).records("valid")) == {"source": list(b"one, two"), "target": list(b"eins\tzwei")}
    corpus = open_corpus({str(out): 1})
    assert corpus.overlong(64) == {"train": (0, 0), "valid": (0, 5)}
    assert Validation(corpus.datasets[0], seq_len=64).tokens == sum(len(target.encode()) + 1 for _, target in PAIRS)
    with pytest.raises(UserError, match="only a validation split"):
        Batches(corpus, seq_len=64, batch=1, seed=0)
