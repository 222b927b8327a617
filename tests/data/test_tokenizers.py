import io
import json
import lzma

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.data import describe, load_tokenizer, open_corpus, prepare, prepare_tokenizer, survey
from manyheads.data.subwords import SentencePiece

properties = settings(max_examples=150, deadline=None, derandomize=True, database=None)
tricky = st.sampled_from([" ", "  ", "\n", "\r\n", "\t", "▁", "the", "e", "t", "n't", ",", "1", "é", "天", "</s>"])
any_text = st.lists(tricky | st.text(max_size=3), max_size=25).map("".join)

# Ways in which other people train their models.
OTHER_MODELS = {
    "bpe": {"model_type": "bpe"},
    "llama": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    },
    "phrases": {"model_type": "bpe", "split_by_whitespace": False, "user_defined_symbols": ["n't", "e,"]},
    "suffix": {"model_type": "bpe", "treat_whitespace_as_suffix": True},
    "unigram": {"model_type": "unigram"},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, prose, awkward, write_jsonl):
    folder = tmp_path_factory.mktemp("trained")
    source = write_jsonl(folder / "in.jsonl", prose(200) + awkward)
    return prepare_tokenizer([source], folder / "out", vocab_size=900, workers=1)


@pytest.fixture(scope="module", params=OTHER_MODELS)
def other_model(request, prose):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(prose(100)),
        model_writer=model,
        vocab_size=500,
        hard_vocab_limit=False,
        minloglevel=2,
        **OTHER_MODELS[request.param],
    )
    return SentencePiece(model.getvalue()), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def unpack(tokenizer, documents):
    packs = tokenizer.pack([text.encode() for text in documents])
    return [np.frombuffer(packed, tokenizer.dtype).tolist() for packed in packs]


@properties
@given(st.lists(any_text, max_size=4))
def test_a_trained_model_is_lossless_and_encodes_alike_in_bulk(trained, documents):
    library = sentencepiece.SentencePieceProcessor(model_proto=trained.files()["tokenizer.model"])
    for text, ids in zip(documents, unpack(trained, documents), strict=True):
        assert ids == trained.encode(text)
        assert trained.decode(ids) == library.Decode(ids) == text
        assert trained.eos_id not in ids
        assert trained.count_bytes(ids) == len(text.encode())
        assert "▁" in text or ids == library.Encode(text)


@properties
@given(st.lists(any_text, max_size=4))
def test_a_given_model_gives_the_ids_of_encoding_each_document_whole(other_model, documents):
    ours, library = other_model
    assert unpack(ours, documents) == [library.Encode(text) for text in documents]


def test_a_document_that_is_cut_up_for_the_workers_gets_the_ids_of_the_whole(
    other_model, prose, tmp_path, prepare_all, tokens, monkeypatch
):
    monkeypatch.setattr("manyheads.data.pieces.LONGEST_WHOLE", 2000)
    monkeypatch.setattr("manyheads.data.pieces.CHUNK", 500)
    (ours, library), text = other_model, "\n".join(prose(40))
    (tmp_path / "book.txt").write_text(text)
    (tmp_path / "given.model").write_bytes(ours.files()["tokenizer.model"])
    out = prepare_all(tmp_path / "book.txt", tokenizer=tmp_path / "given.model")
    assert tokens(out) == [*library.Encode(text), ours.eos_id]


@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_every_document_comes_back_exactly(tokenizer, awkward, tmp_path, write_jsonl, prepare_all, texts):
    out = prepare_all(write_jsonl(tmp_path / "in.jsonl", awkward), tokenizer=tokenizer)
    assert texts(out) == awkward
    assert describe(out)["bytes"] == len("".join(awkward).encode())


def test_a_tokenizer_travels_as_its_files(trained, tmp_path):
    for name, content in trained.files().items():
        (tmp_path / name).write_bytes(content)
    loaded = load_tokenizer(tmp_path)
    assert (loaded.fingerprint, loaded.vocab_size, loaded.eos_id) == (trained.fingerprint, 900, trained.eos_id)
    assert loaded.decode([*loaded.encode("so"), loaded.eos_id, 900]) == "so"


@pytest.mark.parametrize("text", ["a", "\n", "▁", "".join(map(chr, range(0x4E00, 0x6000)))])
def test_tiny_corpora_and_large_alphabets_train_without_a_crash(text, tmp_path, prepare_all, texts):
    (tmp_path / "in.txt").write_text(text)
    out = prepare_all(tmp_path / "in.txt", tokenizer=None)
    assert texts(out) == [text]
    assert describe(out)["vocab_size"] <= 512


def test_one_tokenizer_is_trained_on_a_sample_of_all_sources(tmp_path, write_jsonl, prepare_all, monkeypatch):
    monkeypatch.setattr(survey, "SURVEY", 3 * 2**20)
    words = ["alphabetical", "Донской", "zebrafish"]
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", [f" {word}" * 500] * 400) for n, word in enumerate(words)]
    shared = prepare_tokenizer(sources, tmp_path / "tokenizer", workers=2)
    assert [len(shared.encode(f" {word}")) for word in words] == [1, 1, 1]
    mix = {str(prepare_all(source, tokenizer=tmp_path / "tokenizer")): 1 for source in sources[:2]}
    assert open_corpus(mix).tokenizer_fingerprint == shared.fingerprint


def test_whole_words_keep_line_ends_and_may_number_more_than_65535(tmp_path, prepare_all, texts, tokens):
    text = " ".join(f"w{number}" for number in range(70_000)) + "\nw5 <unk> w5\n"
    (tmp_path / "in.txt").write_text(text)
    out = prepare_all(tmp_path / "in.txt", tokenizer="words")
    assert texts(out) == [text]
    assert max(tokens(out)) + 1 == describe(out)["vocab_size"] == 70_003
    capped = load_tokenizer(prepare_all(tmp_path / "in.txt", tokenizer="words", vocab_size=4))
    assert capped.decode(capped.encode("w5  w6\r\n")) == "w5 <unk>\n"


@pytest.mark.slow
def test_wikitext_has_its_published_counts_and_its_commonest_words_first(shared, tmp_path, tokens):
    source = shared / "wikitext-2"
    result = prepare([source / "train.txt.xz"], tmp_path, valid=[source / "valid.txt.xz"], tokenizer="words")
    # Ours has one more token, and one more type: the eos that ends the file.
    assert (result["tokens"], result["valid_tokens"], result["vocab_size"]) == (2_088_629, 217_647, 33_279)
    counts = np.bincount(tokens(tmp_path))
    assert counts[1] == lzma.decompress((source / "train.txt.xz").read_bytes()).split().count(b"<unk>")
    assert (np.diff(counts[2:]) <= 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eos"),
    [
        ("openai-community/gpt2", "<|endoftext|>"),
        ("google-t5/t5-small", "</s>"),
        ("google-bert/bert-base-uncased", "[SEP]"),
    ],
)
def test_hugging_face_tokenizers_give_their_own_ids(
    name, eos, tmp_path, prose, awkward, write_jsonl, prepare_all, tokens, texts
):
    documents = [text for text in prose(30) + awkward if "</s>" not in text]
    out = prepare_all(write_jsonl(tmp_path / "in.jsonl", documents), tokenizer=name)
    library, ours = tokenizers.Tokenizer.from_pretrained(name), load_tokenizer(out)
    ends = [library.token_to_id(eos)]
    assert tokens(out) == [n for d in documents for n in library.encode(d, add_special_tokens=False).ids + ends]
    assert ours.eos_id not in ours.encode(f"a {eos} b")
    assert ours.fingerprint == open_corpus({str(out): 1}).tokenizer_fingerprint
    assert "gpt2" not in name or texts(out) == documents


def test_a_hugging_face_folder_names_its_own_eos_and_may_be_large(tmp_path, write_jsonl, prepare_all, tokens):
    words = {f"w{number}": number for number in range(70_000)} | {"<stop>": 70_000}
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.enable_truncation(2)
    library.save(str(tmp_path / "tokenizer.json"))
    source = write_jsonl(tmp_path / "in.jsonl", ["w69999 w7 w66000"])
    with pytest.raises(UserError, match="set eos_token"):
        prepare_all(source, tokenizer=tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    for given_as in tmp_path, tmp_path / "tokenizer.json":
        assert tokens(prepare_all(source, tokenizer=given_as)) == [69_999, 7, 66_000, 70_000]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "missing.model"}, "does not exist"),
        ({"tokenizer": __file__}, "not a SentencePiece model"),
        ({"tokenizer": "bytes", "vocab_size": 1000}, "has 257 tokens"),
        ({"tokenizer": None, "vocab_size": 100}, "too small"),
    ],
)
def test_an_impossible_tokenizer_is_refused(options, message, tmp_path, write_jsonl, prepare_all):
    with pytest.raises(UserError, match=message):
        prepare_all(write_jsonl(tmp_path / "in.jsonl", ["text"]), **options)


def test_a_vocabulary_larger_than_the_text_can_fill_is_cut_down_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("hello world")
    assert prepare_tokenizer([tmp_path / "a.txt"], tmp_path / "out", vocab_size=10**10, workers=1).vocab_size < 300
    assert "enough for only" in caplog.text
