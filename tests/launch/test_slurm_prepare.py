"""On a real Slurm: a dataset that a job array writes is the one that one machine writes."""

import json
import random

import pytest
from support import manyheads

pytestmark = pytest.mark.slow


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def arguments(home):
    rng = random.Random(0)
    (home / "texts").mkdir()
    for file in range(5):
        texts = (" ".join(rng.choices(["one", "two", "drei", "四"], k=rng.randint(1, 60))) for _ in range(300))
        (home / "texts" / f"{file}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return ["prepare", "texts", "--tokenizer=bytes", "--shard-tokens=5000"]


def test_a_job_array_writes_the_same_bytes_as_one_machine(cluster, home, arguments):
    manyheads(*arguments, "--out=here")
    out = """it's "a" $(touch pwned) %j"""
    on_slurm = [*arguments, "--out", out, "--slurm", "slurm.nodes=3", "slurm.cpus_per_rank=2", "--json"]
    result = json.loads(manyheads(*on_slurm, "slurm.options=--hold").stdout)
    assert result["tasks"] == 3
    assert "already has job" in manyheads(*on_slurm, status=2).stderr

    cluster.run("scontrol", "release", f"{result['array_job_id']},{result['job_id']}")
    cluster.drain()
    assert contents(home / out) == contents(home / "here")
    assert {path.name for path in home.iterdir()} == {"gate.py", "texts", "here", out, f"{out}.jobs"}
    assert json.loads(manyheads(*on_slurm).stdout)["job_id"] is None


def test_after_a_lost_task_the_same_command_completes_the_dataset(cluster, home, arguments):
    manyheads(*arguments, "--out=here")
    on_slurm = [*arguments, "--out=there", "--slurm", "slurm.nodes=2", "slurm.cpus_per_rank=1"]
    manyheads(*on_slurm, 'slurm.setup=test "$SLURM_ARRAY_TASK_ID" != 1')
    cluster.drain()
    assert "is unfinished" in (home / "there.jobs" / "finish.log").read_text()
    manyheads(*on_slurm)
    cluster.drain()
    assert contents(home / "there") == contents(home / "here")
