"""A run that was stored in version 1 of the formats must open in every later release. Never make it again."""

import shutil

import pytest
from support import ROOT, column

from manyheads.configs import load_config
from manyheads.train import evaluate, train


def test_a_stored_run_scores_as_it_did_and_goes_on_with_its_memory_and_data(tmp_path):
    run = shutil.copytree(ROOT / "tests/checkpoint/version-1", tmp_path / "run")
    data = [f"data.path={ROOT / 'tests/data/version-1'}"]
    assert evaluate(run, [*data, "eval.tokens=40"])["loss"] == pytest.approx(column(run, "valid_loss")[2], rel=1e-5)
    assert train(load_config(run, data))["step"] == 6
    assert column(run, "loss")[2:4] == pytest.approx([5.745764, 5.686328], rel=1e-5)
