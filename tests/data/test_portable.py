"""Exported tokenizers give our ids in `transformers`."""

import argparse
import io
import json
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from oracle import TEXTS, their_tokenizer

from manyheads.configs import UserError
from manyheads.data import load_tokenizer
from manyheads.data.fragments import count_fragments
from manyheads.data.portable import portable_files
from manyheads.data.subwords import SentencePiece, train_sentencepiece, training_cuts
from manyheads.data.tokenizer import Bytes, Words

pytestmark = pytest.mark.slow

CODE = Path(argparse.__file__).read_text()
UNSEEN = Path(json.decoder.__file__).read_text()
LIKE_LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def foreign(**options):
    model = io.BytesIO()
    lines = iter(CODE.splitlines()[:600])
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=lines, model_writer=model, vocab_size=500, minloglevel=2, num_threads=1, **options
    )
    return SentencePiece(model.getvalue())


MAKERS = {
    "bytes": Bytes,
    "words": lambda: Words(list(dict.fromkeys(Words.split(CODE + " </s> Déjà 🙂")))),
    "ours": lambda: train_sentencepiece(count_fragments([(CODE + "éà" * 9).encode()], training_cuts()), 1500),
    "like llama": lambda: foreign(**LIKE_LLAMA, byte_fallback=True, allow_whitespace_only_pieces=True),
    "with unknowns": lambda: foreign(**LIKE_LLAMA),
}


@pytest.fixture(scope="module", params=MAKERS)
def exported(request, tmp_path_factory):
    ours, folder = MAKERS[request.param](), tmp_path_factory.mktemp("tokenizer")
    for name, content in portable_files(ours, [ours.eos_id], 64).items():
        (folder / name).write_bytes(content)
    return ours, their_tokenizer(folder), folder


def test_ids_and_text_are_the_same(exported):
    ours, theirs, folder = exported
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eos_id)
    for text in *TEXTS, UNSEEN:
        ids = ours.encode(text)
        assert theirs(text).input_ids == [ours.eos_id, *ids]
        assert load_tokenizer(folder).encode(text) == load_tokenizer(folder).encode_prompt(text) == ids
        if "⁇" not in ours.decode(ids):
            assert theirs.decode(ids) == ours.decode(ids)


@given(st.lists(st.sampled_from([" ", "  ", "\n", "=", "-", "e", "s", "▁", "</s>", "<unk>", "self"]) | st.text()))
def test_ids_are_the_same_on_any_text(exported, parts):
    ours, theirs, _ = exported
    assert theirs("".join(parts), add_special_tokens=False).input_ids == ours.encode("".join(parts))


def test_an_exported_tokenizer_is_recognised_as_the_same(exported):
    ours, _, folder = exported
    assert load_tokenizer(folder).pieces() == ours.pieces()
    assert load_tokenizer(folder).prefix == [ours.eos_id]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model_type": "unigram"}, "model_type other than bpe"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalization_rule_name=nmt_nfkc"),
        ({"user_defined_symbols": ["<sep>"]}, "user_defined_symbols"),
    ],
)
def test_a_tokenizer_that_would_change_is_refused_by_name(options, named):
    with pytest.raises(UserError, match=named):
        portable_files(foreign(**LIKE_LLAMA | options), [], 64)
