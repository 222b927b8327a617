import json
import shutil
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.data import UNSCORED, Batches, Validation, open_corpus, prefetch, prepare
from manyheads.data.order import Mixture

properties = settings(max_examples=60, deadline=None, derandomize=True, database=None)
sizes = st.sampled_from([1, 7, 64, 1000, 4099])
SOURCE = 100_000  # Source number n counts up from n * SOURCE.


def draw(batches, batch, steps, start=0):
    """The targets of consecutive batches, in the order of their rows."""
    return np.concatenate([batches.rows(start + step, range(batch)).targets for step in range(steps)])


def shares(batch, ranks):
    return [range(batch * rank // ranks, batch * (rank + 1) // ranks) for rank in range(ranks)]


@properties
@given(sizes, st.integers(1, 70), st.integers(1, 24), st.integers(0, 5))
def test_every_token_is_a_target_once_in_each_epoch(counting, size, seq_len, batch, seed):
    batches = Batches(open_corpus({counting(size, shard_tokens=500): 1}), seq_len=seq_len, batch=batch, seed=seed)
    targets = draw(batches, batch, -(-3 * size // (batch * seq_len))).ravel()
    for epoch in targets[: 3 * size].reshape(3, size):
        assert sorted(epoch) == list(range(1, size + 1))


@properties
@given(sizes, st.integers(1, 70), st.integers(1, 24), st.integers(1, 40), st.integers(0, 10**12))
def test_a_batch_is_the_same_for_any_number_of_ranks(counting, size, seq_len, batch, ranks, step):
    sources = {counting(size, shard_tokens=500): 2, counting(300, SOURCE): 1}

    def rows(share):
        return Batches(open_corpus(sources), seq_len=seq_len, batch=batch, seed=1).rows(step, share)

    whole, parts = rows(range(batch)), [rows(share) for share in shares(batch, ranks)]
    assert whole.inputs.shape == (batch, seq_len) and whole.inputs.dtype == whole.targets.dtype == np.int64
    assert np.array_equal(whole[:2], np.concatenate([part[:2] for part in parts], axis=1))


@properties
@given(sizes, st.integers(1, 70), st.integers(0, 1000))
def test_each_input_is_the_token_before_its_target(counting, size, seq_len, step):
    batches = Batches(open_corpus({counting(size, shard_tokens=500): 1}), seq_len=seq_len, batch=8, seed=0)
    inputs, targets = batches.rows(step, range(8))[:2]
    assert np.array_equal(inputs % size + 1, targets)


def test_rows_are_unbroken_text_except_where_an_epoch_ends(counting):
    targets = draw(Batches(open_corpus({counting(4099): 1}), seq_len=50, batch=41, seed=0), 41, 6)
    broken = ((np.diff(targets) % 4099) != 1).any(axis=1)
    assert np.flatnonzero(broken).tolist() == [4099 // 50, 2 * 4099 // 50, 3 * 4099 // 50]


def test_the_order_changes_with_the_epoch_and_the_seed(counting):
    corpus = open_corpus({counting(64_000): 1})
    first, other = (draw(Batches(corpus, seq_len=64, batch=100, seed=seed), 100, 20)[:, 0] for seed in (0, 1))
    for a, b in (first[:1000], first[1000:]), (first[:1000], other[:1000]):
        assert (a // 64 == b // 64).mean() < 0.02


def test_the_order_is_pinned_so_that_an_upgrade_cannot_change_a_resumed_run(counting):
    batches = Batches(open_corpus({counting(64_000): 1}), seq_len=64, batch=4, seed=0)
    assert [batches.rows(step, range(4)).targets[:, 0].tolist() for step in (0, 10**6)] == [
        [18786, 27042, 16738, 20834],
        [24451, 43011, 55427, 14083],
    ]


def test_a_corpus_sorted_by_source_is_mixed_within_every_batch(tmp_path, write_jsonl):
    documents = [letter * 999 for letter in "abcd" for _ in range(250)]
    prepare([write_jsonl(tmp_path / "sorted.jsonl", documents)], tmp_path / "out", tokenizer="bytes", workers=1)
    batches = Batches(open_corpus({str(tmp_path / "out"): 1}), seq_len=128, batch=64, seed=0)
    for step in range(200):
        counts = np.bincount(batches.rows(step, range(64)).targets.ravel(), minlength=256)[97:101]
        assert 0.05 < counts.min() / counts.sum() <= counts.max() / counts.sum() < 0.5


@properties
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8), st.integers(0, 10**15))
def test_a_mixture_keeps_exact_proportions_after_any_number_of_rows(weights, rows):
    mixture = Mixture(weights)
    counts = mixture.counts(rows)
    assert sum(counts) == rows
    for count, weight in zip(counts, weights, strict=True):
        assert abs(count - Fraction(rows * weight, sum(weights))) <= Fraction((len(weights) - 1).bit_length(), 2)
    source, before = mixture.locate(rows)
    assert before == counts[source]
    assert mixture.counts(rows + 1) == [count + (n == source) for n, count in enumerate(counts)]


def test_mixed_sources_each_run_through_their_own_epochs_and_report_them(counting):
    a, b, c = counting(4000), counting(1000, SOURCE), counting(500, 2 * SOURCE)
    batches = Batches(open_corpus({a: 0.5, b: 0.25, c: 0.25}), seq_len=10, batch=8, seed=0)
    targets = draw(batches, 8, 100).ravel()
    expected = [*range(1, 4001), *[*range(SOURCE, SOURCE + 1000)] * 2, *[*range(2 * SOURCE, 2 * SOURCE + 500)] * 4]
    assert sorted(targets) == sorted(expected)
    assert batches.progress(100) == {
        a: {"tokens": 4000, "epochs": 1.0},
        b: {"tokens": 2000, "epochs": 2.0},
        c: {"tokens": 2000, "epochs": 4.0},
    }


def test_a_mix_is_the_same_however_it_is_written_and_wherever_it_is_kept(counting, tmp_path):
    a, b = counting(4000), counting(1000, SOURCE)
    moved = str(shutil.copytree(a, tmp_path / "moved"))
    one, other = open_corpus({a: 0.7, b: 0.3}), open_corpus({b: 3, moved: 7})
    assert json.dumps(one.identity) == json.dumps(other.identity)
    assert one.identity != open_corpus({a: 0.3, b: 0.7}).identity
    assert [dataset.path for dataset in other.datasets] == [b, moved]
    assert np.array_equal(*(draw(Batches(c, seq_len=9, batch=5, seed=3), 5, 20) for c in (one, other)))


def test_impossible_mixes_are_refused(counting, tmp_path):
    a = counting(4000)
    with pytest.raises(UserError, match=f"different tokenizers.*--tokenizer {a}"):
        open_corpus({a: 1, counting(1000, vocab_size=5000): 1})
    with pytest.raises(UserError, match="same dataset"):
        open_corpus({a: 1, str(shutil.copytree(a, tmp_path / "copy")): 1})
    with pytest.raises(UserError, match="weight -1"):
        open_corpus({a: -1})


def branch(parent, steps, corpus, **shape):
    return Batches(corpus, origin=json.loads(json.dumps(parent.position(steps))), **shape)


@properties
@given(sizes, st.integers(1, 70), st.integers(1, 9), st.integers(1, 9), st.integers(0, 300))
def test_a_branch_goes_on_with_the_parents_rows_even_at_another_batch(counting, size, seq_len, old, new, steps):
    corpus = open_corpus({counting(size): 0.37, counting(300, SOURCE): 0.41, counting(900, 2 * SOURCE): 0.22})
    parent = Batches(corpus, seq_len=seq_len, batch=old, seed=0)
    child = branch(parent, steps, corpus, seq_len=seq_len, batch=new, seed=0)
    assert np.array_equal(draw(child, new, 3 * old), draw(parent, old, 3 * new, steps))
    assert child.position(3 * old) == parent.position(steps + 3 * new)


def test_a_branch_with_another_mix_continues_each_source_and_remembers_those_it_drops(counting):
    a, b, c = counting(4000), counting(1000, SOURCE), counting(500, 2 * SOURCE)
    shape = {"seq_len": 10, "batch": 4, "seed": 0}
    first = Batches(open_corpus({a: 1, b: 1}), **shape)
    second = branch(first, 13, open_corpus({a: 3, c: 1}), **shape)
    third = branch(second, 7, open_corpus({a: 1, b: 3}), **shape)
    rows = np.concatenate([draw(first, 4, 13), draw(second, 4, 7), draw(third, 4, 50)])
    for number, (path, count) in enumerate([(a, 26 + 21 + 50), (b, 26 + 150), (c, 7)]):
        alone = Batches(open_corpus({path: 1}), **shape | {"batch": count}).rows(0, range(count)).targets
        assert np.array_equal(rows[rows[:, 0] // SOURCE == number], alone)
    assert third.progress(50)[b] == {"tokens": 1760, "epochs": 1.76}


@properties
@given(st.lists(st.tuples(st.integers(4, 90), st.integers(0, 1), st.integers(0, 60)), min_size=2, max_size=4))
def test_branches_with_other_lengths_and_seeds_repeat_nothing_within_the_epoch(counting, stages):
    size = 30_011
    corpus = open_corpus({counting(size): 1})
    origin = Batches(corpus, seq_len=53, batch=1, seed=0).position(size // 53 + 1)  # Just into the next epoch.
    seen = []
    for number, (seq_len, seed, rows) in enumerate(stages):
        batches = Batches(corpus, seq_len=seq_len, batch=1, seed=seed, origin=origin)
        [cursor] = batches.position(0)["sources"].values()
        left = (size - cursor["offset"]) // seq_len if cursor["epoch"] == 1 else 0
        rows = left if number == len(stages) - 1 else min(rows, left)
        seen += batches.rows(0, range(rows)).targets.ravel().tolist()
        origin = batches.position(rows)
    assert len(seen) == len(set(seen))


def test_a_branch_to_longer_sequences_passes_over_little(counting):
    corpus = open_corpus({counting(4_000_000): 1})
    child = branch(Batches(corpus, seq_len=64, batch=32, seed=0), 500, corpus, seq_len=128, batch=8, seed=0)
    [cursor] = child.position(0)["sources"].values()
    assert cursor["tokens"] == 500 * 32 * 64
    assert 0 < cursor["offset"] - cursor["tokens"] < 0.05 * 4_000_000


@properties
@given(sizes, st.integers(1, 70), st.integers(1, 9), st.none() | st.integers(1, 5000))
def test_validation_scores_each_token_once(counting, size, seq_len, ranks, limit):
    [dataset] = open_corpus({counting(10, valid=size, shard_tokens=500): 1}).datasets
    validation = Validation(dataset, seq_len=seq_len, limit_tokens=limit)
    inputs, targets = np.concatenate([validation.rows(s)[:2] for s in shares(len(validation) + 2, ranks)], axis=1)
    scored = targets[targets != UNSCORED]
    assert len(scored) == len(set(scored)) == min(size, limit or size)
    assert np.array_equal(inputs[targets != UNSCORED] % size + 1, scored)
    assert (targets[len(validation) - 1] != UNSCORED).any() and (targets[len(validation) :] == UNSCORED).all()
    assert validation.bytes is None


def test_validation_starts_after_eos_and_counts_the_bytes_that_it_scores(tmp_path, write_jsonl, prose):
    documents = prose(50)
    path = write_jsonl(tmp_path / "valid.jsonl", documents)
    prepare([write_jsonl(tmp_path / "train.jsonl", prose(99))], tmp_path / "out", valid=[path], workers=1)
    corpus = open_corpus({str(tmp_path / "out"): 1})
    whole = Validation(corpus.datasets[0], seq_len=32)
    assert whole.rows(range(1)).inputs[0, 0] == corpus.eos_id
    assert whole.bytes == len("".join(documents).encode())
    part = Validation(corpus.datasets[0], seq_len=32, limit_tokens=320)
    decoded = [corpus.tokenizer.decode(row) for row in part.rows(range(10)).targets]
    assert part.bytes == len("".join(decoded).encode())
    assert decoded[-1] in "".join(documents[40:])


def test_a_dataset_without_validation_has_no_rows(counting):
    validation = Validation(open_corpus({counting(10): 1}).datasets[0], seq_len=8)
    assert len(validation) == 0
    assert validation.rows(range(0)).inputs.shape == (0, 8)


def test_prefetch_gives_items_in_order_and_fails_at_the_item_that_failed():
    got = []
    with pytest.raises(ZeroDivisionError), prefetch(lambda i: 12 // (5 - i), range(2, 9)) as items:
        for item in items:
            got.append(item)
    assert got == [4, 6, 12]


def test_prefetch_runs_only_its_depth_ahead_and_stops_when_left():
    fetched, threads = [], threading.active_count()
    with prefetch(fetched.append, range(10**12), depth=3) as items:
        next(items)
        while len(fetched) < 4:
            time.sleep(0.001)
    assert fetched == [0, 1, 2, 3]
    assert threading.active_count() == threads
