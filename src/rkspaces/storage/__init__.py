"""Model files: a NumPy archive of arrays, and a JSON tree that refers to them. docs/saving.md specifies the format."""

from .files import load_model, save_model

__all__ = ["load_model", "save_model"]
