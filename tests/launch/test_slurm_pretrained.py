"""On a real Slurm: continued pre-training on nodes that reach neither the hub nor its cache."""

import json
import os
import shutil

import pytest
from oracle import SMOL
from support import SHARED_DATA, manyheads

from manyheads.configs import load_config
from manyheads.data import prepare
from manyheads.train import evaluate

pytestmark = pytest.mark.slow

NOVELS = SHARED_DATA / "novels"


@pytest.mark.skipif(not NOVELS.exists(), reason="needs the novels")
def test_smollm2_learns_the_novels_with_its_default_recipe_and_the_hub_off(cluster, home, record_property):
    prepare([NOVELS / "train-03.jsonl.xz"], home / "data", valid=[NOVELS / "valid.jsonl.xz"], tokenizer=SMOL, workers=1)
    keys = [f"data.path={home / 'data'}", "data.seq_len=64", "eval.tokens=2048"]
    before = evaluate(SMOL, keys)["loss"]

    keys += [f"model.pretrained={SMOL}", "train.batch=8", "train.steps=5", "optim.decay_steps=0", "run.dir=run"]
    keys += ["slurm.gpus_per_node=0", "slurm.env.HF_HUB_OFFLINE=1", f"slurm.env.HF_HUB_CACHE={home / 'none'}"]
    submitted = manyheads("submit", "decoder", *keys, "--json", env=os.environ | {"HF_HUB_CACHE": str(home / "cache")})
    shutil.rmtree(home / "cache")
    cluster.drain()

    log = (home / "run" / "logs" / "train.log").read_text()
    assert cluster.field(str(json.loads(submitted.stdout)["job_id"]), "State") == "COMPLETED", log
    after = json.loads(manyheads("inspect", "run", "--json").stdout)["valid_loss"]
    record_property("losses", (before, after))
    assert after < before - 0.005
    name, commit = load_config("run").model.pretrained.split("@")
    assert (name, len(commit)) == (SMOL, 40)
    assert not (home / "run" / "pretrained").exists()
