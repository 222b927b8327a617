"""Every family's table against `transformers`, in both directions."""

import json

import pytest
import torch
from oracle import CASES, assert_same_function, random_batch, saved_model, stored_tensors, their_model, their_outputs
from safetensors.torch import save_file

from manyheads.checkpoint.export import export
from manyheads.checkpoint.source import open_source
from manyheads.configs import UserError, load_config
from manyheads.configs.families import FAMILIES
from manyheads.configs.likeness import differences
from manyheads.configs.translate import from_transformers, to_transformers
from manyheads.infer import load
from manyheads.train import train

pytestmark = pytest.mark.slow


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match(case, tmp_path, record_property):
    theirs, source = saved_model(case, tmp_path), open_source(tmp_path)
    ours = load(source, device="cpu").network
    errors = assert_same_function(ours, theirs, source.family, random_batch(ours.config))
    record_property("errors", errors)


@pytest.mark.parametrize("case", CASES)
def test_import_then_export_returns_the_same_tensors(case, tmp_path):
    saved_model(case, tmp_path / "in", torch.bfloat16)
    export(tmp_path / "in", tmp_path / "out")
    expected = stored_tensors(tmp_path / "in")
    expected.pop("final_logits_bias", None)
    torch.testing.assert_close(stored_tensors(tmp_path / "out"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_config_that_we_write_means_the_same_to_transformers(case, tmp_path):
    theirs, model = saved_model(case, tmp_path), open_source(tmp_path).config.model
    settings, batch = to_transformers(model), random_batch(model, rows=1)
    settings.get("text_config", {})["eos_token_id"] = 256
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert settings["model_type"] == case.split("-")[0]
    again = their_model(tmp_path)
    assert type(again) is type(theirs) and (not model.labels or again.config.id2label == theirs.config.id2label)
    torch.testing.assert_close(their_outputs(again, batch), their_outputs(theirs, batch))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_missing_setting_has_their_default(model_type):
    from transformers import AutoConfig

    full = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    found, expected = from_transformers({"model_type": model_type}, "bare"), from_transformers(full, "full")
    assert not differences(expected, found) and found.max_positions == expected.max_positions


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, "model_type is gemma2"),
        ({"model_type": ["llama"]}, "cannot import"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type=yarn"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'original_max_position_embeddings'"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": -1.5}, "model.width=-1.5"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3}, "only some blocks"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding_type=relative_key"),
        ({"model_type": "roberta", "hidden_act": "relu"}, "hidden_act=relu"),
        ({"model_type": "albert", "num_hidden_groups": 2}, "num_hidden_groups=2"),
        ({"model_type": "bart", "encoder_attention_heads": 8}, "encoder_attention_heads=8 differs"),
        ({"model_type": "swin", "num_heads": [3, 3, 6, 6]}, "must double"),
        ({"model_type": "swin", "num_heads": []}, "cannot import"),
        ({"model_type": "clip", "text_config_dict": {"hidden_act": "gelu"}}, "text_config.hidden_act=gelu differs"),
    ],
)
def test_what_we_cannot_do_is_refused_by_name(settings, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | settings))
    with pytest.raises(UserError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: {name: x for name, x in tensors.items() if "1.mlp.up" not in name}, "lacks layers.1.mlp.up"),
        (lambda tensors: tensors | {"score.weight": torch.ones(2, 48)}, "has score.weight"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "norm.weight in I8"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(47)}, "norm.weight of shape .47. defies"),
        (lambda tensors: tensors | {"model.layers.0.input_layernorm.bias": torch.ones(48)}, "config.json describes"),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(257, 48)}, "lm_head.weight differs"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(change, named, tmp_path):
    saved_model("llama", tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(UserError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("case", "extra", "named"),
    [
        ("bart", {"final_logits_bias": torch.ones(1, 257)}, "final_logits_bias is not zero"),
        ("t5", {"encoder.embed_tokens.weight": torch.ones(257, 48)}, "encoder.embed_tokens.weight differs"),
        ("bert", {"qa_outputs.weight": torch.ones(2, 48)}, "has qa_outputs.weight"),
        ("clip", {"logit_scale": torch.tensor(5.0)}, "logit_scale is above"),
    ],
)
def test_extras_that_would_change_the_outputs_are_refused(case, extra, named, tmp_path):
    saved_model(case, tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | extra)
    with pytest.raises(UserError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("case", "kind", "kept"),
    [
        ("bert-bare", "labels", {"pooler.dense.weight": "bert.pooler.dense.weight"}),
        ("electra-bare", "tags", {"embeddings_project.weight": "electra.embeddings_project.weight"}),
        ("vit-bare", "images", {"layernorm.weight": "vit.layernorm.weight"}),
        ("llama-3-bare", "text", {"norm.weight": "model.norm.weight"}),
    ],
)
def test_a_model_without_its_head_starts_a_run_and_does_nothing_else(case, kind, kept, records, tmp_path):
    saved_model(case, tmp_path / "in")
    for command in load, lambda model: export(model, tmp_path / "out"):
        with pytest.raises(UserError, match="saved without the head"):
            command(tmp_path / "in")
    keys = [f"model.pretrained={tmp_path / 'in'}", f"data.path={records(kind)}", f"run.dir={tmp_path / 'run'}"]
    train(load_config("finetune", [*keys, "train.steps=1", "data.seq_len=24", "optim.lr=1e-9", "train.precision=fp32"]))
    export(tmp_path / "run", tmp_path / "out")
    before, after = stored_tensors(tmp_path / "in"), stored_tensors(tmp_path / "out")
    torch.testing.assert_close([before[name] for name in kept], [after[name] for name in kept.values()])


@pytest.mark.parametrize(
    ("images", "mean", "std"),
    [
        ({"image_mean": [0.1, 0.2, 0.3], "image_std": 0.4}, (0.1,), (0.4,)),
        ({"do_normalize": False, "image_mean": [0.5]}, (0,), (1,)),
        ({"do_rescale": False, "image_mean": [51], "image_std": [102]}, (0.2,), (0.4,)),
    ],
)
def test_pixels_are_normalised_as_by_their_processor(images, mean, std, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "num_channels": 1}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(images))
    for model in open_source(tmp_path).config.model, load_config("finetune", [f"model.pretrained={tmp_path}"]).model:
        assert (model.image_mean, model.image_std) == (mean, std)


def test_pickles_and_damaged_files_are_not_opened(tmp_path):
    theirs = saved_model("llama", tmp_path)
    first = min(tmp_path.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{first.name} is missing or damaged"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(UserError, match="of its own folder"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin is a pickle"):
        load(tmp_path)


def test_an_old_file_without_prefixes_with_buffers_and_without_a_tokenizer_loads(tmp_path):
    theirs = saved_model("llama", tmp_path)
    extra = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6), "lm_head.weight": theirs.lm_head.weight.data}
    rewrite(tmp_path, lambda tensors: {name.removeprefix("model."): x for name, x in tensors.items()} | extra)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    expected = theirs.generate(torch.tensor([[5, 9]]), max_new_tokens=6, do_sample=False)[0, 2:].tolist()
    assert load(tmp_path).generate("5 9", 6, temperature=0).split() == list(map(str, expected))


def test_generation_ends_at_any_of_the_models_ends(tmp_path):
    theirs, prompt = saved_model("mistral", tmp_path), torch.tensor([list(b"ab")])
    ids = theirs.generate(prompt, max_new_tokens=8, do_sample=False)[0, 2:].tolist()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, ids[5]]}))
    text = bytes(ids[: ids.index(ids[5])]).decode(errors="replace")
    assert load(tmp_path).generate("ab", 8, temperature=0) == load(tmp_path).generate("ab", 8, beams=1) == text != ""
