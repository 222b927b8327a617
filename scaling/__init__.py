"""Sweeps, fits and the planner. None of them loads torch, but for the ranks that a sweep starts."""

from .fitting import fit
from .planning import plan
from .sweeping import sweep

__all__ = ["fit", "plan", "sweep"]
