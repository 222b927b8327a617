"""Tell a run that has diverged from one that is only noisy."""

import math

from pydantic import BaseModel

# A loss is far off if it is this much above the best level so far: in nats, and in usual changes between steps.
_MARGIN, _CHANGES = 1.0, 4
_SMOOTHING = 0.02


class Guard(BaseModel):
    """Saved in checkpoints, so that its verdict does not depend on interruptions. A branch starts a new one."""

    seen: int = 0
    last: float = 0
    change: float = 0
    """Measured between neighbouring steps, so that a steady climb does not pass for noise."""
    level: float = 0
    best: float = 0
    bad_steps: int = 0
    """In a row, up to now."""

    def is_far_off(self, loss: float) -> bool:
        return not math.isfinite(loss) or (self.seen > 0 and loss > self.best + max(_MARGIN, _CHANGES * self.change))

    def observe(self, loss: float, skipped: bool) -> None:
        if skipped or self.is_far_off(loss):
            self.bad_steps += 1
            return
        self.bad_steps, self.seen = 0, self.seen + 1
        weight = max(_SMOOTHING, 1 / self.seen)
        if self.seen > 1:
            self.change += weight * (abs(loss - self.last) - self.change)
        self.last = loss
        self.level += weight * (loss - self.level)
        # A mean of few steps may be low by luck.
        self.best = self.level if weight > _SMOOTHING else min(self.best, self.level)
