import csv
import json

import pytest
from support import column, manyheads

pytestmark = pytest.mark.slow


def test_a_sweep_goes_on_from_one_job_array_to_the_next_past_a_failed_run(cluster, home, dataset):
    keys = [f"data.path={dataset}", "data.seq_len=16", "train.batch=4", "optim.warmup_steps=3"]
    # The first run's job fails before it starts, so the second has no checkpoint, and the third branches from that.
    keys += ["slurm.gpus_per_node=0", "slurm.setup=if mkdir once; then exit 1; fi"]
    folder = home / "a $weep 100%"
    command = ["sweep", "decoder", *keys, "--sizes=16k", "--budgets=8e7,1.6e8,3.2e8", "--out", folder, "--slurm"]
    assert json.loads(manyheads(*command, "--json").stdout)["pending"] == 3
    assert "already has job" in manyheads(*command, status=2).stderr
    cluster.drain()

    runs = json.loads(manyheads("sweep", "--out", folder, "--dry-run", "--json").stdout)["runs"]
    assert [run["state"] for run in runs] == ["failed", "finished", "finished"]
    assert [column(folder / run["run"], "step")[0] for run in runs[1:]] == [1, round(0.8 * runs[1]["steps"]) + 1]
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    assert [float(row["loss"]) for row in rows] == [run["loss"] for run in runs[1:]]
