"""Checkpoints: nested tensors and plain values, as safetensors files."""

from gradatim.io.checkpoints import load, save

__all__ = ["load", "save"]
