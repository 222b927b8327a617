import errno
import json
import os
import pickle
import shutil

import pytest
import torch
from support import checkpoints, column, read_metrics, tiny

from manyheads.checkpoint import save, store
from manyheads.configs import Failure, UserError, load_config
from manyheads.infer import load
from manyheads.train import train


def steps(run):
    return [store.step_of(folder) for folder in checkpoints(run)]


def test_pruning_goes_by_step_and_spares_milestones_and_the_start_of_the_decay(dataset, tmp_path):
    keys = "train.steps=14", "optim.decay_steps=7", "checkpoint.every=1", "checkpoint.milestone_every=4"
    train(tiny(dataset, tmp_path, *keys, "checkpoint.keep=5"))
    assert steps(tmp_path) == [4, 7, 8, 10, 11, 12, 13, 14]
    for folder in checkpoints(tmp_path):
        os.utime(folder, (1, 1))
    store.prune(tmp_path, 2)
    assert steps(tmp_path) == [4, 7, 8, 12, 13, 14]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 6


def test_the_clock_also_triggers_saves(dataset, tmp_path):
    train(tiny(dataset, tmp_path, "checkpoint.every=0", "checkpoint.minutes=1e-9", "checkpoint.keep=99"))
    assert steps(tmp_path) == list(range(1, 11))


def test_a_full_disk_stops_the_run_and_loses_only_the_steps_since_the_last_checkpoint(dataset, tmp_path, monkeypatch):
    write = save.save_file

    def write_until_full(tensors, path, _metadata):
        write(tensors, path)
        if "step-00000004" in str(path) and "second" in path.name:
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = tiny(dataset, tmp_path / "run", "checkpoint.every=2", "checkpoint.keep=1")
    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"could not save .*00000004 .*No space left"):
        patch.setattr(save, "save_file", write_until_full)
        train(config)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000002"]
    kept = read_metrics(tmp_path / "run")[:2]
    train(config)
    train(tiny(dataset, tmp_path / "unbroken"))
    assert read_metrics(tmp_path / "run")[:2] == kept
    assert column(tmp_path / "run", "loss") == column(tmp_path / "unbroken", "loss")


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    train(tiny(dataset, run, "train.stop_at=2"))
    return run


def test_nothing_in_a_checkpoint_is_a_pickle(trained, monkeypatch):
    for owner, name in (pickle, "load"), (pickle, "loads"), (torch, "load"):
        monkeypatch.setattr(owner, name, None)
    assert load(trained).generate("a", 3, temperature=0)
    assert {path.suffix for path in checkpoints(trained)[-1].iterdir()} == {".json", ".safetensors", ".yaml"}


def test_everyone_who_may_read_the_run_may_read_its_checkpoints(trained):
    assert {path.stat().st_mode for path in checkpoints(trained)[-1].iterdir()} == {
        (trained / "config.yaml").stat().st_mode
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "upgrade manyheads"), ({"files": {"../x": {"bytes": 0, "sha256": ""}}}, "own files")],
)
def test_a_manifest_from_the_future_or_pointing_outside_is_refused(trained, tmp_path, change, message):
    folder = shutil.copytree(checkpoints(trained)[-1], tmp_path / "checkpoint")
    manifest = {**json.loads((folder / "manifest.json").read_text()), **change}
    del manifest["sha256"]
    (folder / "manifest.json").write_text(json.dumps({**manifest, "sha256": store._digest(manifest)}))
    with pytest.raises(UserError, match=message):
        load(folder)


def test_a_checkpoint_imports_only_plug_ins_that_the_user_has_trained_with(dataset, tmp_path, monkeypatch):
    train(tiny(dataset, tmp_path / "run", "model.mixer=mylab:RunningMean", "train.steps=2"))
    text = load(tmp_path / "run").generate("a", 5, temperature=0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "someone else"))
    with pytest.raises(UserError, match=r"mylab:RunningMean.*--trust-code"):
        load(tmp_path / "run")
    assert load(tmp_path / "run", trust_code=True).generate("a", 5, temperature=0) == text


def test_a_folder_with_the_users_own_files_is_not_overwritten(dataset, tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    with pytest.raises(UserError, match="would be overwritten"):
        train(load_config(tmp_path / "config.yaml", {"run.dir": tmp_path, "data.path": dataset}))
