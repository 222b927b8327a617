import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.data import UNSCORED, Batches, Dataset, Validation, open_corpus, prepare

properties = settings(max_examples=40, deadline=None, derandomize=True, database=None)
sizes = st.sampled_from([1, 7, 64, 1000, 4099])
SOURCE = 100_000  # The second source counts up from here.


def follow(batches, batch, steps, start=0):
    """The targets of each stream, joined over consecutive batches."""
    return np.concatenate([batches.rows(start + step, range(batch)).targets for step in range(steps)], axis=1)


@properties
@given(sizes, st.integers(1, 70), st.integers(1, 9), st.integers(0, 10**12))
def test_each_row_continues_its_row_of_the_batch_before(counting, size, seq_len, batch, step):
    corpus = open_corpus({counting(size, shard_tokens=500): 1})
    batches = Batches(corpus, seq_len=seq_len, batch=batch, seed=0, streams=True)
    now, then = batches.rows(step, range(batch)), batches.rows(step + 1, range(batch))
    assert np.array_equal(then.inputs[:, 0], now.targets[:, -1])
    assert np.array_equal(now.inputs % size + 1, now.targets)
    assert np.array_equal(now.inputs[:, 1:], now.targets[:, :-1])
    assert np.array_equal(batches.rows(step, range(batch - 1, batch)).targets, now.targets[-1:])


@pytest.mark.parametrize(("seq_len", "batch"), [(10, 4), (25, 8), (1000, 1)])
def test_streams_give_each_token_once_an_epoch_from_a_start_that_the_seed_chooses(counting, seq_len, batch):
    corpus, steps = open_corpus({counting(4000): 1}), 4000 // (seq_len * batch)
    one, other = (Batches(corpus, seq_len=seq_len, batch=batch, seed=seed, streams=True) for seed in (0, 1))
    for epoch in 0, 1, 10**6:
        assert sorted(follow(one, batch, steps, epoch * steps).ravel()) == list(range(1, 4001))
    assert follow(one, batch, 1)[0, 0] != follow(other, batch, 1)[0, 0]


def test_the_streams_of_a_mixture_are_shared_by_weight_and_keep_their_source(counting):
    a, b = counting(4000), counting(1000, SOURCE)
    corpus = open_corpus({a: 0.72, b: 0.28})
    batches = Batches(corpus, seq_len=10, batch=7, seed=0, streams=True)
    streams = follow(batches, 7, 150)
    assert sorted(map(set, streams // SOURCE), key=max) == [{0}] * 5 + [{1}] * 2
    assert (np.diff(streams) % 1000 == 1).all()
    assert batches.progress(150) == {a: {"tokens": 7500, "epochs": 1.875}, b: {"tokens": 3000, "epochs": 3.0}}
    with pytest.raises(UserError, match=f"train.batch=1 .* none for {b}"):
        Batches(corpus, seq_len=10, batch=1, seed=0, streams=True)


@properties
@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 9), st.integers(0, 999))
def test_a_branch_continues_each_stream_at_any_length_and_seed(counting, old, new, batch, steps):
    corpus = open_corpus({counting(4099): 0.6, counting(300, SOURCE): 0.4})
    parent = Batches(corpus, seq_len=old, batch=batch, seed=0, streams=True)
    origin = json.loads(json.dumps(parent.position(steps)))
    child = Batches(corpus, seq_len=new, batch=batch, seed=1, streams=True, origin=origin)
    assert np.array_equal(follow(child, batch, old), follow(parent, batch, new, steps))
    assert child.progress(old) == parent.progress(steps + new)


def test_a_branch_may_begin_or_end_streaming_and_keeps_its_count(counting):
    path, origin = counting(4000), None
    for stage, streams in enumerate([False, True, False], 1):
        batches = Batches(open_corpus({path: 1}), seq_len=10, batch=4, seed=0, streams=streams, origin=origin)
        assert len(set(follow(batches, 4, 30).ravel())) == 1200
        assert batches.progress(30)[path]["tokens"] == 1200 * stage
        origin = batches.position(30)


@properties
@given(sizes, st.integers(1, 70), st.integers(1, 9), st.none() | st.integers(1, 5000))
def test_validation_streams_are_the_split_in_order_in_nearly_equal_runs(counting, size, seq_len, streams, limit):
    dataset = Dataset(counting(10, valid=size, shard_tokens=500))
    validation = Validation(dataset, seq_len=seq_len, limit_tokens=limit, streams=streams)
    inputs, targets = validation.rows(range(len(validation)))[:2]
    runs = targets.reshape(-1, streams, seq_len).swapaxes(0, 1).reshape(streams, -1)
    scored = runs != UNSCORED
    assert runs[scored].tolist() == list(range(1, min(size, limit or size) + 1))
    assert np.ptp(scored.sum(axis=1)) <= 1 and (scored[:, :-1] >= scored[:, 1:]).all()
    assert scored[:, -seq_len].any() and validation.tokens == scored.sum()
    assert np.array_equal(inputs[targets != UNSCORED] % size + 1, targets[targets != UNSCORED])


def test_validation_streams_count_the_bytes_that_they_score(tmp_path, write_jsonl, prose):
    documents = prose(50)
    valid = write_jsonl(tmp_path / "valid.jsonl", documents)
    prepare([write_jsonl(tmp_path / "train.jsonl", prose(99))], tmp_path / "out", valid=[valid], workers=1)
    dataset = Dataset(tmp_path / "out")
    limit = sum(len(dataset.tokenizer.encode(text)) + 1 for text in documents[:9])
    assert Validation(dataset, seq_len=32, streams=3).bytes == len("".join(documents).encode())
    assert Validation(dataset, seq_len=32, streams=3, limit_tokens=limit).bytes == len("".join(documents[:9]).encode())
