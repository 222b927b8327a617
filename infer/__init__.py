"""Load a trained model and generate from it."""

from .model import Model, load
from .sampling import Sampling

__all__ = ["Model", "Sampling", "load"]
