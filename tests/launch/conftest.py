"""The cluster, and a place from which to submit to it."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import manyheads, tiny, tiny_arguments

from manyheads.train import train

from .slurm_cluster import Cluster, obstacle
from .submitted import Submitted

PLUGIN = Path(__file__).with_name("gate.py")


@pytest.fixture(scope="session")
def _daemons():
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # Not under pytest's folder, as the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        cluster = Cluster(Path(folder).resolve())
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with the plug-in in it, and none of the developer's own Slurm settings."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_", "SRUN_", "SALLOC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MANYHEADS_SITE", "")
    # The nodes claim far more CPUs than the machine has.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    shutil.copy(PLUGIN, tmp_path)
    return tmp_path


@pytest.fixture
def cluster(_daemons, home, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(_daemons.conf))
    yield _daemons
    _daemons.cancel_all()
    _daemons.repair()


@pytest.fixture(scope="session")
def reference(dataset, tmp_path_factory):
    """The tiny run, unbroken and in one process."""
    run = tmp_path_factory.mktemp("reference")
    train(tiny(dataset, run))
    return run


@pytest.fixture(scope="session")
def gated_reference(dataset, tmp_path_factory):
    """The same with the plug-in, which this process must not import."""
    folder = tmp_path_factory.mktemp("gated-reference")
    shutil.copy(PLUGIN, folder)
    manyheads("train", *tiny_arguments(dataset, "run", "model.ffn=gate:Gate"), cwd=folder)
    return folder / "run"


@pytest.fixture
def submit(cluster, home, dataset):
    """Submits the tiny run on CPUs. With `gated`, its first start waits at step 4, having saved step 2."""

    def submit(*overrides, name="run", gated=False):
        run, gate = home / name, Path(tempfile.mkdtemp(prefix="gate-", dir=home))
        gating = ["model.ffn=gate:Gate", "checkpoint.every=2", f"slurm.env.GATE={gate}"] if gated else []
        arguments = tiny_arguments(dataset, run, "slurm.gpus_per_node=0", *gating, *overrides)
        return Submitted(str(json.loads(manyheads("submit", *arguments, "--json").stdout)["job_id"]), run, gate)

    return submit
