"""Take a function, with its derivatives, to other tools."""

from gradatim.export.files import to_onnx

__all__ = ["to_onnx"]
