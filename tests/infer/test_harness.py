"""lm-evaluation-harness through our adapter, against its own Hugging Face back end."""

import json
import random

import pytest
import torch
from oracle import saved_model
from support import ADAPTIVE, TRANSFORMER, XL, manyheads, tiny

from manyheads.checkpoint.export import export
from manyheads.configs import UserError
from manyheads.infer import load
from manyheads.model import Batch
from manyheads.train import train

pytestmark = pytest.mark.slow

WORDS = ["the", "a", "cat", "dog", "sees", "likes", "small", "old", "fish"]


@pytest.fixture(scope="module")
def questions():
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [{"text": words(14), "choices": [words(2) for _ in range(4)], "label": rng.randrange(4)} for _ in range(40)]


@pytest.fixture(scope="module")
def task(questions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, questions)))
    settings = {
        "task": "animals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "test.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "animals.yaml").write_text(json.dumps(settings))
    return str(folder / "animals.yaml")


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    """Some questions are longer than its context."""
    run = tmp_path_factory.mktemp("harness") / "run"
    train(tiny(dataset, run, "data.seq_len=48", "train.steps=30"))
    export(run, run / "out")
    return run


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def back_end(folder):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", batch_size=8)


def test_the_scores_are_those_of_the_hugging_face_back_end(run, task, record_property):
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    ours = json.loads(manyheads("eval", run, "--tasks", task, "--json").stdout)["tasks"]["animals"]
    theirs = evaluate(back_end(run / "out"), TaskManager(include_defaults=False).load([task]))["results"]["animals"]
    record_property("scores", ours)
    for name in "acc", "acc_norm", "acc_stderr":
        assert ours[name] == theirs[f"{name},none"] > 0


@pytest.mark.parametrize("imported", [False, True])
def test_every_kind_of_request_has_the_same_answer(run, questions, imported, tmp_path):
    from manyheads.infer.harness import Adapter

    if imported:
        saved_model("mistral", tmp_path)
    ours = Adapter(load(tmp_path if imported else run, device="cpu"))
    theirs = back_end(tmp_path if imported else run / "out")
    prompts = requests(*((text, {"until": ["s ", "."], "max_gen_toks": 9}) for text in ("the c", "a dog " * 20)))
    written = theirs.generate_until(prompts)
    assert ours.generate_until(prompts) == written

    pairs = [(question["text"], f" {choice}") for question in questions for choice in question["choices"]]
    pairs = requests(*pairs, ("", "a cat"), ("a", "b"), ("the c", written[0][:1] or "a"))
    (scores, greedy), expected = zip(*ours.loglikelihood(pairs), strict=True), theirs.loglikelihood(pairs)
    assert scores == pytest.approx([score for score, _ in expected], rel=1e-4)
    assert list(greedy) == [flag for _, flag in expected] and (imported or any(greedy))
    texts = requests(("a cat",), ("the old dog sees " * 9,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-4)


@pytest.mark.parametrize("overrides", [f"{XL} {ADAPTIVE}", TRANSFORMER, "model.mixer=mylab:RunningMean"])
def test_a_model_that_cannot_be_exported_is_still_scored(overrides, dataset, pairs, questions, tmp_path):
    from manyheads.infer.harness import Adapter

    translates = overrides == TRANSFORMER
    train(tiny(pairs if translates else dataset, tmp_path / "run", "train.steps=3", *overrides.split()))
    with pytest.raises(UserError, match=r"cannot export .* has .*model\."):
        export(tmp_path / "run", tmp_path / "out")
    model, expected = load(tmp_path / "run", device="cpu"), []
    asked = [(question["text"][:7].strip(), choice[:6]) for question in questions[:9] for choice in question["choices"]]
    for context, choice in ((list(first.encode()), list(second.encode())) for first, second in asked):
        inputs = [256, *choice[:-1]] if translates else [256, *context, *choice[:-1]]
        batch = Batch(torch.tensor([inputs]), sources_BS=torch.tensor([[*context, 256]]) if translates else None)
        logits = model.network(batch)[0, -len(choice) :]
        expected.append(-torch.nn.functional.cross_entropy(logits, torch.tensor(choice), reduction="sum").item())
    assert [score for score, _ in Adapter(model).loglikelihood(requests(*asked))] == pytest.approx(expected, rel=1e-4)


def test_mistakes_are_told_before_the_model_is_loaded(run):
    from manyheads.infer.harness import score_tasks

    with pytest.raises(UserError, match=r"none\.yaml does not exist"):
        score_tasks(run, ["none.yaml"])
    assert "leave out --ranks" in manyheads("eval", run, "--tasks", "a", "--ranks", "2", status=2).stderr
    assert "go with --tasks" in manyheads("eval", run, "--limit", "2", status=2).stderr
