import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.data import Dataset, Validation, describe, prepare
from manyheads.data.inputs import find_files
from manyheads.data.jsonfiles import read_json
from manyheads.data.pieces import Reading, documents
from manyheads.data.readers import zstd
from manyheads.data.tables import read_csv

COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".xz": lzma.compress, ".bz2": bz2.compress}


def records(texts):
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def as_jsonl(texts):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records(texts)).encode()


def as_array(texts):
    return json.dumps(records(texts), indent=2).encode()


def as_table(texts, delimiter=","):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return table.getvalue().encode()


def as_parquet(texts):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records(texts)), file, row_group_size=7)
    return file.getvalue()


@pytest.fixture
def read(tmp_path, prepare_all, texts):
    def run(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return texts(prepare_all(tmp_path / name, **options))

    return run


@pytest.mark.slow
def test_the_same_documents_in_every_format_give_the_same_dataset(tmp_path, prose, awkward, contents, texts, as_tar):
    corpus = awkward + prose(150)
    files = {
        "a.jsonl": as_jsonl(corpus),
        "a.json": as_array(corpus),
        "a.csv": as_table(corpus),
        "a.tsv": as_table(corpus, "\t"),
        "a.tar": as_tar({f"{n}.txt": text.encode() for n, text in enumerate(corpus)}),
    }
    for (name, data), (suffix, compress) in zip(list(files.items()), [*COMPRESSORS.items()] * 2, strict=False):
        files[name + suffix] = compress(data)
    files["a.parquet"] = as_parquet(corpus)
    files["b.tar"] = as_tar({f"{r['id']}.json": json.dumps(r).encode() for r in records(corpus)})
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "folder").mkdir()
    for number, text in enumerate(corpus):
        (tmp_path / "folder" / f"a.v{number}.txt").write_bytes(text.encode())

    results = []
    for name in [*files, "folder"]:
        prepare([tmp_path / name], tmp_path / f"{name}.out", workers=1)
        results.append(contents(tmp_path / f"{name}.out") | {"recipe.json": None})
    assert all(result == results[0] for result in results)
    assert sorted(texts(tmp_path / "folder.out") + texts(tmp_path / "folder.out", "valid")) == sorted(corpus)


@pytest.mark.slow
def test_real_samples_are_read(shared, prepare_all, texts):
    def published(name, key="text"):
        return [json.loads(line)[key] for line in gzip.decompress((shared / name).read_bytes()).splitlines()]

    for suffix in "jsonl.gz", "jsonl.zst", "parquet":
        assert texts(prepare_all(shared / f"formats/c4-sample.{suffix}")) == published("formats/c4-sample.jsonl.gz")
    assert texts(prepare_all(shared / "formats/dolma-sample.json.gz")) == published("formats/dolma-sample.json.gz")
    alpaca = [record["output"] for record in json.loads((shared / "formats/alpaca.json").read_bytes())]
    assert texts(prepare_all(shared / "formats/alpaca.json", text_key="output")) == alpaca
    with tarfile.open(shared / "formats/cc12m-sample.tar") as tar:
        captions = [tar.extractfile(m).read().decode() for m in tar if m.name.endswith(".txt")]
    assert texts(prepare_all(shared / "formats/cc12m-sample.tar", text_key="txt")) == captions and len(captions) == 16
    sentences = [line.split("\t")[0] for line in (shared / "sst2/dev.tsv").read_text().splitlines()]
    assert texts(prepare_all(shared / "sst2/dev.tsv", text_key="column:1")) == sentences


EXPECTED = ["café, two", "drei"]
JSONL = '{"text": "café, two"}\n{"id": 2, "text": "drei"}\n'
CSV = 'id,text\n1,"café, two"\n2,drei\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.jsonl", "\ufeff" + JSONL),
        ("joined.jsonl", "\ufeff" + JSONL.replace("\n", "\n\ufeff")),
        ("crlf.jsonl", JSONL.replace("\n", "\r\n")),
        ("cr.jsonl", JSONL.replace("\n", "\r")),
        ("blank.jsonl", "\n" + JSONL.replace("\n", " \n\n \t\n")),
        ("unended.jsonl", JSONL.strip()),
        ("powershell.jsonl", JSONL.encode("utf-16")),
        ("CASE.JSONL", JSONL.replace("text", "Text")),
        ("lines.json", JSONL),
        ("indented.jsonl", JSONL.replace("{", "{\n  ").replace("}", "\n}")),
        ("array.jsonl", '\ufeff[{"text": "café, two"},\r\n{"text": "drei"},\r\n]'),
        ("commas.jsonl", JSONL.replace("\n", ",\n")),
        ("strings.json", '["café, two", "drei"]'),
        ("members.jsonl.gz", b"".join(gzip.compress(line) for line in JSONL.encode().splitlines(True))),
        ("frames.jsonl.zst", b"".join(zstd.compress(line) for line in JSONL.encode().splitlines(True))),
        ("excel.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("mac.csv", CSV.replace("\n", "\r").strip()),
        ("german.csv", "sep=;\nid;text\n1;café, two\n2;drei\n"),
        ("title.csv", "My texts,\n,\nID, Text \n" + CSV.partition("\n")[2] + ",\n\n"),
        ("one-word-title.csv", "Text\n\n" + CSV),
        ("padded.csv", 'id,text,,\n1,"café, two",,\n,,,\n2,drei\n'),
        ("spaced.csv", 'id, text\n1, "café, two"\n2, drei\n'),
        ("joined.csv", CSV.replace("\n2", "\nid,text\n2")),
        ("column.csv", 'text\n"café, two"\n\ndrei\n'),
        ("german-column.csv", "text\r\ncafé, two\r\ndrei\r\n"),
        ("unmarked.jsonl", JSONL.encode("utf-16-le")),
        ("unicode.tsv", "id\ttext\r\n1\tcafé, two\r\n2\tdrei\r\n".encode("utf-16")),
        ("tabs.csv", "id\ttext\n1\tcafé, two\n2\tdrei\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "[" not in value else "",
)
def test_files_as_people_save_them_read_like_clean_ones(read, name, data):
    assert read(name, data) == EXPECTED


def test_plain_text_is_one_exact_document_in_any_declared_encoding(read):
    text = "é\r\n\r\n  two "
    assert read("a.txt", text) == read("b.md", "\ufeff" + text) == read("c", text.encode("utf-16")) == [text]
    assert read("d.txt", text.encode("cp1252"), encoding="cp1252") == [text]
    assert read("e.txt", JSONL, format="text") == [JSONL]
    assert read("f.txt", JSONL, format="json") == EXPECTED


def test_as_bytes_a_plain_text_may_be_cut_inside_a_character(tmp_path, prepare_all, tokens):
    data = ("天下😀" * 500_000).encode()[1:-1]  # With no spaces or line ends, and long enough to be encoded in pieces.
    (tmp_path / "cut").write_bytes(data)
    assert tokens(prepare_all(tmp_path / "cut")) == [*data, 256]
    with pytest.raises(UserError, match="not UTF-8"):
        prepare_all(tmp_path / "cut", tokenizer="words")


def test_utf8_files_stay_utf8_beside_those_that_need_an_encoding(read):
    assert read("a.txt", "café", encoding="cp1252") == read("b.txt", b"caf\xe9", encoding="cp1252") == ["café"]


@pytest.mark.parametrize("text", ["a\0bc def", "\0abc def", "\0\0\0a"])
def test_a_null_at_the_start_of_a_text_is_a_character(read, text):
    assert read("a.txt", text) == [text]


@pytest.mark.parametrize("data", [b"\0\0\0\x18ftyp\xff", b"\x89PNG\0" + b"a" * 2**23], ids=["short", "long"])
def test_a_stray_binary_file_is_one_bad_record(tmp_path, prepare_all, texts, data):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "stray").write_bytes(data)
    with pytest.raises(UserError, match=r"stray.*binary file"):
        prepare_all(tmp_path)
    out = prepare_all(tmp_path, skip_bad_records=True)
    assert (texts(out), describe(out)["skipped"]) == (["one"], 1)


def test_a_table_without_a_header_is_read_by_column_number(read):
    assert read("a.csv", "1;café, two\n2;drei\n", text_key="column:2") == EXPECTED


def test_a_readme_is_a_document_only_among_plain_text(tmp_path, prepare_all, texts):
    (tmp_path / "README.md").write_text("notes")
    (tmp_path / "a.jsonl").write_text(JSONL)
    assert texts(prepare_all(tmp_path)) == EXPECTED
    (tmp_path / "b.md").write_text("more")
    assert texts(prepare_all(tmp_path)) == ["notes", *EXPECTED, "more"]


def test_quotes_in_a_tsv_that_a_program_wrote_are_text(read):
    assert read("a.tsv", 'text\tn\n"Go," she said\t1\n"unclosed\t2\n') == ['"Go," she said', '"unclosed']


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text(st.sampled_from('a é\r\n\t,;"\\[]{}天')), min_size=1, max_size=6), st.integers(1, 30))
def test_records_survive_any_division_of_their_file_into_blocks(texts, size):
    def blocks(data):
        return iter([data[:12], *(data[at : at + size] for at in range(12, len(data), size))])

    for pieces in (
        read_json(blocks(as_jsonl(texts).replace(b"\n", b"\r\n")), "a", Reading().wanted),
        read_json(blocks(as_array(texts)), "a", Reading().wanted),
        read_csv(blocks(as_table(texts)), "a", Reading().wanted, ","),
        read_csv(blocks(as_table(texts, "\t")), "a", Reading().wanted, "\t"),
    ):
        assert [piece.data.decode() for piece in documents(pieces, Reading())] == texts


GOOD = '{"text": "fine"}\r\n\r\n'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", GOOD * 60_000 + '{"text": "cut', "line 120001: invalid JSON"),
        ("a.jsonl", GOOD + '{"body": "", "url": ""}', "line 3: .*no field 'text'.*'body', 'url'.*--text-key"),
        ("a.jsonl", GOOD + '{"text": null}', "line 3: .*must be a string, not null"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 3: .*surrogate"),
        ("a.jsonl", GOOD + "[" * 100_000, "line 3: .*nested too deeply"),
        ("a.jsonl", (GOOD + '{"text": "é"}').encode("cp1252"), "line 3: .*0xE9 is not UTF-8.*--encoding"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: invalid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: .*truncated"),
        ("a.csv", "id,body\n1,a\n", "no field 'text'.*'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,a, b\n', "line 4: the row has 3 fields instead of 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: .*quotation marks"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "line 2: .*0xE9"),
        ("a.csv", "id,type,body\n1,text,a\n2,text,b\n", "no field 'text'.*'id', 'type', 'body'"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.txt", b"one\ntwo \xe9\n", "line 2: .*0xE9"),
        ("a.txt", GOOD, "--format json or --format text"),
        ("a.parquet", as_parquet(["a", None]), "row 2: .*null"),
        ("a.parquet", as_parquet([1, 2]), "must hold strings"),
        ("a.parquet", as_parquet(["a"])[:-9], "as Parquet"),
        ("a.xlsx", b"PK", "save it as CSV"),
        ("a.bin", b"ids", r"needs a\.bin and a\.idx"),
        *[(f"a.jsonl{end}", pack(GOOD.encode() * 99)[:-9], "ended before") for end, pack in COMPRESSORS.items()],
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_bad_input_is_refused_with_the_file_the_line_and_the_cause(read, name, data, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, data)


@pytest.mark.slow
def test_a_tar_that_is_cut_short_or_has_no_text_is_refused(read, as_tar):
    data = as_tar({"a.v1.txt": b"one", "a.v2.txt": b"two", "._a.v2.txt": b"\xff"})
    assert read("whole.tar", data) == ["one", "two"]
    for size in 1024, 1100, 1537:
        with pytest.raises(UserError, match=r"cut\.tar"):
            read("cut.tar", data[:size])
    with pytest.raises(UserError, match=r"sample 1: .*the fields are 'wav', 'cls'"):
        read("sounds.tar", as_tar({"a.wav": b"", "a.cls": b"1"}))


def test_a_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("manyheads.data.jsonfiles.LONGEST_RECORD", 2**20)
    for name, start in ("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'):
        with pytest.raises(UserError, match="line 1: a record is longer than"):
            read(name, start + "a" * 2**22)


def test_folders_globs_and_brace_ranges_give_each_file_once_in_natural_order(tmp_path):
    names = ["a/part-2.txt", "a/part-10.txt", "a/z/[1].txt", "b/08.txt", "b/09.txt", "b/10.txt"]
    for name in [*names, "a/.git/config", "a/out/manifest.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/z/loop").symlink_to(tmp_path / "a")

    def find(*inputs):
        files = find_files([f"{tmp_path}/{given}" for given in inputs], None, tmp_path / "a/out")
        return [file.path.removeprefix(f"{tmp_path}/") for file in files]

    assert find("a", "b/{08..10}.txt", "b") == names
    assert find("a/*") == names[:3] and find("a/*/*.*") == names[2:3]
    assert find("b/1*", "a/z/[1].txt", "*/part-*") == ["b/10.txt", "a/z/[1].txt", *names[:2]]
    for given_as, message in ("b/{08..11}.txt", r"11\.txt does not exist"), ("*.jsonl", "matches no file"):
        with pytest.raises(UserError, match=message):
            find(given_as)
    with pytest.raises(UserError, match="outside the folder of --out"):
        find("a/*/*.json")


@pytest.mark.slow
def test_megatron_data_keeps_its_ids(shared, tmp_path, prepare_all, tokens):
    prefix = shared / "formats/meg-gpt2-openwebtext_text_document"
    ids = np.fromfile(f"{prefix}.bin", np.uint16).tolist()
    result = prepare([f"{prefix}.bin", f"{prefix}.idx"], tmp_path / "out")
    assert result["documents"] + result["valid_documents"] == 1000 and result["vocab_size"] == 5000
    assert sorted(tokens(tmp_path / "out") + tokens(tmp_path / "out", "valid")) == sorted(ids)
    assert Validation(Dataset(tmp_path / "out"), seq_len=64).bytes is None
    assert tokens(prepare_all(prefix, tokenizer=None)) == ids
    with pytest.raises(UserError, match=r"document 1: the token id .* is outside the vocabulary of 257"):
        prepare_all(prefix)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_what_megatron_writes_is_read_with_or_without_its_tokenizer(tmp_path, prepare_all, texts, tokens):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    corpus = ["Two sentences. No eos", "é" * 300_000, "x"]
    builder = IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype=np.int32)
    for data in map(str.encode, corpus):
        builder.add_document(torch.tensor(list(data)), [len(data) // 2, len(data) - len(data) // 2])
    builder.finalize(str(tmp_path / "a.idx"))
    out = prepare_all(tmp_path / "a.idx")
    assert texts(out) == corpus and describe(out)["bytes"] == len("".join(corpus).encode())
    assert tokens(prepare_all(tmp_path / "a", tokenizer=None, vocab_size=256)) == tokens(out)
    (tmp_path / "a.bin").write_bytes((tmp_path / "a.bin").read_bytes()[:-4])
    with pytest.raises(UserError, match=r"a\.bin has .* bytes but a\.idx describes"):
        prepare_all(tmp_path / "a.bin")
