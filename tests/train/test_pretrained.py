"""Runs that start from someone else's weights, or leave some alone, and their way back out."""

import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
from oracle import TEXTS, saved_model, stored_tensors, their_greedy_text, their_model, their_tokenizer
from support import assert_same_run, checkpoints, column, read_tensors, tiny, train_all

from manyheads.checkpoint.export import export
from manyheads.configs import UserError, load_config
from manyheads.data import Dataset, Validation, prepare
from manyheads.infer import load
from manyheads.train import evaluate, preflight, train

pytestmark = pytest.mark.slow

SHORT = ["data.seq_len=15", "train.batch=7", "train.steps=4", "train.precision=fp32", "train.compile=false"]
SHORT += ["optim.lr=0.01", "optim.clip=0.1", "eval.tokens=100"]
# The embedding, and with it the tied head; and the whole of the first of two stages.
FIRST_HALF = "train.freeze=head.weight,blocks.0"
SCATTERED = "train.freeze=*.bias,blocks.{0..1}.mixer.[qk],blocks.1.ffn_norm"
# By name: the family, what makes it another run, and its layout on four ranks.
RUNS = {
    "joined": ("gpt_neox", [], ["parallel.tensor=2", "parallel.pipeline=2"]),
    "transposed": ("gpt2", ["model.vocab_size=300"], ["parallel.tensor=2", "parallel.zero=3"]),
    "wide": ("olmo2", [], ["parallel.tensor=2", "parallel.zero=2"]),
    "idle first": ("llama", [FIRST_HALF], ["parallel.pipeline=2"]),
    "idle last": ("llama", ["train.freeze=blocks.1,head.norm", "optim.name=muon"], ["parallel.pipeline=2"]),
    "idle split": ("llama", [FIRST_HALF], ["parallel.pipeline=2", "parallel.tensor=2"]),
    "scattered": ("llama", [SCATTERED, "optim.name=muon"], ["parallel.tensor=2", "parallel.zero=2"]),
    "sharded": ("llama", [FIRST_HALF], ["parallel.zero=3", "train.micro_batch=1", "train.recompute=full"]),
}


def continued(model, dataset, run, *overrides):
    return load_config("decoder", [f"model.pretrained={model}", f"data.path={dataset}", f"run.dir={run}", *overrides])


def their_loss(model, dataset, seq_len=15):
    split = Validation(Dataset(dataset), seq_len=seq_len)
    rows = split.rows(range(len(split)))
    inputs, targets = torch.from_numpy(rows.inputs).long(), torch.from_numpy(rows.targets).long()
    logits = model(inputs).logits.detach()
    return float(torch.nn.functional.cross_entropy(logits[targets >= 0], targets[targets >= 0]))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for case in {case for case, *_ in RUNS.values()}:
        saved_model(case, folder / case, std=0.2)
    return folder


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    """With a SentencePiece model of its own."""
    folder = tmp_path_factory.mktemp("prose")
    prepare([json.encoder.__file__], folder / "out", valid=[json.scanner.__file__], vocab_size=400, workers=1)
    return folder / "out"


@pytest.fixture(scope="module")
def runs(models, dataset, prose, tmp_path_factory):
    """Each of RUNS alone; and on four ranks for three steps, then alone to its end."""
    folder = tmp_path_factory.mktemp("runs")

    def config(name, place, *more):
        case, own, _ = RUNS[name]
        return continued(models / case, dataset, folder / place / name, *SHORT, *own, *more)

    spread = [config(name, "spread", "train.stop_at=3", *layout) for name, (*_, layout) in RUNS.items()]
    decoder = tiny(prose, folder / "decoder", "model.kv_heads=2", "parallel.tensor=2", "parallel.pipeline=2")
    train_all(4, [*spread, decoder])
    train_all(1, [config(name, place) for name in RUNS for place in ("alone", "spread")])
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_any_layout_starts_from_the_same_weights_and_resumes_on_another(runs, name):
    assert_same_run(runs / "spread" / name, runs / "alone" / name)


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("sharded", ("embed_tokens", "layers.0.")),
        ("idle last", ("layers.1.", "model.norm")),
        ("scattered", ("bias", "q_proj", "k_proj", "1.post_attention")),
    ],
)
def test_just_the_frozen_weights_come_back_unchanged(runs, models, name, frozen, tmp_path):
    export(runs / "spread" / name, tmp_path / "out")
    before, after = stored_tensors(models / "llama"), stored_tensors(tmp_path / "out")
    assert before.keys() == after.keys()
    unchanged = {key for key in before if before[key].equal(after[key])}
    assert unchanged == {key for key in before if any(part in key for part in frozen)}


def test_a_16_bit_run_keeps_frozen_weights_exact_and_a_branch_thaws_them(models, dataset, tmp_path):
    train(continued(models / "llama", dataset, tmp_path / "a", *SHORT, "train.precision=bf16", FIRST_HALF))
    original, saved = stored_tensors(models / "llama")["model.embed_tokens.weight"], checkpoints(tmp_path / "a")[-1]
    assert read_tensors(saved)["embedding.tokens.weight"].equal(original)
    assert "embedding.tokens.weight" not in read_tensors(saved, "first_moments")
    branch = [f"run.dir={tmp_path / 'b'}", f"run.branch_from={saved}", "train.freeze=[]", "train.steps=6"]
    train(load_config(tmp_path / "a", branch))
    assert not read_tensors(checkpoints(tmp_path / "b")[-1])["embedding.tokens.weight"].equal(original)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [("embedding,block.0", "block.0 matches no weight.*blocks.0.mixer.q"), ("*", "nothing to train"), ("{a", "brace")],
)
def test_a_bad_pattern_is_refused_before_the_run_begins(dataset, tmp_path, pattern, named):
    with pytest.raises(UserError, match=named):
        train(tiny(dataset, tmp_path / "run", f"train.freeze={pattern}"))
    assert not (tmp_path / "run").exists()


def test_a_decoder_from_tensor_2_x_pipeline_2_is_the_same_in_transformers(runs, prose, tmp_path, record_property):
    assert export(runs / "decoder", tmp_path / "out")["architecture"] == "Qwen3ForCausalLM"
    theirs, tokenizer, ours = their_model(tmp_path / "out"), their_tokenizer(tmp_path / "out"), load(runs / "decoder")
    loss = column(runs / "decoder", "valid_loss")[-1]
    record_property("losses", (loss, their_loss(theirs, prose)))
    assert their_loss(theirs, prose) == pytest.approx(loss, rel=1e-5)
    assert evaluate(tmp_path / "out", [f"data.path={prose}"])["loss"] == pytest.approx(loss, rel=1e-5)
    for text in TEXTS:
        assert tokenizer(text, add_special_tokens=False).input_ids == ours.tokenizer.encode(text)
    assert tokenizer("def").input_ids == ours.start(ours.tokenizer.encode("def"))
    text = their_greedy_text(theirs, tokenizer, "def", 8)
    assert ours.generate("def", 8, temperature=0) == load(tmp_path / "out").generate("def", 8, temperature=0) == text


def test_a_hugging_face_folder_is_evaluated_like_a_checkpoint(models, dataset):
    loss = evaluate(models / "gpt2", [f"data.path={dataset}"])["loss"]
    assert loss == pytest.approx(their_loss(their_model(models / "gpt2"), dataset, 64), rel=1e-5)


def test_the_model_sets_the_architecture_and_a_gentle_recipe_that_the_user_can_change(models):
    config = load_config("llama-8b", [f"model.pretrained={models / 'gpt2'}", "train.steps=500"])
    assert (config.model.width, config.model.kv_heads, config.model.rope_base) == (48, 6, 10_000)
    assert (config.data.seq_len, config.model.dropout) == (64, 0)
    assert (config.optim.name, config.optim.warmup_steps, config.optim.lr) == ("adamw", 50, 0.000173)
    config = load_config("decoder", [f"model.pretrained={models / 'gpt2'}", "optim.name=muon", "model.dropout=0.1"])
    assert (config.optim.name, config.model.dropout) == ("muon", 0.1)


def test_a_run_resumes_after_its_source_is_gone(models, dataset, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(models / "olmo2", "base")
    train(continued("base", dataset, "run", *SHORT, "train.stop_at=2"))
    shutil.rmtree("base")
    train(continued("base", dataset, "run", *SHORT))
    assert_same_run(tmp_path / "run", runs / "alone" / "wide", tolerance=0)
    with pytest.raises(UserError, match=r"model\.pretrained was"):
        train(continued(models / "olmo2", dataset, "run", *SHORT))


def test_one_of_our_runs_gives_only_its_weights(runs, prose, tmp_path):
    config = continued(runs / "decoder", prose, tmp_path / "run", *SHORT, "optim.lr=1e-12", "eval.tokens=null")
    for _ in range(2):
        result = train(config)
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4]
    assert result["valid_loss"] == pytest.approx(column(runs / "decoder", "valid_loss")[-1], rel=1e-5)
    assert load_config(tmp_path / "run").model.pretrained == str(checkpoints(runs / "decoder")[-1])


def test_a_checkpoint_cannot_bring_code_along(dataset, tmp_path):
    (tmp_path / "config.yaml").write_text("model: {mixer: 'theirs:Mixer', mixer_options: {a: 1}, layers: 3}")
    model = continued(tmp_path, dataset, tmp_path / "run").model
    assert (model.layers, model.mixer, model.mixer_options) == (3, "attention", {})


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.layers=3", "model.layers was 2 and is now 3"),
        ("data.seq_len=65", "longer than the learned position table"),
        ("model.parameters=1M", "not both"),
        ("model.pretrained=/nowhere", "/nowhere does not exist"),
        ("data.path={prose}", "another tokenizer.*--tokenizer"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(models, dataset, prose, tmp_path, override, named):
    with pytest.raises(UserError, match=named):
        preflight.check_training(continued(models / "gpt2", dataset, tmp_path, override.format(prose=prose)))


def test_added_tokens_get_the_mean_of_their_old_spelling(models, tmp_path):
    shutil.copytree(models / "gpt_neox", tmp_path / "tokenizer")
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer" / "tokenizer.json"))
    library.add_tokens(["cat", "bird"])
    library.save(str(tmp_path / "tokenizer" / "tokenizer.json"))
    (text := tmp_path / "a.txt").write_text("the cat sees a bird. " * 50)
    prepare([text], tmp_path / "data", valid=[json.scanner.__file__], tokenizer=tmp_path / "tokenizer", workers=1)
    with pytest.raises(UserError, match="another tokenizer"):
        evaluate(models / "gpt_neox", [f"data.path={tmp_path / 'data'}"])

    tables = "train.freeze=embedding,head.weight"
    train(continued(models / "gpt_neox", tmp_path / "data", tmp_path / "run", *SHORT, tables))
    export(tmp_path / "run", tmp_path / "out")
    before, after = stored_tensors(models / "gpt_neox"), stored_tensors(tmp_path / "out")
    for name in "gpt_neox.embed_in.weight", "embed_out.weight":
        new = [before[name][list(word)].mean(0, keepdim=True) for word in (b"cat", b"bird")]
        torch.testing.assert_close(after[name], torch.cat([before[name], *new]))
    assert their_tokenizer(tmp_path / "out")("a bird").input_ids == [*b"a ", 258]


def test_the_checks_do_not_load_torch(models, dataset, tmp_path):
    program = (
        "import sys; from manyheads.configs import load_config; from manyheads.train import preflight;"
        "preflight.check_weights(preflight.check_training(load_config('decoder', sys.argv[1:]))[0]);"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    keys = [f"model.pretrained={models / 'llama'}", f"data.path={dataset}", f"run.dir={tmp_path}"]
    assert subprocess.run([sys.executable, "-P", "-c", program, *keys]).returncode == 0
