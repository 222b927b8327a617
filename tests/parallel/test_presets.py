"""Every preset, and every way of tuning, is one run on any layout and across resumes."""

import pytest
from support import assert_identical, assert_same_run, column, tiny, train_all

from manyheads.configs import UserError, load_config, preset_names

pytestmark = pytest.mark.slow

IMAGES = "model.image_size=16 model.patch_size=4 model.channels=3 data.augment=crop,flip"
TUNED = "model.pretrained={base} model.bias=true model.kv_heads=2 data.seq_len=24 optim.lr=0.002"
PPO = f"ppo {TUNED} rlhf.reward=mylab:vowels rlhf.max_tokens=6 rlhf.epochs=2"

# The kind of record and the keys, for presets that start with these words. All others read text as they are.
NEEDS = {
    "transformer-xl": ("text", "model.memory=20 eval.memory=25 eval.streams=3 eval.seq_len=15"),
    "transformer": ("pairs", "data.source_len=13"),
    "vit": ("images", IMAGES),
    "swin": ("images", f"{IMAGES} model.patch_size=2 model.patch_window=2 model.layers=4 model.width=16"),
    "clip": ("captions", f"{IMAGES} model.encoder_width=48"),
    "t5": ("text", "data.seq_len=30"),
    "jamba": ("text", "model.layers=3 model.experts=4"),
    "finetune": ("chats", TUNED),
    "reward": ("preferences", TUNED),
    "dpo": ("preferences", TUNED),
    "ppo": ("preferences", PPO.removeprefix("ppo ")),
}


def of_preset(preset):
    kind, keys = next((NEEDS[word] for word in NEEDS if preset.startswith(word)), ("text", ""))
    return kind, f"{preset} {keys}"


CASES = {preset: of_preset(preset) for preset in preset_names()} | {
    "linear": ("text", "model.mixer=linear model.kv_heads=2"),
    "packed jamba": ("chats", "jamba model.layers=3 model.experts=4"),
    "packed rwkv": ("chats", "rwkv"),
    "bert labels": ("labels", "bert"),
    "albert tags": ("tags", "albert model.embedding_width=12"),
    "decoder labels": ("labels", f"finetune {TUNED}"),
    "bart pairs": ("pairs", "bart data.source_len=13"),
    "lora": ("chats", f"finetune {TUNED} lora.rank=3"),
    "lora of the head": ("chats", f"finetune {TUNED} lora.rank=3 lora.targets=head,blocks.1.mixer optim.name=muon"),
    "lora dpo": ("preferences", f"dpo {TUNED} lora.rank=3"),
    "lora reward": ("preferences", f"reward {TUNED} lora.rank=3 lora.targets=v,down"),
    "lora ppo": ("chats", f"{PPO} lora.rank=3"),
}
# Sizes of a family differ in nothing that a layout sees once they are shrunk, so they go through fewer.
FAMILIES = [name for name in CASES if "-" not in name or name == "transformer-xl"]

# (ranks, layout, whether only for families, whether PPO can)
LEGS = [
    (2, "parallel.zero=2 train.micro_batch=2", False, True),
    (2, "parallel.tensor=2", False, False),
    (2, "parallel.pipeline=2 train.micro_batch=3", False, False),
    (2, "parallel.zero=3 train.recompute=full", True, False),
    (4, "parallel.tensor=2 parallel.pipeline=2 train.micro_batch=2 train.recompute=selective", True, False),
    (1, "train.micro_batch=4", True, True),
]


@pytest.fixture(scope="module")
def configure(records, base):
    def make(name, run, *overrides):
        kind, keys = CASES[name]
        common = "model.dropout=0", "train.steps=7", "optim.lr=0.003", "parallel.zero=1"
        return tiny(records(kind), run, *common, *keys.format(base=base).split(), *overrides)

    return make


@pytest.fixture(scope="module")
def travelled(configure, request, tmp_path_factory):
    """Each run takes a step or two on one layout, and resumes on the next."""
    folder = tmp_path_factory.mktemp("presets")
    names = [item.callspec.params["name"] for item in request.session.items if "travelled" in item.fixturenames]
    for ranks in dict.fromkeys(leg[0] for leg in LEGS):
        configs = []
        for name in names:
            legs = [leg for leg in LEGS if (name in FAMILIES or not leg[2]) and ("ppo" not in name or leg[3])]
            for number, leg in enumerate(legs):
                stop = [] if leg == legs[-1] else [f"train.stop_at={number + 2}"]
                configs += [configure(name, folder / name, *leg[1].split(), *stop)] * (leg[0] == ranks)
        train_all(ranks, configs)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_passes_through_every_layout_is_the_unbroken_run(name, configure, travelled, tmp_path):
    train_all(1, [configure(name, tmp_path)])
    assert_same_run(travelled / name, tmp_path, 2e-4)
    for figure in "accuracy", "valid_accuracy", "reward", "kl", "busiest_expert":
        assert column(travelled / name, figure)[-1] == pytest.approx(column(tmp_path, figure)[-1], abs=1e-3)


def test_stopped_twice_in_bf16_these_runs_are_bit_identical(configure, tmp_path):
    names, configs = ["finetune", "lora", "dpo", "lora dpo", "ppo", "lora ppo", "electra", "moe", "clip"], []
    for name in names:
        keys = "train.precision=bf16", "model.dropout=0.1", "lora.dropout=0.1", "train.micro_batch=2", "train.steps=4"
        keys += ("train.deterministic=true",)
        configs += [configure(name, tmp_path / name, *keys, f"train.stop_at={step}") for step in (1, 3, 4)]
        configs.append(configure(name, tmp_path / "unbroken" / name, *keys))
    train_all(2, configs)
    for name in names:
        assert_identical(tmp_path / name, tmp_path / "unbroken" / name)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("ppo parallel.tensor=2", "each rank samples from the whole model"),
        ("ppo parallel.pipeline=2", "each rank samples from the whole model"),
        ("ppo parallel.zero=3", "each rank samples from the whole model"),
        ("bert model.mixer=mamba", "reads only from left to right"),
        ("t5 model.mixer=linear", "reads only from left to right"),
        ("rwkv model.memory=8", "are for softmax attention"),
        ("swin model.image_size=256", "does not tile a grid of 64 x 64"),
        ("vit model.image_size=100", "no multiple of model.patch_size=16"),
        ("gpt2 model.experts=4", "use swiglu or geglu"),
        ("albert model.attention_every=2,1", "blocks that differ"),
        ("bert data.noise=spans", "data.noise=spans cannot be combined with model.architecture=encoder"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(keys, reason):
    preset, *overrides = keys.split()
    with pytest.raises(UserError, match=reason):
        load_config(preset, overrides)
