"""What was stored in version 1 of the formats must open in every later release. Never make it again."""

import shutil

import pytest
from support import ROOT, checkpoints, column, tiny

from manyheads.checkpoint import store
from manyheads.configs import load_config
from manyheads.data import describe, dump
from manyheads.train import evaluate, train


def test_a_stored_run_scores_as_it_did_and_goes_on_with_its_memory_and_data(tmp_path):
    run = shutil.copytree(ROOT / "tests/checkpoint/version-1", tmp_path / "run")
    data = [f"data.path={ROOT / 'tests/data/version-1'}"]
    assert evaluate(run, [*data, "eval.tokens=40"])["loss"] == pytest.approx(column(run, "valid_loss")[2], rel=1e-5)
    assert train(load_config(run, data))["step"] == 6
    assert column(run, "loss")[2:4] == pytest.approx([5.745764, 5.686328], rel=1e-5)


def test_a_run_from_before_muon_had_bands_goes_on_without_them(dataset, tmp_path):
    def config(run, *keys):
        return tiny(dataset, tmp_path / run, "model.width=256", "model.layers=1", "train.steps=4", *keys)

    train(config("old", "optim.muon_rows=0", "train.stop_at=1"))
    (folder,) = checkpoints(tmp_path / "old")
    manifest = store.read_manifest(folder)
    del manifest.config["optim"]["muon_rows"]
    folder.rename(store.partial(folder))
    (store.partial(folder) / store.MANIFEST).unlink()
    store.commit(folder, manifest)
    for run in config("old", "train.stop_at=2"), config("old"), config("whole", "optim.muon_rows=0"), config("new"):
        train(run)
    assert column(tmp_path / "old", "loss") == column(tmp_path / "whole", "loss") != column(tmp_path / "new", "loss")


def test_stored_adapters_find_their_model_and_go_on(tmp_path):
    run = shutil.copytree(ROOT / "tests/checkpoint/version-1-lora", tmp_path / "run")
    data = f"data.path={ROOT / 'tests/data/version-1-kinds/chats'}"
    assert evaluate(run, [data])["loss"] == pytest.approx(5.302091, rel=1e-5)
    train(load_config(run, [data, "train.stop_at=4"]))
    assert column(run, "loss")[2:] == pytest.approx([5.302092, 5.283365], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("chats", {"prompt": "c ", "completion": "d"}),
        ("preferences", {"prompt": "a ", "chosen": "b", "rejected": "cd"}),
        ("prompts", {"prompt": "ab"}),
        ("labels", {"text": "c", "label": "no"}),
        ("tags", {"tokens": ["a", "B"], "tags": ["lower", "upper"]}),
        ("images", {"image": {"height": 2, "width": 2, "channels": 3}, "label": "red"}),
        ("captions", {"image": {"height": 2, "width": 2, "channels": 3}, "text": "red"}),
    ],
)
def test_a_stored_dataset_of_each_kind_has_its_records(kind, last):
    folder = ROOT / "tests/data/version-1-kinds" / kind
    assert describe(folder, verify=True)["records"] == kind
    assert list(dump(folder, "train"))[-1] == last
