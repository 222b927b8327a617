import json
import os
import shutil

import pytest
from support import tiny

from manyheads.configs import UserError
from manyheads.train import lease, train


@pytest.fixture
def elsewhere(monkeypatch):
    """From now on this process is on another host, which shares only the file system."""
    monkeypatch.setattr(lease, "STALE_SECONDS", 2)
    return lambda: monkeypatch.setattr(lease, "_where", lambda: ["node-2", ""])


def test_a_second_job_on_a_live_run_is_refused(dataset, tmp_path):
    with lease.hold(tmp_path), pytest.raises(UserError, match=f"in use by process {os.getpid()}"):
        train(tiny(dataset, tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_copy_of_a_live_run_is_free(tmp_path):
    (tmp_path / "live").mkdir()
    with lease.hold(tmp_path / "live"):
        assert lease.holder(tmp_path / "live")
        assert lease.holder(shutil.copytree(tmp_path / "live", tmp_path / "copy")) is None


def test_a_job_on_another_host_sees_the_heartbeat(tmp_path, elsewhere, monkeypatch):
    with lease.hold(tmp_path):
        elsewhere()
        monkeypatch.setattr(lease, "STALE_SECONDS", 60)
        with pytest.raises(UserError, match="in use"), lease.hold(tmp_path):
            pass


@pytest.mark.slow
@pytest.mark.parametrize("other_host", [False, True])
def test_a_killed_jobs_lease_is_taken_over(tmp_path, elsewhere, other_host):
    with lease.hold(tmp_path):
        left = json.loads((tmp_path / ".lease-1").read_text())
    # Its process id has since gone to another process.
    (tmp_path / ".lease-1").write_text(json.dumps({**left, "started": left["started"] - 500}))
    if other_host:
        elsewhere()
    with lease.hold(tmp_path):
        assert [path.name for path in tmp_path.iterdir()] == [".lease-2"]
