"""A feed-forward that, if GATE is set, holds a run's first start at step 4, so that a test can do things to it.

Each rank leaves a file GATE/held-RANK-PID, and waits for a stop signal or for the file GATE/open.
"""

import os
import select
import signal
from pathlib import Path

import torch

GATE = os.environ.get("GATE") and Path(os.environ["GATE"])
FIRST_START = GATE and not any(GATE.glob("held-*"))
SCALE = 1


class Gate(torch.nn.Linear):
    def __init__(self, config, layer):
        super().__init__(config.width, config.width)
        self.layer, self.steps = layer, 0

    def forward(self, x, context):
        self.steps += 1
        if FIRST_START and self.layer == 0 and self.steps == 4:
            hold()
        return SCALE * super().forward(x).tanh()


def hold():
    heard, told = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(told)
    (GATE / f"held-{torch.distributed.get_rank()}-{os.getpid()}").touch()
    while not (GATE / "open").exists() and not select.select([heard], [], [], 0.05)[0]:
        pass
