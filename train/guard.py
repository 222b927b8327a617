"""Tell a run that has diverged from one that is only noisy."""

import math

from pydantic import BaseModel

# A step is bad if its loss is this far above the best level so far: in nats, and in mean absolute deviations.
_MARGIN, _DEVIATIONS = 1.0, 6
_SMOOTHING = 0.02


class Guard(BaseModel):
    """Saved in checkpoints, so that its verdict does not depend on interruptions. A branch starts a new one."""

    seen: int = 0
    level: float = 0
    deviation: float = 0
    best: float = 0
    bad_steps: int = 0
    """In a row, up to now."""

    def observe(self, loss: float, skipped: bool) -> None:
        limit = self.best + max(_MARGIN, _DEVIATIONS * self.deviation)
        if skipped or not math.isfinite(loss) or (self.seen and loss > limit):
            self.bad_steps += 1
            return
        self.bad_steps, self.seen = 0, self.seen + 1
        weight = max(_SMOOTHING, 1 / self.seen)
        if self.seen > 1:
            # Only rises count: a loss that is falling fast is not noisy.
            self.deviation += weight * (2 * max(0, loss - self.level) - self.deviation)
        self.level += weight * (loss - self.level)
        # A mean of few steps may be low by luck.
        self.best = self.level if weight > _SMOOTHING else min(self.best, self.level)
