"""Text with the noise of BERT, T5 and BART. The tokens count up, so each tells where it came from."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import their_tokenizer

from manyheads.configs import UserError
from manyheads.configs.spans import spans_for
from manyheads.data import UNSCORED, Batches, Dataset, Form, Validation, load_tokenizer, open_corpus, prepare
from manyheads.data.portable import portable_files
from manyheads.data.tokenizer import Bytes

EOS, FIRST, START, VOCAB = 0, 60_001, 60_002, 65_000
properties = settings(max_examples=25)
rates = st.sampled_from([0.01, 0.15, 0.3, 0.5, 0.9])


@pytest.fixture(scope="module")
def corpus(counting):
    return open_corpus({counting(50_000, valid=301, vocab_size=VOCAB): 1})


def used(rows, name):
    """Each row of a field, without padding."""
    segments = rows.source_segments if name == "sources" else rows.segments
    array = getattr(rows, name)
    return [row.tolist() if segments is None else row[segments[n] == 1].tolist() for n, row in enumerate(array)]


def restored(rows, noise):
    """The text of each row that has any, put together from the noised sides."""
    texts = []
    for number, (inputs, targets) in enumerate(zip(used(rows, "inputs"), used(rows, "targets"), strict=True)):
        if all(target == UNSCORED for target in targets):
            continue
        if noise == "masks":
            assert (inputs[0], targets[0]) == (FIRST, UNSCORED)
            texts.append([i if t == UNSCORED else t for i, t in zip(inputs, targets, strict=True)][1:])
            continue
        source = used(rows, "sources")[number]
        assert inputs == [START, *targets[:-1]] and targets[-1] == source[-1] == EOS
        if noise == "spans":
            hidden = {}
            for token in targets[:-1]:
                hidden.setdefault(token, []) if token >= VOCAB else hidden[max(hidden)].append(token)
            assert [t for t in source if t >= VOCAB] == [*hidden] == [*range(VOCAB, VOCAB + len(hidden))]
            assert all(hidden.values())
            texts.append([token for kept in source[:-1] for token in hidden.get(kept, [kept])])
        else:
            assert source[0] == targets[0] == FIRST
            places = [None if token == VOCAB else targets.index(token) for token in source]
            assert all(None in pair or pair[1] == pair[0] + 1 for pair in zip(places, places[1:], strict=False))  # noqa: RUF007
            texts.append(targets[1:-1])
    return texts


@properties
@given(st.sampled_from(["masks", "spans", "infilling"]), st.integers(4, 90), rates)
def test_validation_has_every_token_once_under_noise_that_never_changes(corpus, noise, seq_len, rate):
    valid = Validation(corpus.datasets[0], seq_len=seq_len, form=Form((FIRST,), START, noise, rate))
    rows, last = valid.rows(range(len(valid) + 1)), valid.rows(range(len(valid) - 1, len(valid)))
    assert [token for text in restored(rows, noise) for token in text] == list(range(1, 302))
    assert all(b is None if a is None else np.array_equal(a[-2:-1], b) for a, b in zip(rows, last, strict=True))
    assert (valid.tokens, valid.bytes) == ((rows.targets != UNSCORED).sum(), None)


@properties
@given(st.integers(4, 90), rates, st.integers(0, 50))
def test_training_rows_have_the_exact_amount_of_noise(corpus, seq_len, rate, step):
    def rows(noise, share=range(4)):
        return Batches(corpus, seq_len=seq_len, batch=4, seed=1, form=Form((FIRST,), START, noise, rate)).rows(
            step, share
        )

    masks, spans, filled, lengths = rows("masks"), rows("spans"), rows("infilling"), spans_for(seq_len, rate)
    assert masks.segments is spans.segments is spans.source_segments is None
    assert ((masks.targets != UNSCORED).sum(axis=1) == max(1, round(rate * (seq_len - 1)))).all()
    assert (spans.sources.shape, spans.targets.shape) == ((4, seq_len), (4, lengths.target))
    assert [len(text) for text in restored(spans, "spans")] == [lengths.text] * 4
    kept = [sum(token != VOCAB for token in source) - 2 for source in used(filled, "sources")]
    assert kept == [seq_len - 2 - max(1, round(rate * (seq_len - 2)))] * 4 and restored(filled, "infilling")
    assert np.array_equal(rows("spans", range(3, 4)).sources, spans.sources[3:]) and not len(
        rows("spans", range(0)).inputs
    )


def test_the_noise_has_the_distributions_of_its_papers(corpus):
    def rows(noise, seq_len):
        return Batches(corpus, seq_len=seq_len, batch=400, seed=0, form=Form((FIRST,), START, noise, 0.3)).rows(
            0, range(400)
        )

    masks = rows("masks", 101)
    chosen = masks.targets != UNSCORED
    assert (masks.inputs[chosen] == VOCAB).mean() == pytest.approx(0.8, abs=0.015)
    assert (masks.inputs == masks.targets)[chosen].mean() == pytest.approx(0.1, abs=0.01)
    assert chosen[:, 1:].mean(axis=0) == pytest.approx(0.3, abs=0.09)
    lengths = Counter()
    for source in used(rows("infilling", 120), "sources"):
        lengths.update(
            [source[at + 1] - source[at - 1] - 1 for at in range(2, len(source) - 2) if source[at] == VOCAB][:5]
        )
    poisson = [0.050, 0.149, 0.224, 0.224, 0.168, 0.101]
    assert [lengths[k] / lengths.total() for k in range(6)] == pytest.approx(poisson, abs=0.025)


def test_the_noise_is_pinned_so_that_an_upgrade_cannot_change_a_resumed_run(corpus):
    forms = [Form(noise=noise, noise_rate=0.3) for noise in ("masks", "spans", "infilling")]
    rows = [Batches(corpus, seq_len=16, batch=1, seed=0, form=form).rows(7, range(1)) for form in forms]
    assert [np.flatnonzero((r.inputs if r.sources is None else r.sources) >= VOCAB).tolist() for r in rows] == [
        [0, 11, 13],
        [10, 14],
        [2, 6],
    ]


def test_eos_is_never_masked_and_impossible_noise_is_refused(corpus, prepare_records, epoch):
    rows = epoch(prepare_records([{"text": "ab"}] * 50), 30, Form(noise="masks", noise_rate=0.5))
    assert ((rows.targets != UNSCORED).sum(axis=1) == 10).all() and 256 not in rows.targets
    assert [corpus.model_vocabulary(Form(noise=n)) - VOCAB for n in (None, "masks", "spans")] == [0, 1, 100]
    with pytest.raises(UserError, match="spans a row, but the tokenizer has 100 sentinels"):
        corpus.overlong(2048, form=Form(noise="spans"))
    with pytest.raises(UserError, match="holds pairs, but denoising needs running text"):
        epoch(prepare_records([{"source": "a", "target": "b"}]), 8, Form(noise="masks"))


def test_pairs_take_a_prefix_on_both_sides_and_their_own_start(tmp_path, write_pairs, epoch, segments):
    prepare(
        [write_pairs(tmp_path / "a.jsonl", [("ab", "c"), ("d", "ef")])], tmp_path / "out", tokenizer="bytes", workers=1
    )
    rows = epoch(tmp_path / "out", 8, Form((1,), start_id=2))
    assert sorted(segments(rows)) == [([2, 1, *b"c"], [1, *b"c", 256]), ([2, 1, *b"ef"], [1, *b"ef", 256])]
    sources = segments(
        rows._replace(inputs=rows.sources, targets=rows.sources * 0 + UNSCORED, segments=rows.source_segments)
    )
    assert sorted(ids for ids, _ in sources) == [[1, *b"ab", 256], [1, *b"d", 256]]
    assert Dataset(tmp_path / "out").tokens == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "prefix", "spelled", "ids"),
    [("masks", [256], "<mask>", [257]), ("spans", [], "<extra_id_0> <extra_id_99>", [257, 356])],
)
def test_an_exported_tokenizer_has_the_tokens_of_the_noise(tmp_path, noise, prefix, spelled, ids):
    for name, content in portable_files(Bytes(), prefix, 64, noise=noise, suffix=True).items():
        (tmp_path / name).write_bytes(content)
    theirs, again = their_tokenizer(tmp_path), load_tokenizer(tmp_path)
    assert theirs(f"a {spelled} b").input_ids == [*prefix, *b"a", *ids, *b" b", 256]
    assert (theirs.mask_token_id == again.mask_id == 257) if noise == "masks" else again.sentinels == Bytes().sentinels
