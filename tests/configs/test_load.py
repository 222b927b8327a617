import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from manyheads.configs import UserError, config_from_dict, hub, load_config, preset_names, to_yaml
from manyheads.configs.derive import for_evaluation
from manyheads.configs.reference import reference


def write(folder, text, name="mine.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def test_overrides_beat_the_file_which_beats_what_it_extends(tmp_path):
    write(tmp_path, "extends: gpt2\nmodel: {layers: 3, dropout: 0.2}\nrun: {dir: elsewhere}", "base.yaml")
    config = load_config(write(tmp_path, "extends: base.yaml\nmodel: {layers: 5}\nrun.seed: 1"), ["run.seed=2"])
    assert (config.model.width, config.model.dropout, config.model.layers, config.run.seed) == (768, 0.2, 5, 2)
    assert config.run.dir == "runs/mine"


def test_sizes_follow_from_those_that_are_set():
    model = load_config("decoder", {"model.width": 768}).model
    assert (model.heads, model.kv_heads, model.head_size, model.ffn_width) == (12, 12, 64, 2048)


def test_tokens_and_steps_replace_each_other():
    assert load_config("gpt2", ["train.steps=7"]).train.steps == 7
    assert load_config("decoder", ["train.batch=10", "data.seq_len=100", "train.tokens=2.5k"]).train.steps == 3


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_shrinks(name):
    config = load_config(name, ["model.layers=4", "model.width=64", "model.heads=4", "train.steps=20"])
    assert (config.model.head_size, config.parallel.tensor) == (16, 1)
    assert config.model.ffn_width <= 256
    assert config.optim.warmup_steps == (4 if config.model.norm_place == "post" else 1)


@pytest.mark.parametrize(
    "text",
    [
        "model:\n  layers: 3\noptim:\n  lr: 1e-3\ntrain:\n  precision: bf16\n  compile: false\n",
        b"\xef\xbb\xbfmodel:\r\n  layers: 3\r\n\r\noptim:\r\n  lr: 0.001\r\ntrain: {precision: bf16, compile: no}",
        "# Title\n---\nModel: {Layers: '3'}\noptim.lr: 1.0E-3\ntrain: {precision: BF16, compile: False}\ndata:\n",
        "model: {layers: 3}\noptim: {lr: .001}\ntrain: {precision: bf16, compile: off}".encode("utf-16"),
        '{"model": {"layers": 3.0}, "optim": {"lr": 1e-3}, "train": {"precision": "bf16", "compile": false}}',
    ],
)
def test_a_file_reads_the_same_however_it_was_typed(tmp_path, text):
    config = load_config(write(tmp_path, text))
    assert (config.model.layers, config.optim.lr, config.train.precision, config.train.compile) == (
        (3, 0.001, "bf16", False)
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.layer=3", "did you mean model.layers"),
        ("lr=3", "did you mean optim.lr"),
        ("model.layers", "not KEY=VALUE"),
        ("model.layers=two", "model.layers=two: should be a valid integer"),
        ("model.layers=2.5", "model.layers=2.5"),
        ("model.heads=0", "model.heads=0"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("model.position=rotary", "'rope', 'alibi'"),
        ("model.mixer=hyena", "package.module:Class"),
        ("model.width=100 model.heads=3", "model.width=100 cannot be divided among model.heads=3"),
        ("model.heads=4 model.kv_heads=3", "use 1, 2 or 4"),
        ("model.width=60 model.heads=4", "head_size=15 is odd"),
        ("model.mixer_options.gain=2", "is for a class of your own"),
        ("train.steps=5 train.tokens=9", "not both"),
        ("train.steps=5 optim.decay_steps=9", "longer than the run"),
        ("parallel.pipeline=2 parallel.zero=2", "use parallel.zero=1"),
    ],
)
def test_a_mistake_names_its_key(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("decoder", overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  widht: 3", "line 2: unknown key model.widht; did you mean model.width"),
        ("model:\n\twidth: 3", "spaces, not tabs"),
        ("model: {width: 64}\nmodel.width: 128", "line 2: model.width is set twice"),
        ("model: 3", "model is a section"),
        ("- a\n- b", "should hold keys and values"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: decodr", "did you mean decoder"),
        (b"run: {dir: caf\xe9}", "not UTF-8"),
        ("model: {mixer_options: &a {x: *a}}", "may nest"),
        ("model: " + "[" * 5000, "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(tmp_path, text))


def test_a_plug_ins_options_keep_their_types(tmp_path):
    path = write(tmp_path, "model: {mixer: 'lab:Mine', mixer_options: {a: 1, b: '1', c: 1e-3, d: [true, x]}}")
    options = load_config(path, ["model.mixer_options.e=2.5"]).model.mixer_options
    assert options == {"a": 1, "b": "1", "c": 0.001, "d": [True, "x"], "e": 2.5}


@given(st.text(min_size=1) | st.sampled_from(["010", "12:00:00", "no", "1e3", "~", "null", "a: b # c", "${x}"]))
def test_a_written_config_reads_back_the_same(tmp_path_factory, text):
    values = {"run.dir": text, "data.mix": {text: 2}, "model.ffn": "lab:Mine", "model.ffn_options": {"x": text}}
    config = load_config("llama-8b", values)
    assert load_config(write(tmp_path_factory.getbasetemp(), to_yaml(config))) == config
    assert config_from_dict(config.to_dict()) == config


def test_the_key_reference_is_in_step_with_the_schema():
    assert (ROOT / "docs" / "config-keys.md").read_text() == reference(), "run `make reference`"


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert not any(map(hub.is_name, ["nowhere", "runs/demo", "datasets/x", "mine/x", "mine", "./a/b", "a/b/c"]))
    assert all(map(hub.is_name, ["owner/model", "gpt2", "bert-base-uncased", "mine/x@main", "other@main"]))


def test_a_short_memory_does_not_cut_the_sequence_in_evaluation():
    def window(*keys):
        return for_evaluation(load_config("transformer-xl", ["data.seq_len=64", *keys])).model.window

    assert (window(), window("model.memory=64"), window("model.memory=8")) == (2100, 64, None)
    assert window("model.memory=8", "eval.same_length=true") == 8


def test_a_pretrained_model_is_not_evaluated_with_the_memory_of_another(tmp_path):
    (tmp_path / "hf").mkdir()
    write(tmp_path / "hf", '{"model_type": "llama"}', "config.json")
    assert for_evaluation(load_config("transformer-xl", {"model.pretrained": tmp_path / "hf"})).model.memory == 0
    write(tmp_path, to_yaml(load_config("transformer-xl")), "config.yaml")
    assert load_config("transformer-xl", {"model.pretrained": tmp_path}).eval.memory == 2100
