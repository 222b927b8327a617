"""Start ranks, on this machine or through Slurm. Nothing here imports torch."""

from .local import evaluate_on_ranks, train_on_ranks
from .overview import run_status
from .preparation import submit_preparation
from .selftest import self_test
from .step import needs_srun, train_on_allocation
from .submission import job_script, submit, submit_array
from .supervisor import supervise

__all__ = [
    "evaluate_on_ranks",
    "job_script",
    "needs_srun",
    "run_status",
    "self_test",
    "submit",
    "submit_array",
    "submit_preparation",
    "supervise",
    "train_on_allocation",
    "train_on_ranks",
]
