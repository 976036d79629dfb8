"""Optimisers."""

from gradatim.optim.first_order import SGD, Adam
from gradatim.optim.quasi_newton import Result, SSBroyden

__all__ = ["SGD", "Adam", "Result", "SSBroyden"]
