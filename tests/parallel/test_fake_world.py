"""A step of a large model on a large job, traced with tensors that have no values and ranks that do not exist."""

import json
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow


def test_a_step_of_llama_70b_on_512_ranks_can_be_traced():
    """A process has one default group, so the fake one gets a process of its own."""
    program = "import json, fake_world; print(json.dumps([fake_world.trace('llama-70b', 512, r) for r in (0, 511)]))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT / "tests")
    assert done.returncode == 0, done.stderr
    first, last = json.loads(done.stdout)
    assert (first["layers"], last["layers"]) == ([0, 20], [62, 81])
    for rank in first, last:
        assert rank["parameters"] == rank["with_gradients"] == rank["arithmetic"]
        assert rank["updated"] == pytest.approx(rank["parameters"] / 16, abs=2)
