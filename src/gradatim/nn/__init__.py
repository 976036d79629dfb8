"""Networks."""

from gradatim.nn import functional
from gradatim.nn.layers import MLP, Linear
from gradatim.nn.module import Module, Parameter

__all__ = ["MLP", "Linear", "Module", "Parameter", "functional"]
