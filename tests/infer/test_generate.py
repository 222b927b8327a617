import math
from collections import Counter

import pytest
import torch
from support import column, need_devices, tiny, train_all

from manyheads.configs import UserError
from manyheads.data import dump
from manyheads.infer import load
from manyheads.infer.sampling import Sampling
from manyheads.launch import evaluate_on_ranks
from manyheads.train import evaluate, train


@pytest.fixture(scope="module")
def run(make_dataset, tmp_path_factory):
    """A model that has learnt one word."""
    folder = tmp_path_factory.mktemp("run")
    train(tiny(make_dataset(0, words="zébra"), folder, "train.steps=60"))
    return folder


def test_greedy_text_continues_the_prompt_past_the_trained_context(run):
    assert load(run).generate("zébra zé", 39, temperature=0) == "bra" + " zébra" * 5 + " "


def test_cached_generation_picks_what_the_whole_sequence_would(run):
    model = load(run)
    ids = [model.tokenizer.eos_id, 7, 90]
    for token in next(model.continue_all([list(ids)], 12, Sampling(temperature=0), [0])):
        assert token == model.logits(ids)[-1].argmax()
        ids.append(token)


def test_the_seed_decides_the_sample(run):
    model = load(run)
    first, again, other = (model.generate("z", 20, temperature=3, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1, None, 1), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5, None, 1), [0.01, 0.25, 0.0225, 0.0625]),
        (Sampling(1, 3, 1), [0, 0.5, 0.15, 0.25]),
        (Sampling(1, None, 0.7), [0, 0.5, 0, 0.25]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(sampling, expected):
    logits, generator = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    counts = Counter(sampling(logits.expand(3000, -1), [generator] * 3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(
        [p / sum(expected) for p in expected], abs=0.03
    )
    assert all(expected[token] for token in counts)


def test_tokens_far_apart_in_a_large_vocabulary_keep_their_chances():
    logits, ids = torch.full((2000, 700), -torch.inf), [3, 255, 256, 699]
    logits[:, ids] = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    counts = Counter(Sampling(1, None, 0.8)(logits, [torch.Generator().manual_seed(0)] * 2000))
    assert {token: count / 2000 for token, count in counts.items()} == pytest.approx(
        {255: 0.5 / 0.9, 256: 0.15 / 0.9, 699: 0.25 / 0.9}, abs=0.03
    )


def test_evaluation_scores_every_token_once(dataset, tmp_path):
    train(tiny(dataset, tmp_path))
    model, texts = load(tmp_path), [record["text"] for record in dump(dataset, "valid")]
    end = model.tokenizer.eos_id
    stream = [end, *(token for text in texts for token in [*model.tokenizer.encode(text), end])]
    nats = 0
    for start in range(0, len(stream) - 1, 15):
        window = stream[start : start + 16]
        nats -= sum(
            float(row[token]) for row, token in zip(model.logits(window[:-1]).log_softmax(1), window[1:], strict=True)
        )
    loss, size = nats / (len(stream) - 1), sum(map(len, texts))
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": nats / math.log(2) / size,
        "tokens": len(stream) - 1,
    }
    assert evaluate(tmp_path) == pytest.approx(expected, rel=1e-5)
    assert column(tmp_path, "valid_loss")[-1] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_the_score_does_not_depend_on_the_ranks_even_if_some_have_no_data(dataset, tmp_path):
    train_all(1, [tiny(dataset, tmp_path, "model.tie_embeddings=true")])
    for ranks, keys in (3, ["eval.tokens=15"]), (4, ["eval.tokens=100", "parallel.tensor=2", "parallel.pipeline=2"]):
        need_devices(ranks)
        assert evaluate_on_ranks(tmp_path, keys, ranks) == pytest.approx(evaluate(tmp_path, keys[:1]), rel=1e-5)


def test_data_with_another_tokenizer_is_refused(run, tmp_path):
    from manyheads.data import prepare

    (tmp_path / "text.txt").write_text("Some other words, in another place.\n" * 300)
    prepare([tmp_path / "text.txt"], tmp_path / "out", workers=1)
    with pytest.raises(UserError, match="another tokenizer"):
        evaluate(run, {"data.path": tmp_path / "out"})
