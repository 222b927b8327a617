import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.data import UNSCORED, Batches, Dataset, Validation, open_corpus, prepare
from manyheads.data.order import permute, scramble
from manyheads.data.packing import Packing

properties = settings(max_examples=30, deadline=None, derandomize=True, database=None)
widths = st.integers(20, 150)
EOS = 256


def numbered(count, mark="", stretch=1):
    """Pairs of many lengths, each of which can be told from all others by either side."""
    rng = random.Random(count)
    sizes = [rng.randint(0, 40) for _ in range(count)]
    return [
        (f"{mark}{number}" + "s" * size * stretch, f"{mark}{number}" + "t" * max(0, size + rng.randint(-6, 6)))
        for number, size in enumerate(sizes)
    ]


TRAIN, VALID, OTHER = numbered(300), numbered(60, "v"), numbered(90, "o", stretch=3)


@pytest.fixture(scope="module")
def paths(tmp_path_factory, write_pairs):
    folder = tmp_path_factory.mktemp("pairs")
    valid = write_pairs(folder / "valid.jsonl", VALID)
    for name, pairs in ("main", TRAIN), ("other", OTHER):
        train = write_pairs(folder / f"{name}.jsonl", pairs)
        prepare([train], folder / name, valid=[valid], tokenizer="bytes", shard_tokens=3000, workers=1)
    return str(folder / "main"), str(folder / "other")


def unpack(rows):
    """The pairs of each row as text, after checking how the row is laid out."""
    assert all(array.dtype == np.int64 for array in rows[:5])
    result = []
    for inputs, targets, segments, sources, source_segments in zip(*rows[:5], strict=True):
        assert (inputs[segments == 0] == EOS).all() and (sources[source_segments == 0] == EOS).all()
        assert np.array_equal(segments == 0, targets == UNSCORED) and segments.max() == source_segments.max()
        for ids in segments, source_segments:
            assert ids.tolist() == sorted(ids, key=lambda segment: segment or np.inf)
        result.append([])
        for segment in range(1, segments.max() + 1):
            *source, end = sources[source_segments == segment].tolist()
            start, *target = inputs[segments == segment].tolist()
            assert start == end == EOS and targets[segments == segment].tolist() == [*target, EOS]
            result[-1].append((bytes(source).decode(), bytes(target).decode()))
    return result


def flat(rows):
    return [pair for row in unpack(rows) for pair in row]


def fitting(pairs, seq_len, source_len):
    return [(source, target) for source, target in pairs if len(source) < source_len and len(target) < seq_len]


def epoch_rows(batches, path):
    """With batches of one row."""
    return round(10**9 / batches.progress(10**9)[path]["epochs"])


@properties
@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_a_keyed_shuffle_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, np.full(size, key, np.uint64))) == list(range(size))


def test_a_keyed_shuffle_gives_every_order_about_equally_often():
    orders = permute(np.tile(np.arange(4), 12_000), 4, scramble(np.arange(12_000)).repeat(4)).reshape(-1, 4)
    counts = Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24 and 420 < min(counts.values()) <= max(counts.values()) < 580


@properties
@given(st.dictionaries(st.tuples(st.integers(1, 200), st.integers(1, 200)), st.integers(1, 50)), widths, widths)
def test_packing_places_every_pair_that_fits_once_and_overfills_no_row(table, source_len, seq_len):
    lengths, counts = np.array(sorted(table), int).reshape(-1, 2), np.array([table[k] for k in sorted(table)], int)
    packing, records = Packing(lengths, counts, (source_len, seq_len)), np.repeat(lengths, counts, axis=0)
    pairs = packing.records(np.arange(len(packing)), np.full(len(packing), 7, np.uint64))
    assert sorted(pairs.number) == [n for n, (s, t) in enumerate(records) if s <= source_len and t <= seq_len]
    assert np.array_equal(pairs.lengths, records[pairs.number])
    for row in range(len(packing)):
        source, target = pairs.lengths[pairs.row == row].sum(axis=0)
        assert 0 < source <= source_len and 0 < target <= seq_len


def test_forty_million_pairs_are_packed_from_their_counts():
    rng = np.random.default_rng(0)
    sample = (rng.lognormal(3.2, 0.6, (50_000, 1)) * rng.lognormal(0, 0.2, (50_000, 2))).astype(int) + 2
    lengths, counts = np.unique(sample[sample.max(axis=1) <= 256], axis=0, return_counts=True)
    packing = Packing(lengths, counts * 800, (256, 256))
    assert (counts * 800 @ lengths).sum() > 0.95 * len(packing) * 512
    numbers = packing.records(np.arange(1000), np.zeros(1000, np.uint64)).number
    assert len(set(numbers)) == len(numbers) and np.histogram(numbers, 10, (0, 4e7))[0].min() > len(numbers) / 20


@settings(properties, max_examples=12)
@given(widths, widths, st.integers(0, 5), st.integers(0, 10**9))
def test_each_epoch_has_every_pair_that_fits_once_and_the_rest_are_counted(paths, seq_len, source_len, seed, epoch):
    corpus = open_corpus({paths[0]: 1})
    batches = Batches(corpus, seq_len=seq_len, source_len=source_len, batch=1, seed=seed)
    count, kept = epoch_rows(batches, paths[0]), fitting(TRAIN, seq_len, source_len)
    rows = batches.rows(epoch * count, range(count))
    assert rows.inputs.shape == (count, seq_len) and rows.sources.shape == (count, source_len)
    assert sorted(flat(rows)) == sorted(kept)
    assert corpus.overlong(seq_len, source_len) == {
        "train": (300 - len(kept), 300),
        "valid": (60 - len(fitting(VALID, seq_len, source_len)), 60),
    }


@settings(properties, max_examples=12)
@given(st.integers(1, 24), st.integers(1, 5), st.integers(0, 10**12))
def test_a_batch_of_a_mixture_is_the_same_for_any_number_of_ranks(paths, batch, ranks, step):
    def rows(share):
        return Batches(open_corpus({paths[0]: 2, paths[1]: 1}), seq_len=64, batch=batch, seed=1).rows(step, share)

    parts = [rows(range(batch * rank // ranks, batch * (rank + 1) // ranks)) for rank in range(ranks)]
    whole = unpack(rows(range(batch)))
    assert whole == [row for part in parts for row in unpack(part)]
    assert abs(sum(set(row) <= set(OTHER) for row in whole) - batch / 3) <= 1


def test_the_order_of_pairs_is_pinned_so_that_an_upgrade_cannot_change_a_resumed_run(paths):
    batches = Batches(open_corpus({paths[0]: 1}), seq_len=64, batch=3, seed=0)
    numbers = [[TRAIN.index(pair) for pair in flat(batches.rows(step, range(3)))] for step in (0, 10**6)]
    assert numbers == [[161, 268, 173, 187, 142, 52, 134], [270, 273, 163, 97, 275, 0]]


def test_a_branch_goes_on_with_the_parents_rows_or_with_a_new_epoch_if_rows_change(paths):
    corpus = open_corpus({paths[0]: 1})
    parent = Batches(corpus, seq_len=64, batch=5, seed=0)
    origin = json.loads(json.dumps(parent.position(7)))
    child = Batches(corpus, seq_len=64, batch=4, seed=0, origin=origin)
    assert unpack(child.rows(100, range(4))) == unpack(parent.rows(87, range(4)))
    assert child.position(100) == parent.position(87)
    for change in {"seq_len": 100, "seed": 0}, {"seq_len": 64, "seed": 1}:
        child = Batches(corpus, batch=1, origin=origin, **change)
        count = epoch_rows(child, paths[0])
        assert sorted(flat(child.rows(0, range(count)))) == sorted(TRAIN)
        assert child.progress(count)[paths[0]]["epochs"] == pytest.approx(parent.progress(7)[paths[0]]["epochs"] + 1)


def test_the_source_side_is_as_much_wider_as_sources_are_longer(paths):
    sources, targets = (sum(len(text) + 1 for text in side) for side in zip(*OTHER, strict=True))
    assert open_corpus({paths[0]: 1}).source_len(100) == 100
    assert open_corpus({paths[1]: 1}).source_len(100) == pytest.approx(100 * sources / targets, abs=4)
    assert open_corpus(dict.fromkeys(paths, 1)).source_len(100) == pytest.approx(50 + 50 * sources / targets, abs=5)


@settings(properties, max_examples=12)
@given(widths, widths, st.none() | st.integers(1, 1000))
def test_validation_scores_each_target_once_and_counts_its_bytes(paths, seq_len, source_len, limit):
    validation = Validation(Dataset(paths[0]), seq_len=seq_len, source_len=source_len, limit_tokens=limit)
    count, kept = len(validation), fitting(VALID, seq_len, source_len)
    pairs = flat(validation.rows(range(count // 2))) + flat(validation.rows(range(count // 2, count + 2)))
    assert len(set(pairs)) == len(pairs) and set(pairs) <= set(kept)
    assert validation.tokens < limit + seq_len if limit else len(pairs) == len(kept)
    assert validation.bytes == sum(len(target) for _, target in pairs) == validation.tokens - len(pairs)
    assert unpack(validation.rows(range(count, count + 2))) == [[], []]


def test_what_pairs_cannot_do_is_refused(paths, tmp_path, prepare_all, write_jsonl):
    corpus = open_corpus({paths[0]: 1})
    for action in lambda: corpus.overlong(1, 1), lambda: Batches(corpus, seq_len=1, batch=1, seed=0):
        with pytest.raises(UserError, match=r"no training pair .* data\.seq_len=1 "):
            action()
    with pytest.raises(UserError, match="memory needs running text"):
        Batches(corpus, seq_len=64, batch=1, seed=0, streams=True)
    with pytest.raises(UserError, match=r"holds pairs and .* holds text"):
        open_corpus({paths[0]: 1, str(prepare_all(write_jsonl(tmp_path / "a.jsonl", ["text"]))): 1})


@pytest.mark.slow
def test_multi30k_comes_back_exactly_and_packs_tightly_in_new_company_each_epoch(shared, tmp_path, pairs):
    en, de, val_en, val_de = (shared / f"multi30k/{s}.{side}.gz" for s in ("train", "val") for side in ("en", "de"))
    prepare([], tmp_path, source=en, target=de, valid_source=val_en, valid_target=val_de)
    lines = [gzip.decompress(path.read_bytes()).decode().split("\n")[:-1] for path in (en, de)]
    assert pairs(tmp_path) == list(zip(*lines, strict=True)) and len(lines[0]) == 29_000
    corpus = open_corpus({str(tmp_path): 1})
    for seq_len in 64, 128, 256:
        batches = Batches(corpus, seq_len=seq_len, batch=1, seed=0)
        count = epoch_rows(batches, str(tmp_path))
        rows = batches.rows(0, range(count))
        assert rows.sources.shape == rows.targets.shape
        assert np.mean([rows.segments == 0, rows.source_segments == 0]) < 0.1
    others = batches.rows(count, range(count)), Batches(corpus, seq_len=256, batch=1, seed=1).rows(0, range(count))
    for other in others:
        assert len(set(map(bytes, rows.targets)) & set(map(bytes, other.targets))) < count / 50
