"""An interrupted run is the unbroken run."""

import json
import shlex
import shutil

import pytest
import torch
from support import (
    ADAPTIVE,
    KINDS,
    ROOT,
    TRANSFORMER,
    XL,
    assert_identical,
    assert_same_run,
    assert_same_tensors,
    checkpoints,
    column,
    manyheads,
    read_metrics,
    read_tensors,
    tiny,
    tiny_arguments,
    train_all,
)

from manyheads.configs import Diverged, UserError, load_config
from manyheads.data import describe
from manyheads.train import train
from manyheads.train.inspection import batch_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, ["parallel.zero=1"]),
        (3, ["parallel.zero=2", "parallel.zero=3"]),
        (4, ["parallel.tensor=2 parallel.pipeline=2"]),
    ],
)
def test_stopped_three_times_a_run_is_bit_identical(make_dataset, pairs, tmp_path, ranks, layouts):
    dataset = make_dataset(1, documents=9)
    epoch = describe(dataset)["tokens"] // (7 * 15)
    assert 2 < epoch < 6, "the second stop should fall just before the end of an epoch, with two more to come"
    precisions = ["fp32", "bf16", *["fp16"] * (ranks == 1)]
    cases = [(dataset, f"train.precision={precision} {layout}") for precision in precisions for layout in layouts]
    cases += [(dataset, f"{XL} train.precision=bf16 eval.every=4 {layouts[0]}"), (pairs, f"{TRANSFORMER} {layouts[0]}")]
    configs = []
    for index, (data, case) in enumerate(cases):
        keys = [*case.split(), "train.steps=16", "model.dropout=0.1", "train.deterministic=true"]
        keys += ["model.tie_embeddings=true", "train.micro_batch=2"]
        stops = (1, epoch, 11, 16) if index < len(cases) - 2 else (1, 11, 16)
        configs += [tiny(data, tmp_path / f"resumed {index}", *keys, f"train.stop_at={step}") for step in stops]
        # It is not evaluated on the way, which must make no difference to a memory.
        configs.append(tiny(data, tmp_path / f"unbroken {index}", *keys, "eval.every=0"))
    train_all(ranks, configs)
    for index in range(len(cases)):
        assert_identical(tmp_path / f"resumed {index}", tmp_path / f"unbroken {index}")


@pytest.mark.slow
def test_a_run_passes_through_four_layouts(dataset, pairs, tmp_path):
    runs = {
        name: (f"optim.name={name}", "model.tie_embeddings=true", "checkpoint.every=1") for name in ("muon", "adamw")
    }
    runs["xl"], runs["pairs"] = f"{XL} {ADAPTIVE}".split(), [*TRANSFORMER.split(), f"data.path={pairs}"]
    # At a rate too small to move a weight, and with moments that forget nothing, steps leave the state as it is.
    still = (
        "train.precision=bf16",
        "optim.lr=1e-30",
        *(f"optim.{key}=0.9999999999999999" for key in ("beta1", "beta2", "momentum")),
    )
    train_all(1, [tiny(dataset, tmp_path / "parent", "train.precision=bf16", "train.stop_at=2")])
    runs["bf16"] = (*still, f"run.branch_from={tmp_path / 'parent'}")
    legs = [(1, 3, ""), (4, 5, "parallel.tensor=2 parallel.pipeline=2"), (3, 8, "parallel.zero=3"), (1, 10, "")]
    for ranks, stop, layout in legs:
        leg = [f"train.stop_at={stop}", *layout.split()]
        train_all(ranks, [tiny(dataset, tmp_path / name, *keys, *leg) for name, keys in runs.items()])

    for name in "muon", "adamw", "xl", "pairs":
        train(tiny(dataset, tmp_path / "unbroken" / name, *runs[name]))
        assert_same_run(tmp_path / name, tmp_path / "unbroken" / name)
    first, last = (checkpoints(tmp_path / name)[-1] for name in ("parent", "bf16"))
    for kind in KINDS:
        torch.testing.assert_close(read_tensors(last, kind), read_tensors(first, kind), rtol=0, atol=1e-15)
    assert any(not torch.equal(weight, weight.bfloat16().float()) for weight in read_tensors(last).values())


@pytest.fixture(scope="module")
def unbroken(dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(tiny(dataset, run, "checkpoint.every=2", "checkpoint.keep=9", "log.layers_every=5"))
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    """A copy of it that was killed after its last step, having saved up to step 8."""
    shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(checkpoints(tmp_path / "run")[-1])
    return tmp_path / "run"


def test_metrics_and_tensorboard_show_each_step_once(run, unbroken):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 11, "lo')
    train(load_config(run / "config.yaml"))
    assert_identical(run, unbroken)
    events = [event for path in sorted((run / "tensorboard").iterdir()) for event in EventFileLoader(str(path)).Load()]
    values = [(value.tag, event.step, value.tensor.float_val[0]) for event in events for value in event.summary.value]
    assert [(step, loss) for tag, step, loss in values if tag == "loss"] == [
        (row["step"], pytest.approx(row["loss"])) for row in read_metrics(run)
    ]
    last = {tag: value for tag, step, value in values if step == 10}
    weights = read_tensors(checkpoints(run)[-1])
    block = torch.cat([weight.flatten() for name, weight in weights.items() if name.startswith("blocks.1.")])
    assert last["layer_weight_norm/blocks.1"] == pytest.approx(float(block.norm()))
    by_layer = [value**2 for tag, value in last.items() if tag.startswith("layer_grad_norm/")]
    assert (len(by_layer), sum(by_layer)) == (4, pytest.approx(last["grad_norm"] ** 2, rel=1e-5))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights-00000.safetensors", flip_a_bit),
        ("second_moments-00000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-5])),
        ("manifest.json", flip_a_bit),
        ("tensors.json", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, unbroken, caplog, name, damage):
    damage(checkpoints(run)[-1] / name)
    train(load_config(run / "config.yaml"))
    assert_identical(run, unbroken)
    assert f"step-00000008 is damaged: {name}" in caplog.text
    assert (run / "checkpoints" / "step-00000008.damaged").is_dir()


@pytest.mark.parametrize("ruin", [lambda folder: flip_a_bit(folder / "weights-00000.safetensors"), shutil.rmtree])
def test_with_no_good_checkpoint_a_run_never_starts_over(run, ruin):
    for folder in checkpoints(run):
        ruin(folder)
    for _ in range(2):
        with pytest.raises(UserError, match="no good checkpoint"):
            train(load_config(run / "config.yaml"))
    assert len(read_metrics(run)) == 10


def test_rerunning_a_finished_run_does_nothing(unbroken, caplog):
    def files():
        return {path: path.stat().st_mtime_ns for path in unbroken.rglob("*") if path.is_file()}

    before, result = files(), train(load_config(unbroken / "config.yaml"))
    assert files() == before
    assert "has already finished" in caplog.text
    assert (result["step"], result["valid_loss"]) == (10, column(unbroken, "valid_loss")[-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.layers=3", "model.layers was 2 and is now 3"),
        ("run.seed=5", "run.seed was 0 and is now 5"),
        ("train.batch=8", "train.batch was 7 and is now 8"),
        ("optim.lr=0.5", "optim.lr was 0.01 and is now 0.5"),
        ("train.steps=9", "train.steps was 10 and is now 9"),
    ],
)
def test_a_change_that_makes_another_run_is_refused(unbroken, change, message):
    with pytest.raises(UserError, match=f"(?s){message}.*run.branch_from"):
        train(load_config(unbroken / "config.yaml", [change]))


def test_data_are_known_by_their_contents(run, unbroken, dataset, make_dataset, tmp_path):
    with pytest.raises(UserError, match=f"data.path was {dataset} and is now"):
        train(load_config(run / "config.yaml", {"data.path": make_dataset(2)}))
    train(load_config(run / "config.yaml", {"data.path": shutil.copytree(dataset, tmp_path / "moved")}))
    assert_identical(run, unbroken)


def test_a_run_lengthened_before_its_decay_is_the_longer_run(dataset, tmp_path):
    train(tiny(dataset, tmp_path / "short", "train.stop_at=5"))
    for name in "short", "long":
        train(tiny(dataset, tmp_path / name, "train.steps=15"))
    assert_identical(tmp_path / "short", tmp_path / "long")


def test_a_finished_run_can_be_lengthened_and_keeps_its_model(dataset, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for stop in 15, 40, 40:
        assert train(tiny(dataset, run, "train.steps=40", "checkpoint.keep=1", f"train.stop_at={stop}"))["step"] == stop
    assert read_metrics(run)[:10] == read_metrics(unbroken)
    assert [folder.name[-2:] for folder in checkpoints(run)] == ["06", "10", "24", "40"]


def test_a_branch_from_before_the_decay_is_the_longer_run(dataset, unbroken, tmp_path):
    train(tiny(dataset, tmp_path / "branch", "train.steps=15", f"run.branch_from={checkpoints(unbroken)[2]}"))
    train(tiny(dataset, tmp_path / "long", "train.steps=15"))
    assert column(tmp_path / "branch", "step") == list(range(7, 16))
    assert column(tmp_path / "branch", "loss") == column(tmp_path / "long", "loss")[6:]
    assert_same_tensors(checkpoints(tmp_path / "branch")[-1], checkpoints(tmp_path / "long")[-1])


def test_a_branch_may_change_data_batch_and_optimizer_and_outlives_its_parent(make_dataset, dataset, run, tmp_path):
    other = make_dataset(3, words="ONE TWO THREE")
    mix = f"data.mix={json.dumps({str(dataset): 1, str(other): 3})}"
    keys = [f"run.dir={tmp_path / 'branch'}", f"run.branch_from={run}", mix, "train.batch=4", "optim.name=adamw"]
    config = load_config(run / "config.yaml", [*keys, "train.steps=14", "train.patience=2"])
    train(config.replace({"train.stop_at": 11}))
    shutil.rmtree(run)
    result = train(config)
    assert column(tmp_path / "branch", "step") == list(range(9, 15))
    assert {path: source["tokens"] for path, source in result["sources"].items()} == {
        str(dataset): 8 * 7 * 15 + 6 * 15,
        str(other): 6 * 3 * 15,
    }
    losses = [result["sources"][str(path)]["valid_loss"] for path in (dataset, other)]
    assert result["valid_loss"] == pytest.approx(0.25 * losses[0] + 0.75 * losses[1])


@pytest.mark.parametrize(
    ("change", "message"), [("model.heads=2", "model.heads was 4 and is now 2"), ("train.steps=10", "ends before")]
)
def test_a_branch_that_cannot_work_is_refused(dataset, unbroken, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        train(tiny(dataset, tmp_path, "train.steps=20", f"run.branch_from={unbroken}", change))


def test_a_branch_takes_over_skipped_batches_and_the_position_table_and_resumes(dataset, tmp_path):
    learned = "model.position=learned"
    train(tiny(dataset, tmp_path / "parent", learned, "data.skip_batches=3", "train.stop_at=4"))
    for stop in 6, 10:
        keys = learned, "data.seq_len=8", f"run.branch_from={tmp_path / 'parent'}", f"train.stop_at={stop}"
        assert train(tiny(dataset, tmp_path / "branch", *keys))["step"] == stop


def test_a_moved_runs_configs_name_it_even_without_its_marker(run):
    (run / "run.json").unlink()
    for path in run, run / "config.yaml", checkpoints(run)[0] / "config.yaml":
        assert load_config(path).run.dir == str(run)


def test_a_run_that_blows_up_near_its_end_has_not_finished(dataset, tmp_path):
    with pytest.raises(Diverged, match="lower learning rate"):
        train(tiny(dataset, tmp_path, "optim.lr=1e6"))


def test_a_step_with_non_finite_gradients_is_skipped_and_counted(dataset, tmp_path, capsys):
    faulty = "model.mixer=mylab:Faulty", "model.mixer_options={fault: nan, after: 3, times: 1}"
    result = train(tiny(dataset, tmp_path, *faulty, "checkpoint.every=1", "checkpoint.keep=9", "train.precision=bf16"))
    assert result["skipped_steps"] == 1
    assert [row["step"] for row in read_metrics(tmp_path) if row["grad_norm"] is None] == [3]
    assert_same_tensors(*checkpoints(tmp_path)[:2])
    assert "step 3 is skipped" in capsys.readouterr().err


def test_fp16_lowers_its_loss_scale_until_the_gradients_fit(dataset, tmp_path):
    result = train(tiny(dataset, tmp_path, "train.precision=fp16", "train.batch=1", "data.seq_len=2", "train.steps=12"))
    assert result["skipped_steps"] > 0
    assert column(tmp_path, "loss_scale")[-1] == 2 ** (16 - result["skipped_steps"])
    assert all(weight.isfinite().all() for weight in read_tensors(checkpoints(tmp_path)[-1]).values())


@pytest.mark.slow
def test_a_diverged_run_stops_and_its_advice_works(dataset, tmp_path):
    faulty = "model.mixer=mylab:Faulty", "model.mixer_options={fault: nan, after: 13}"
    keys = "train.steps=20", "train.patience=5", "checkpoint.every=2", "checkpoint.keep=1", "optim.decay_steps=0"
    folder = ROOT / "tests"
    error = manyheads(
        "train", *tiny_arguments(dataset, tmp_path / "a run", *faulty, *keys), status=3, cwd=folder
    ).stderr
    assert "since step 13" in error
    assert len(read_metrics(tmp_path / "a run")) == 17

    manyheads(*shlex.split(error.splitlines()[-1])[1:], cwd=folder)
    assert column(tmp_path / "a run-branch", "step") == list(range(11, 21))
    assert batch_text(tmp_path / "a run-branch", 11) == batch_text(tmp_path / "a run", 18)
