"""What a tuned run stores, what it depends on, and what is refused."""

import shutil
from statistics import fmean

import pytest
import torch
from support import assert_identical, assert_same_run, checkpoints, column, read_tensors, tiny

from manyheads.checkpoint.average import average_checkpoints
from manyheads.configs import UserError, load_config
from manyheads.infer import load
from manyheads.train import evaluate, train


def tune(data, run, base, preset="finetune", *overrides):
    keys = [f"data.path={data}", f"run.dir={run}", f"model.pretrained={base}", "data.seq_len=24", "train.steps=6"]
    return load_config(preset, [*keys, "train.precision=fp32", *overrides])


def test_a_lora_checkpoint_holds_adapters_alone_and_loads_merged(records, base, tmp_path):
    result = train(
        tune(records("chats"), tmp_path, base, "finetune", "lora.rank=2", "lora.alpha=6", "lora.targets=q,down")
    )
    names = {f"blocks.{n}.{part}.lora_{x}" for n in (0, 1) for part in ("mixer.q", "ffn.down") for x in "ab"}
    for kind in "weights", "first_moments", "second_moments":
        assert read_tensors(checkpoints(tmp_path)[-1], kind).keys() == names
    adapters, before, after = read_tensors(checkpoints(tmp_path)[-1]), load(base).network, load(tmp_path).network
    for name, weight in after.named_parameters():
        a, b = (
            adapters.get(name.replace("weight", factor)) if name.endswith("weight") else None
            for factor in ("lora_a", "lora_b")
        )
        torch.testing.assert_close(weight, before.get_parameter(name) + (0 if a is None else 3 * b @ a))
    for overrides in [], ["lora.rank=2"]:
        assert evaluate(tmp_path, overrides)["loss"] == pytest.approx(result["valid_loss"], rel=1e-5)
    with pytest.raises(UserError, match="holds LoRA's factors"):
        average_checkpoints(checkpoints(tmp_path), tmp_path / "average")
    assert result["valid_loss"] < evaluate(base, [f"data.path={records('chats')}", "data.seq_len=24"])["loss"] - 0.1


@pytest.mark.parametrize("keys", ["finetune lora.rank=2", "dpo"])
def test_a_run_outlives_the_model_that_it_was_tuned_from(records, base, tmp_path, keys):
    copy, data = shutil.copytree(base, tmp_path / "base"), records("preferences" if keys == "dpo" else "chats")
    train(tune(data, tmp_path / "unbroken", copy, *keys.split()))
    train(tune(data, tmp_path / "run", copy, *keys.split(), "train.stop_at=2"))
    shutil.rmtree(copy)
    train(tune(data, tmp_path / "run", copy, *keys.split(), "train.stop_at=4"))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    train(load_config(moved, ["train.stop_at=6"]))
    assert_identical(moved, tmp_path / "unbroken")
    assert evaluate(moved)["loss"] == pytest.approx(column(moved, "valid_loss")[-1], rel=1e-4)


@pytest.mark.slow
def test_compiled_blocks_keep_their_own_adapters(records, base, tmp_path):
    for name in "true", "false":
        keys = "lora.rank=2", "lora.targets=q,blocks.1.ffn", f"train.compile={name}"
        train(tune(records("chats"), tmp_path / name, base, "finetune", *keys))
    assert_same_run(tmp_path / "true", tmp_path / "false", 1e-3)


def test_adapters_refuse_another_model_in_the_place_of_theirs(records, base, dataset, tmp_path):
    copy, run = shutil.copytree(checkpoints(base)[-1], tmp_path / "base"), tmp_path / "run"
    train(tune(records("chats"), run, copy, "finetune", "lora.rank=2", "train.stop_at=2"))
    for folder in copy, run / "pretrained":
        shutil.rmtree(folder)
    with pytest.raises(UserError, match="needs the model that it was tuned from"):
        load(run)
    shutil.copytree(checkpoints(base)[0], copy)
    for attempt in load, lambda run: train(load_config(run)):
        with pytest.raises(UserError, match="is not the file that the run was tuned from"):
            attempt(run)


def test_the_whole_of_rlhf_runs_on_adapters_of_adapters(records, base, tmp_path):
    lora, (sft, reward, ppo) = "lora.rank=4", (tmp_path / name for name in ("sft", "reward", "ppo"))
    train(tune(records("chats"), sft, base, "finetune", lora))
    assert train(tune(records("preferences"), reward, sft, "reward", lora, "train.steps=20"))["valid_accuracy"] > 0.9
    judged, data = [f"rlhf.reward={reward}", "rlhf.max_tokens=5"], records("preferences")
    result = train(tune(data, ppo, sft, "ppo", lora, *judged, "train.steps=24", "optim.lr=0.01", "rlhf.beta=0.02"))
    assert column(ppo, "kl")[0] == pytest.approx(0, abs=1e-5) and result["valid_kl"] > 0
    # The few held-out prompts, one sampled answer each, are too noisy to show the gain.
    before = evaluate(sft, ["rlhf.method=ppo", *judged, "train.batch=32", f"data.path={data}"])
    assert fmean(column(ppo, "reward")[-10:]) > max(before["reward"], column(ppo, "reward")[0]) + 0.1
    for folder in sft, reward:
        shutil.rmtree(folder)
    assert evaluate(ppo)["reward"] == pytest.approx(result["valid_reward"], rel=1e-3)


def test_epochs_become_steps_and_the_same_command_resumes(records, base, tmp_path):
    keys = [
        f"data.path={records('images')}",
        f"run.dir={tmp_path}",
        "train.batch=16",
        "train.epochs=2",
        "model.layers=1",
    ]
    assert train(load_config("vit-tiny", [*keys, "train.stop_at=3"]))["step"] == 3
    assert train(load_config("vit-tiny", keys))["step"] == 8


@pytest.mark.parametrize(("preset", "kind"), [("bert", "labels"), ("electra", "tags"), ("electra", "labels")])
def test_an_encoder_is_tuned_from_its_pre_training(records, dataset, tmp_path, preset, kind):
    train(tiny(dataset, tmp_path / "first", preset, "train.steps=2", "data.seq_len=24"))
    train(tune(records(kind), tmp_path / "second", tmp_path / "first", "finetune", "optim.lr=1e-30"))
    before, after = (read_tensors(checkpoints(tmp_path / name)[-1]) for name in ("first", "second"))
    kept = [name for name in after if not name.startswith("head.classes.")]
    torch.testing.assert_close(*({name: tensors[name] for name in kept} for tensors in (after, before)))
    with pytest.raises(UserError, match="has no head for the records"):
        evaluate(tmp_path / "second", [f"data.path={dataset}"])


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("chats", "finetune lora.rank=2 model.pretrained=null", "name it with model.pretrained"),
        ("chats", "finetune lora.rank=2 lora.targets=q_proj", "q_proj matches no linear layer.*blocks.0.mixer.q"),
        ("chats", "finetune lora.rank=2 train.freeze=embedding", "choose those with lora.targets"),
        ("chats", "finetune lora.targets=q", "would train all the weights"),
        ("chats", "dpo", "needs preference pairs, but .* holds instructions or chats"),
        ("preferences", "finetune", "need the preset or the rlhf.method reward, dpo or ppo"),
        ("preferences", "ppo rlhf.max_tokens=6", "PPO needs rlhf.reward"),
        ("preferences", "ppo rlhf.max_tokens=6 rlhf.reward={base}", "predicts tokens, not a reward"),
        ("preferences", "ppo rlhf.max_tokens=6 rlhf.reward=nowhere:f", "there is no module nowhere"),
        ("preferences", "ppo rlhf.max_tokens=6 rlhf.reward=mylab:too_few", "must give 32 finite numbers"),
        ("images", "finetune", "need an encoder of images"),
        (
            "text",
            "finetune lora.rank=2 model.pretrained=null run.branch_from={base}",
            "cannot change how it is tuned|do not fit",
        ),
    ],
)
def test_a_mistake_is_named(records, base, tmp_path, kind, keys, message):
    with pytest.raises(UserError, match=message):
        train(tune(records(kind), tmp_path, base, *keys.format(base=base).split()))


def test_a_checkpoint_does_not_import_its_reward_function_unasked(records, base, tmp_path, monkeypatch):
    keys = "rlhf.reward=mylab:vowels", "rlhf.max_tokens=4", "train.steps=1"
    train(tune(records("preferences"), tmp_path / "run", base, "ppo", *keys))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "someone else"))
    with pytest.raises(UserError, match=r"rlhf.reward=mylab:vowels.*--trust-code"):
        evaluate(tmp_path / "run")
    assert evaluate(tmp_path / "run", trust_code=True)["examples"] == 23
