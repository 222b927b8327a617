"""Transformer-XL's memory through training, evaluation, branching and generation."""

import pytest
import torch
from support import XL, assert_same_run, checkpoints, column, read_tensors, tiny

from manyheads.configs import UserError, load_config
from manyheads.data import Batches, dump, open_corpus
from manyheads.infer import load
from manyheads.infer.decoding import Decoding
from manyheads.model import Batch
from manyheads.train import evaluate, train


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xl")
    train(tiny(dataset, folder, *XL.split(), "checkpoint.every=4"))
    return folder


def test_training_reads_each_stream_as_one_text(dataset, tmp_path):
    """At a rate that moves nothing, and with a memory that forgets nothing."""
    keys = "train.steps=3", "model.memory=30", "optim.lr=1e-30", "eval.memory=99", "eval.max_distance=99"
    train(tiny(dataset, tmp_path, *XL.split(), *keys, "train.micro_batch=3"))
    batches = Batches(open_corpus({str(dataset): 1}), seq_len=15, batch=7, seed=0, streams=True)
    steps = [batches.rows(step, range(7)) for step in range(3)]
    inputs, targets = (torch.cat([torch.from_numpy(rows[side]) for rows in steps], 1) for side in (0, 1))
    with torch.no_grad():
        nats = -load(tmp_path).network(Batch(inputs)).log_softmax(2).gather(2, targets[..., None])
    assert column(tmp_path, "loss") == pytest.approx(nats.view(7, 3, 15).mean((0, 2)).tolist(), rel=2e-6)
    remembered = read_tensors(checkpoints(tmp_path)[-1], "memory")["blocks.0"]
    table = read_tensors(checkpoints(tmp_path)[-1])["embedding.tokens.weight"]
    torch.testing.assert_close(remembered, table[inputs[:, -30:]] * 32**0.5)


def test_evaluation_with_equal_lengths_is_a_window_over_the_whole_text(run, dataset):
    model = load(run)
    end = model.tokenizer.eos_id
    ids = [end, *(i for record in dump(dataset, "valid") for i in [*model.tokenizer.encode(record["text"]), end])]
    assert model.network.config.window == 25
    expected = -float(model.logits(ids[:-1]).log_softmax(1)[range(len(ids) - 1), ids[1:]].mean())
    for keys in [], ["data.seq_len=7"], ["eval.seq_len=300"]:
        assert evaluate(run, ["eval.streams=1", *keys])["loss"] == pytest.approx(expected, rel=2e-6)
    assert evaluate(run)["loss"] == pytest.approx(column(run, "valid_loss")[-1], rel=1e-6)


def test_either_key_sets_the_memory_of_an_evaluation(run):
    losses = [evaluate(run, [key])["loss"] for key in ("model.memory=3", "eval.memory=3", "model.memory=0")]
    assert losses[0] == losses[1] != evaluate(run)["loss"] != losses[2]


def test_a_branch_keeps_the_memory_only_if_its_streams_go_on(run, dataset, tmp_path):
    parent = f"run.branch_from={checkpoints(run)[0]}"
    train(tiny(dataset, tmp_path / "same", *XL.split(), parent))
    assert column(tmp_path / "same", "loss") == column(run, "loss")[4:]
    train(tiny(dataset, tmp_path / "other", *XL.split(), parent, "train.batch=3", "train.stop_at=5"))
    remembered = read_tensors(checkpoints(tmp_path / "other")[-1], "memory")["blocks.1"]
    assert remembered.shape == (3, 20, 32) and not remembered[:, :5].any() and remembered[:, 5:].all()


def test_generation_goes_on_for_ever_in_a_bounded_cache(run):
    model, tokens = load(run), torch.randint(256, (1, 700), generator=torch.Generator().manual_seed(0))
    decoding, expected, sizes = Decoding(model.network, None), model.logits(tokens[0].tolist()), set()
    torch.testing.assert_close(decoding.append(tokens[:, :600])[0], expected[599], rtol=0, atol=1e-5)
    for at in range(600, 700):
        torch.testing.assert_close(decoding.append(tokens[:, at : at + 1])[0], expected[at], rtol=0, atol=1e-5)
        sizes.add(decoding._cache.held)
    assert sizes == set(range(25, 32))


@pytest.mark.slow
def test_compiled_it_is_the_same_run(run, dataset, tmp_path):
    train(tiny(dataset, tmp_path, *XL.split(), "train.compile=true"))
    assert_same_run(tmp_path, run)


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("gpt2", "model.memory=8", "restarts in each sequence"),
        ("gpt2", "eval.memory=8", "restarts in each sequence"),
        ("transformer", "model.position=xl", "no distances to later tokens"),
        ("transformer-xl", "data.mask_documents=true", "does not record documents"),
        ("transformer-xl", "model.adaptive_cutoffs=9,3", "must rise"),
    ],
)
def test_what_cannot_work_is_refused(preset, override, message):
    with pytest.raises(UserError, match=message):
        load_config(preset, [override])
