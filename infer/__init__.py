"""Load a trained model and generate from it."""

from .model import Model, load

__all__ = ["Model", "load"]
