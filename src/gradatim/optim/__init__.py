"""Optimisers, learning-rate schedules and gradient clipping."""

from gradatim.optim import schedules
from gradatim.optim.clipping import clip_grad_norm_, clip_grad_value_
from gradatim.optim.first_order import SGD, Adam, AdamW
from gradatim.optim.quasi_newton import LBFGS, Result, SSBroyden

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Result",
    "SSBroyden",
    "clip_grad_norm_",
    "clip_grad_value_",
    "schedules",
]
