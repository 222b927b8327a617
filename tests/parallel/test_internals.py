"""What equal losses alone would not show."""

import itertools

import probes
import pytest
from support import assert_same_run, on_ranks, tiny, train_all

pytestmark = pytest.mark.slow


def test_the_layout_tests_notice_a_lost_tied_gradient_and_a_weight_counted_twice(dataset, tmp_path):
    tied = "model.tie_embeddings=true"
    train_all(1, [tiny(dataset, tmp_path / "one", tied)])
    faulty = {name: tiny(dataset, tmp_path / name, tied, f"parallel.{name}=2") for name in ("pipeline", "tensor")}
    on_ranks(2, probes.train_with_faults, *(config.to_dict() for config in faulty.values()))
    for name in faulty:
        with pytest.raises(AssertionError, match="loss|grad_norm"):  # noqa: RUF043
            assert_same_run(tmp_path / name, tmp_path / "one")


def test_replicated_and_tied_weights_stay_equal_while_slices_and_dropout_differ(dataset, tmp_path):
    keys = "parallel.tensor=2 parallel.pipeline=2 model.tie_embeddings=true model.dropout=0.2 model.kv_heads=1"
    ranks = on_ranks(
        4, probes.weights_after_three_steps, tiny(dataset, tmp_path, *keys.split(), "train.precision=bf16").to_dict()
    )
    assert len({draw for _, draw, _ in ranks}) == 4
    assert all("embedding.tokens.weight" in weights for _, _, weights in ranks)
    for (first, _, ours), (second, _, theirs) in itertools.combinations(ranks, 2):
        for name in ours.keys() & theirs.keys():
            assert (ours[name] == theirs[name]) == (ours[name][0] is None or first == second), name


def test_bf16_gradients_accumulate_and_travel_in_fp32(dataset, tmp_path):
    layouts = "parallel.zero=1", "parallel.zero=2", "parallel.zero=3", "parallel.pipeline=2"
    layouts += tuple(f"{layout} parallel.offload=true" for layout in layouts)
    keys = "train.precision=bf16", "train.batch=64", "train.micro_batch=1"
    configs = [tiny(dataset, tmp_path, *keys, *layout.split()).to_dict() for layout in layouts]
    errors = dict(zip(layouts, on_ranks(2, probes.accumulated_gradient_errors, configs), strict=True))
    # Here DeepSpeed rounds each micro-batch's gradient to bf16 before adding it. Sums in bf16 are off by 4e-4.
    assert errors.pop("parallel.zero=2 parallel.offload=true") < 1e-4
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=1e-6)


def test_compiled_blocks_have_no_graph_breaks_and_give_the_same_run(dataset, tmp_path):
    layouts = "parallel.tensor=2 parallel.zero=3 train.recompute=selective", "parallel.pipeline=2 train.recompute=full"
    keys = "model.kv_heads=1", "model.bias=true", "model.layers=4", "train.micro_batch=4"
    train_all(1, [tiny(dataset, tmp_path / "eager", *keys)])
    configs = [tiny(dataset, tmp_path / layout, *keys, "train.compile=true", *layout.split()) for layout in layouts]
    counts = on_ranks(2, probes.graph_breaks_of_each, [config.to_dict() for config in configs])
    # One graph for all blocks, and on the rank that has it, one for the loss.
    assert counts == [{"breaks": [], "graphs": 2}, {"breaks": [], "graphs": 1}]
    for layout in layouts:
        assert_same_run(tmp_path / layout, tmp_path / "eager")


def test_all_gathers_that_end_together_leave_the_heap_whole():
    assert on_ranks(1, probes.all_gathers_in_a_backlog) == [1.0]


def test_memory_per_rank_follows_the_arithmetic(dataset, tmp_path):
    shape = (
        "model.layers=8 model.width=128 model.ffn_width=384 model.vocab_size=1000 data.seq_len=4 train.precision=bf16"
    )
    layouts = [
        "parallel.zero=1",
        "parallel.zero=2 optim.name=adamw",
        "parallel.zero=3",
        "parallel.tensor=4 model.kv_heads=1",
        "parallel.tensor=2 parallel.zero=3 optim.name=adamw",
        "parallel.pipeline=2 train.precision=fp32",
        "parallel.tensor=2 parallel.pipeline=2 model.tie_embeddings=true",
    ]
    configs = [tiny(dataset, tmp_path, *shape.split(), *layout.split()).to_dict() for layout in layouts]
    one_layer = 4 * (4 * 128 * 128 + 3 * 128 * 384)
    for layout, ranks in zip(layouts, on_ranks(4, probes.memory_of_each, configs), strict=True):
        for stage in {rank["stage"] for rank in ranks}:
            fullest = max((rank for rank in ranks if rank["stage"] == stage), key=lambda rank: rank["held"])
            assert fullest["held"] == pytest.approx(fullest["expected"], rel=0.1), layout
        assert all(rank["start"] <= rank["held"] + rank["flattened"] + one_layer for rank in ranks), (layout, ranks)


def test_zero_3_lets_go_of_a_layers_weights_between_its_passes(dataset, tmp_path):
    config = tiny(dataset, tmp_path, "parallel.zero=3", "model.layers=6")
    assert on_ranks(2, probes.weights_kept_for_backward, config.to_dict()) == [0, 6]
