"""What `export` writes, and what it refuses."""

import json

import pytest
import torch
from markdown_it import MarkdownIt
from oracle import saved_model, stored_tensors, their_model, their_tokenizer
from support import manyheads, tiny

from manyheads.checkpoint import export as exporting
from manyheads.checkpoint.export import export
from manyheads.configs import UserError, load_config
from manyheads.configs.translate import to_transformers
from manyheads.infer import load
from manyheads.train import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("private") / "run"
    train(tiny(dataset, run, "train.steps=3"))
    return run


@pytest.mark.parametrize(
    ("overrides", "architecture"),
    [
        ("gpt2 model.vocab_size=300", "GPT2LMHeadModel"),
        ("llama model.vocab_size=257 model.width=30 model.head_size=8", "MistralForCausalLM"),
        # As a Qwen2, it would be given Qwen's tokenizer.
        ("llama model.vocab_size=257 model.bias=qkv model.rope_stretch=3,4.5,10.5", "LlamaForCausalLM"),
    ],
)
def test_a_trained_model_has_the_same_logits_and_ids_in_transformers(dataset, tmp_path, overrides, architecture):
    train(tiny(dataset, tmp_path / "run", "train.steps=3", *overrides.split()))
    assert export(tmp_path / "run", tmp_path / "out")["architecture"] == architecture
    ids = their_tokenizer(tmp_path / "out")("e\u0301 sees 12").input_ids
    assert ids == [256, *"e\u0301 sees 12".encode()]
    logits = their_model(tmp_path / "out")(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits, load(tmp_path / "run", device="cpu").logits(ids))


@pytest.mark.parametrize(
    ("preset", "override", "named"),
    [
        ("transformer-xl", "model.dropout=0", "model.position=xl.*model.memory="),
        ("transformer", "model.dropout=0", "model.position=sinusoidal.*nearest is BART"),
        ("decoder", "model.mixer=mylab:Mine", "model.mixer=mylab:Mine"),
        ("decoder", "model.position=alibi", "model.position=alibi"),
        ("decoder", "model.rope_fraction=0.5", "model.rope_fraction=0.5"),
        ("decoder", "model.adaptive_cutoffs=[10]", "model.adaptive_cutoffs"),
        ("gpt2", "model.kv_heads=1", "model.kv_heads=1"),
        ("bert", "model.heads=7 model.head_size=32", "model.heads=7.*nearest is BERT"),
        ("llama", "model.mixer=linear", "model.mixer=linear"),
        ("bert", "model.tie_embeddings=false", "model.tie_embeddings=False"),
        ("roberta", "model.ffn=relu", "model.ffn=relu|model.position_offset=2"),
        ("t5", "model.scale_logits=false", "model.tie_embeddings=True|model.scale_logits=False"),
        ("moe", "model.normalize_experts=false", "model.normalize_experts=False"),
        ("mamba", "model.head=reward", "model.head=reward"),
        ("rwkv", "model.norm_eps=0.1", "model.norm_eps=0.1"),
        ("swin-tiny", "model.patch_window=8", "model.patch_window=8"),
    ],
)
def test_a_model_that_transformers_lacks_is_refused_by_its_option(preset, override, named):
    with pytest.raises(UserError, match=named):
        to_transformers(
            load_config(preset, [*override.split(), "model.vocab_size=99", "model.max_positions=1024"]).model
        )


@pytest.mark.parametrize(
    "preset",
    ["bert", "roberta", "albert", "t5", "bart", "vit", "swin", "swin-tiny", "clip", "mamba", "rwkv", "moe", "jamba"],
)
def test_a_preset_of_the_published_size_has_an_equal(preset):
    model = load_config(
        preset, ["model.max_positions=2048", "model.labels=a,b" if preset[0] in "vs" else "run.seed=0"]
    ).model
    assert to_transformers(model)["model_type"] == {"moe": "mixtral", "swin-tiny": "swin"}.get(preset, preset)


def test_large_models_go_out_a_file_at_a_time(run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "FILE_BYTES", 20_000)
    export(run, tmp_path / "out", "bfloat16")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 2 and max(sizes) < 22_000
    theirs = their_model(tmp_path / "out")
    assert theirs.lm_head.weight.equal(load(run, device="cpu").network.head.weight[:257].bfloat16())


def test_nothing_is_overwritten_or_left_half_written(run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for out in tmp_path, tmp_path / "notes":
        with pytest.raises(UserError, match="exists"):
            export(run, out)
    saved_model("llama", tmp_path / "huge", std=1e5)
    with pytest.raises(UserError, match=r"not finite in .*float16"):
        export(tmp_path / "huge", tmp_path / "out", "float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["huge", "notes"]


def test_the_card_keeps_text_as_text_and_no_file_names_a_local_path(run, dataset, tmp_path):
    keys = [f"model.pretrained={run}", f"data.path={dataset}", f"run.dir={tmp_path / 'run'}", "train.steps=1"]
    train(load_config("decoder", [*keys, "data.seq_len=8", "train.precision=fp32"]))
    out = tmp_path / "<b>*my*\n``` [model](x)"
    export(tmp_path / "run", out)
    html = MarkdownIt().render((out / "README.md").read_text())
    assert "<h1>&lt;b&gt;*my* ``` [model](x)</h1>" in html and "<b>" not in html and html.count("<pre>") == 1
    assert not [path for path in out.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]


def test_the_commands_take_what_export_wrote(run, tmp_path):
    result = json.loads(manyheads("export", run, "--out", tmp_path / "out", "--json").stdout)
    count = sum(tensor.numel() for tensor in stored_tensors(tmp_path / "out").values())
    assert result["bytes"] == 4 * count
    assert json.loads(manyheads("inspect", tmp_path / "out", "--verify", "--json").stdout)["parameters"] == count
