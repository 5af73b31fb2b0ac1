"""Hugging Face models, in and out. The names listed here are public."""

from jaxcp.hf.loading import load
from jaxcp.hf.torch_bridge import from_torch, to_torch

__all__ = ["from_torch", "load", "to_torch"]
