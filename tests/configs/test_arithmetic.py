import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from manyheads.configs import UserError, load_config, preset_names
from manyheads.configs.arithmetic import flops_per_token, parameters
from manyheads.configs.layout import balance, lay_out
from manyheads.configs.memory import device_bytes, fit_layout, rank_memory
from manyheads.model import Batch, Network
from manyheads.parallel.part import build_part

PUBLISHED = {
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "llama-1b": 1_235_814_400,
    "llama-3b": 3_212_749_824,
    "llama-7b": 6_738_415_616,
    "llama-8b": 8_030_261_248,
    "llama-13b": 13_015_864_320,
    "llama-70b": 70_553_706_496,
    "bert": 109_514_298,
    "roberta": 124_697_433,
    "t5": 60_506_624,
    "clip": 151_277_313,
    "mamba": 129_135_360,
    "rwkv": 169_342_464,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_presets_have_the_published_sizes(name):
    model = load_config(name).model
    assert parameters(model) == Network(model).parameter_count() == PUBLISHED[name]


@pytest.mark.parametrize("name", preset_names())
def test_the_arithmetic_counts_every_weight_of_every_preset(name):
    model = load_config(name, ["model.layers=3", "model.vocab_size=300", "model.labels=a,b,c"]).model
    heads = ["labels", "tags", "reward"] * (model.architecture in ("decoder", "encoder") and not model.image_size)
    for headed in model, *(model.model_copy(update={"head": head}) for head in heads):
        assert parameters(headed) == Network(headed).parameter_count()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("window", [None, 5])
def test_flops_are_the_matrix_products_and_the_visible_pairs(tied, window):
    sizes = {"model.width": 32, "model.heads": 4, "model.kv_heads": 2, "model.vocab_size": 128}
    config = load_config("decoder", {**sizes, "model.tie_embeddings": tied, "model.window": window})
    network, tokens = build_part(config, torch.device("cpu"), torch.float32).network, torch.zeros(1, 12, dtype=int)
    with FlopCounterMode(display=False) as counter:
        network(Batch(tokens, tokens)).backward()
    pairs = sum(0 <= query - key < (window or 12) for query in range(12) for key in range(12))
    expected = counter.get_flop_counts()["Global"][torch.ops.aten.mm] + 4 * 12 * 32 * pairs
    assert 12 * flops_per_token(config.model, 12) == pytest.approx(expected)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9), st.integers(1, 5))
def test_no_other_cut_has_a_cheaper_dearest_stage(costs, parts):
    def dearest(starts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([*starts, len(costs)]))

    parts = min(parts, len(costs))
    starts = balance(costs, parts)
    assert starts[0] == 0 and starts == sorted(set(starts)) and len(starts) == parts
    assert dearest(starts) == min(
        dearest([0, *cuts]) for cuts in itertools.combinations(range(1, len(costs)), parts - 1)
    )


def test_a_large_head_takes_the_place_of_blocks():
    config = load_config("decoder", ["model.layers=8", "model.vocab_size=14000", "parallel.pipeline=2"])
    assert lay_out(config, 2, 4).stages == (range(7), range(7, 10))


@given(st.integers(1, 70), st.integers(1, 5), st.integers(1, 9), st.sampled_from(["1f1b", "interleaved"]))
def test_micro_batches_cover_the_batch(batch, data, largest, schedule):
    values = {"train.batch": batch, "parallel.pipeline": 3, "parallel.schedule": schedule, "model.vocab_size": 99}
    layout = lay_out(load_config("decoder", values), 3 * data, largest)
    assert layout.micro_batch <= largest
    assert layout.micro_batch * layout.micro_batches * data >= batch
    assert (layout.schedule == "gpipe") == (schedule == "1f1b" and layout.micro_batches < 3)


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        ("parallel.tensor=8", 8, r"(?s)over parallel.tensor=8; use 1, 2, 3, 4, 6 or 12.*tensor=4 parallel.pipeline=1"),
        ("parallel.tensor=2 parallel.pipeline=2", 6, r"(?s)multiple of 4 ranks, not 6.*tensor=2 parallel.pipeline=3"),
        ("parallel.pipeline=16", 16, r"(?s)model.layers=12 is too few.*pipeline=8"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_that_work(overrides, ranks, message):
    with pytest.raises(UserError, match=message):
        lay_out(load_config("gpt2", overrides.split()), ranks, 1)


def test_the_micro_batch_shrinks_to_fit_the_gpu():
    config = load_config("gpt2-large")
    large, small = (fit_layout(config, 1, 2, gib * 2**30) for gib in (80, 24))
    assert large.micro_batch > small.micro_batch
    assert device_bytes(config, rank_memory(config, small, 0, 2)) < 24 * 2**30
