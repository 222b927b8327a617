"""Each task's loss and gradient against its paper's formula, computed for one record at a time and without packing."""

import pytest
import torch
import torch.nn.functional as F
from support import checkpoints, column, read_tensors, tiny

from manyheads.data import dump
from manyheads.infer import Model, load
from manyheads.model import Batch
from manyheads.train import evaluate, preflight, train
from manyheads.train.state import RunState

EOS = 256


def tuned(data, run, base, *keys):
    keys = f"model.pretrained={base}", "model.kv_heads=2", "data.seq_len=24", "optim.lr=0.003", *keys
    return tiny(data, run, *keys)


def last_step(config):
    """After training: the model before the last step, that step's rows, and its loss and gradient norm."""
    train(config.replace({"checkpoint.every": 1}))
    config, corpus = preflight.check_training(config)
    rows = RunState().batches(config, corpus).rows(config.train.steps - 1, range(config.train.batch))
    found = [column(config.run.dir, name)[-1] for name in ("loss", "grad_norm")]
    return load(checkpoints(config.run.dir)[-2], device="cpu").network, rows, pytest.approx(found, rel=2e-4)


def unpacked(rows):
    """Each record's inputs and targets."""
    parts = zip(*map(torch.from_numpy, rows[:3]), strict=True)
    return [(ids[at == n], targets[at == n]) for ids, targets, at in parts for n in range(1, int(at.max()) + 1)]


def outcome(loss, *modules):
    weights = [weight for module in modules for weight in module.parameters()]
    gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    return [loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).norm().item()]


def log_probability(network, ids, targets):
    return -F.cross_entropy(network(Batch(ids[None]))[0], targets, reduction="sum")


def test_instruction_tuning_scores_answers_alone_and_each_example_apart(records, base, tmp_path):
    network, rows, found = last_step(tuned(records("chats"), tmp_path, base, "finetune"))
    examples = unpacked(rows)
    assert len(examples) > 10
    for ids, targets in examples:
        prompt = bytes(ids[1:].tolist()[: ids.tolist().index(32) - 1])
        assert targets[targets >= 0].tolist() == [*prompt.upper(), EOS]
    total = sum(log_probability(network, *example) for example in examples)
    assert outcome(-total / (rows.targets >= 0).sum(), network) == found


def test_dpo_is_the_logistic_loss_of_the_implicit_rewards(records, base, tmp_path):
    network, rows, found = last_step(tuned(records("preferences"), tmp_path, base, "dpo", "rlhf.beta=0.3"))
    reference = load(base, device="cpu").network
    ratios = torch.stack([log_probability(network, *x) - log_probability(reference, *x) for x in unpacked(rows)])
    assert outcome(-F.logsigmoid(0.3 * (ratios[0::2] - ratios[1::2])).mean(), network) == found
    assert column(tmp_path, "loss")[0] == pytest.approx(0.693147)
    scores = evaluate(tmp_path)
    assert (scores["loss"], scores["examples"]) == (pytest.approx(column(tmp_path, "valid_loss")[-1]), 23)
    assert scores["accuracy"] > 0.9


def test_a_reward_model_is_bradley_terry_on_the_last_tokens(records, base, tmp_path):
    network, rows, found = last_step(tuned(records("preferences"), tmp_path, base, "reward"))
    rewards = torch.stack([network(Batch(ids[None]))[0, -1, 0] for ids, _ in unpacked(rows)])
    assert outcome(-F.logsigmoid(rewards[0::2] - rewards[1::2]).mean(), network) == found
    pairs = list(dump(records("preferences"), "valid"))
    sequences = [
        [EOS, *(pair["prompt"] + pair[side]).encode(), EOS] for pair in pairs for side in ("chosen", "rejected")
    ]
    held_out = torch.tensor(load(tmp_path).rewards(sequences)).view(-1, 2)
    assert evaluate(tmp_path)["margin"] == pytest.approx(float((held_out[:, 0] - held_out[:, 1]).mean()), abs=1e-4)


def test_ppo_follows_the_advantages_of_penalised_rewards(records, base, tmp_path, monkeypatch):
    import mylab

    seen, continue_all = [], Model.continue_all

    def watched(self, prompts, *arguments):
        seen.append((prompts, list(continue_all(self, prompts, *arguments))))
        return seen[-1][1]

    monkeypatch.setattr(Model, "continue_all", watched)
    keys = "rlhf.reward=mylab:vowels rlhf.max_tokens=9 rlhf.epochs=1 rlhf.beta=0.2 rlhf.gae_lambda=0.8 train.steps=5"
    network, _, found = last_step(tuned(records("preferences"), tmp_path, base, "ppo", *keys.split()))
    (prompts, answers), reference, value = seen[4], load(base, device="cpu"), torch.nn.Linear(32, 1)
    saved = read_tensors(checkpoints(tmp_path)[-2])
    value.load_state_dict({name: saved[f"head.value.{name}"] for name in ("weight", "bias")})
    scores = torch.tensor(mylab.vowels(*(list(map(reference.tokenizer.decode, x)) for x in (prompts, answers)))).float()
    assert column(tmp_path, "reward")[-1] == pytest.approx(float(scores.mean()))

    chosen, values, gains = [], [], []
    for prompt, answer, score in zip(prompts, answers, scores - scores.mean(), strict=True):
        batch, places = Batch(torch.tensor([prompt + answer[:-1]])), (range(-len(answer), 0), answer)
        own, first = (model(batch)[0].log_softmax(1)[places] for model in (network, reference.network))
        worth = value(network.head.norm(network(batch, range(3)).hidden_BTD))[0, -len(answer) :, 0]
        rewards = (-0.2 * (own - first)).detach() + score * (torch.arange(len(answer)) == len(answer) - 1)
        errors = (rewards + F.pad(worth[1:], (0, 1)) - worth).tolist()
        gains += [sum(0.8**k * error for k, error in enumerate(errors[t:])) for t in range(len(answer))]
        chosen, values = [*chosen, *own], [*values, *worth]
    chosen, values, gains = torch.stack(chosen), torch.stack(values), torch.tensor(gains)
    policy = -((chosen - chosen.detach()).exp() * (gains - gains.mean()) / gains.std(correction=0)).mean()
    critic = (values - (gains + values.detach())).square().mean() / 2
    assert outcome(policy + 0.1 * critic, network, value) == found


def test_ppo_raises_a_reward_and_a_larger_penalty_keeps_it_nearer_its_start(records, base, tmp_path):
    keys = "ppo", "rlhf.reward=mylab:vowels", "rlhf.max_tokens=8", "train.batch=16", "train.steps=12", "optim.lr=0.001"
    loose, tight = (
        train(tuned(records("preferences"), tmp_path / beta, base, *keys, f"rlhf.beta={beta}"))
        for beta in ("0.01", "3")
    )
    assert loose["valid_reward"] > column(tmp_path / "0.01", "reward")[0] + 1
    assert tight["valid_kl"] < loose["valid_kl"] / 3


@pytest.mark.parametrize("micro_batch", [2, 7])
def test_clip_contrasts_each_pair_with_the_whole_batch(records, tmp_path, micro_batch):
    keys = "clip model.image_size=16 model.patch_size=8 train.steps=3", f"train.micro_batch={micro_batch}"
    network, rows, found = last_step(tiny(records("captions"), tmp_path, *" ".join(keys).split()))
    ids, ends, images = map(torch.from_numpy, (rows.inputs, rows.targets, rows.images))
    pairs = network(Batch(ids, ends, sources_BS=ids[:, :5], images_BCHW=images))
    logits, truth = pairs[:, 0] @ pairs[:, 1].T, torch.arange(7)
    assert outcome((F.cross_entropy(logits, truth) + F.cross_entropy(logits.T, truth)) / 2, network) == found


def test_the_routers_gradient_is_that_of_the_balance_loss_on_the_last_steps_load(dataset, tmp_path):
    from manyheads.checkpoint.store import read_manifest

    keys = "moe", "model.experts=4", "train.balance=0.5", "train.micro_batch=2", "train.steps=3"
    network, rows, found = last_step(tiny(dataset, tmp_path, *keys))
    before, after = (read_manifest(folder).state["expert_shares"] for folder in checkpoints(tmp_path)[-2:])
    chances = {}
    for name, block in network.blocks.items():
        block.ffn.register_forward_pre_hook(
            lambda ffn, inputs, name=name: chances.update({name: ffn.router(inputs[0]).flatten(0, 1).softmax(1)})
        )
    loss = network(Batch(*map(torch.from_numpy, rows[:2]))) / rows.targets.size
    balance = sum(0.5 * 4 * torch.tensor(before[f"blocks.{name}"]) @ x.mean(0) for name, x in chances.items())
    assert outcome(loss + balance - balance.detach(), network) == found
    for name, x in chances.items():
        assert after[f"blocks.{name}"] == pytest.approx(
            (x.topk(2).indices.flatten().bincount(minlength=4) / 210).tolist()
        )


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("labels", "bert"),
        ("labels", "decoder"),
        ("tags", "bert train.steps=150"),
        ("images", "vit model.image_size=16 model.patch_size=8"),
        ("images", "swin model.image_size=16 model.patch_size=2 model.patch_window=2 model.layers=3"),
    ],
)
def test_classifiers_learn_their_classes(records, tmp_path, kind, keys):
    result = train(tiny(records(kind), tmp_path, "model.dropout=0", "train.steps=60", *keys.split()))
    assert result["valid_accuracy"] == evaluate(tmp_path)["accuracy"] > 0.9
