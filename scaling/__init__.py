"""Sweeps, fits and the planner."""
