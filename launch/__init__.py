"""Start ranks, on this machine or through Slurm. Nothing here imports torch."""

from .local import evaluate_on_ranks, train_on_ranks

__all__ = ["evaluate_on_ranks", "train_on_ranks"]
