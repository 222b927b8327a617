"""Texts with a class, and words with tags."""

from collections import Counter

import pyarrow.parquet
import pytest

from manyheads.configs import UserError
from manyheads.data import UNSCORED, Dataset, Form, Validation, describe, dump, open_corpus, prepare

EOS = 256
BYTES = {"tokenizer": "bytes", "workers": 1}


def test_a_text_is_cut_to_fit_and_its_class_is_the_target_of_its_first_token(prepare_records, epoch, segments):
    records = [{"text": f"{n}" + "x" * n, "label": (10, 2, -1)[n % 3]} for n in range(40)]
    path = prepare_records(records)
    texts = [[1, *record["text"].encode()[:22], EOS] for record in records]
    expected = sorted((text, [2 - n % 3] + [UNSCORED] * (len(text) - 1)) for n, text in enumerate(texts))
    corpus, valid = open_corpus({path: 1}), Validation(Dataset(path), seq_len=24, form=Form((1,)))
    assert sorted(segments(epoch(path, 24, Form((1,))))) == sorted(segments(valid.rows(range(len(valid))))) == expected
    assert (corpus.labels, corpus.overlong(24), valid.tokens, valid.bytes) == (("-1", "2", "10"), {}, 40, None)


def test_labels_are_the_same_in_every_format(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a, b", "label": 1}\n{"text": "c", "label": 0.0}\n')
    (tmp_path / "a.csv").write_text('My data\nLabel;sentence\r\n 1.0;a, b\r\n0;"c"\r\n')
    (tmp_path / "a.tsv").write_text("a, b\t1\nc\t0\n")
    pyarrow.parquet.write_table(pyarrow.table({"body": ["a, b", "c"], "y": [1, 0]}), tmp_path / "a.parquet")
    keys = {
        ".tsv": {"text_key": "column:1", "label_key": "column:2"},
        ".parquet": {"text_key": "body", "label_key": "y"},
    }
    made = [prepare([p], tmp_path / p.suffix, **keys.get(p.suffix, {}), **BYTES) for p in list(tmp_path.iterdir())]
    assert len({result["fingerprint"] for result in made}) == 1
    assert list(dump(tmp_path / ".tsv", "train")) == [{"text": "a, b", "label": "1"}, {"text": "c", "label": "0"}]
    assert prepare([tmp_path / "a.jsonl"], tmp_path / "text", text_key="text", **BYTES)["records"] == "text"
    with pytest.raises(UserError, match="--text-key column:1 --label-key column:2"):
        prepare([tmp_path / "a.tsv"], tmp_path / "half", label_key="column:2", **BYTES)


@pytest.mark.parametrize("label", [lambda n: n % 10, lambda n: n // 50], ids=["in turn", "sorted"])
def test_a_tenth_of_every_class_is_held_out(prepare_records, label):
    path = prepare_records([{"text": str(n), "label": label(n)} for n in range(500)], valid=False)
    assert Counter(record["label"] for record in dump(path, "valid")) == {str(n): 5 for n in range(10)}
    assert sorted(int(r["text"]) for split in ("train", "valid") for r in dump(path, split)) == list(range(500))


def test_a_dataset_takes_the_classes_of_the_one_whose_tokenizer_it_takes(prepare_records):
    records = [{"text": "a", "label": name} for name in ("cat", "dog", "eel")]
    whole = prepare_records(records)
    assert open_corpus({whole: 1, prepare_records(records[2:], tokenizer=whole): 1}).labels == ("cat", "dog", "eel")
    with pytest.raises(UserError, match="different classes"):
        open_corpus({whole: 1, prepare_records(records[1:]): 1})
    with pytest.raises(UserError, match=r"only the class 'eel'.*--text-key"):
        prepare_records(records[2:])


@pytest.mark.parametrize("key", ["tags", "ner_tags", "labels"])
def test_each_tag_is_at_the_first_piece_of_its_word_and_long_sentences_are_counted(
    prepare_records, epoch, segments, key
):
    path = prepare_records([{"tokens": ["ab", "c"], key: ["O", "B"]}, {"tokens": ["long"] * 3, key: ["O"] * 3}])
    assert segments(epoch(path, 8, Form((1,)))) == [
        ([1, *b"ab c", EOS], [UNSCORED, 1, UNSCORED, 0, UNSCORED, UNSCORED])
    ]
    assert open_corpus({path: 1}).overlong(8, form=Form((1,)))["train"] == (1, 2)
    assert next(dump(path, "train")) == {"tokens": ["ab", "c"], "tags": ["O", "B"]}
    assert describe(path, verify=True)["tokens"] == 20


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"text": "a", "label": 0}, {"text": "a", "label": None}, "a label must be .* not null"),
        ({"text": "a", "label": 0}, {"text": "a", "label": "0.5"}, "a label must be"),
        ({"text": "a", "label": 0}, {"text": " ", "label": 1}, "'text' is empty"),
        ({"text": "a", "label": 0}, {"text": "a"}, "no field 'label'"),
        ({"tokens": ["a"], "tags": [0]}, {"tokens": ["a", "b"], "tags": [1]}, "2 words and 1 tags"),
        ({"tokens": ["a"], "tags": [0]}, {"tokens": [""], "tags": [1]}, "no token to carry its tag"),
    ],
)
def test_a_bad_label_is_named(prepare_records, good, bad, message):
    with pytest.raises(UserError, match=rf"\.jsonl, line 2: .*{message}"):
        prepare_records([good, bad])
