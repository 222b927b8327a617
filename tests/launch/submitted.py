"""A run that a test has submitted, seen as its user would see it."""

import json
from pathlib import Path
from typing import NamedTuple

from support import checkpoints, manyheads, wait_until


class Submitted(NamedTuple):
    job: str
    run: Path
    gate: Path

    @property
    def log(self):
        return (self.run / "logs" / "train.log").read_text()

    @property
    def status(self):
        (only,) = json.loads(manyheads("status", self.run, "--json").stdout)["runs"]
        return only

    def held(self, ranks):
        """Wait until the ranks are at the gate and step 2 is saved. Gives their process ids by rank."""
        wait_until(lambda: len(list(self.gate.glob("held-*"))) == ranks and checkpoints(self.run), seconds=300)
        return dict(map(int, path.name.split("-")[1:]) for path in self.gate.glob("held-*"))

    def release(self):
        (self.gate / "open").touch()
