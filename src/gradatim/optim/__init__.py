"""Optimisers, learning-rate schedules and gradient clipping."""

import typing as _typing

from gradatim.core import foreign as _foreign
from gradatim.optim import schedules
from gradatim.optim.clipping import clip_grad_norm_, clip_grad_value_
from gradatim.optim.first_order import SGD, Adam, AdamW
from gradatim.optim.least_squares import LevenbergMarquardt
from gradatim.optim.quasi_newton import LBFGS, SSBroyden
from gradatim.optim.runs import Result
from gradatim.optim.soap import SOAP

__all__ = [
    "LBFGS",
    "SGD",
    "SOAP",
    "Adam",
    "AdamW",
    "LevenbergMarquardt",
    "Result",
    "SSBroyden",
    "clip_grad_norm_",
    "clip_grad_value_",
    "schedules",
]

_REMEDIES = {
    "lr lr_scheduler": "Pass schedule= one of gd.optim.schedules, or set the optimiser's lr."
}

if not _typing.TYPE_CHECKING:  # Type checkers would accept any name.
    __getattr__ = _foreign.module_lacks(__name__, _REMEDIES)
