"""The typed schema, its loader and presets, and the arithmetic of a run. Nothing here imports torch."""

from .errors import Diverged, Failure, Interrupted, UserError

__all__ = ["Diverged", "Failure", "Interrupted", "UserError"]
