"""Optimisers, learning-rate schedules and gradient clipping."""

import typing as _typing

from gradatim.core import exports as _exports
from gradatim.optim import schedules
from gradatim.optim.clipping import clip_grad_norm_, clip_grad_value_
from gradatim.optim.first_order import SGD, Adam, AdamW
from gradatim.optim.optimizer import Optimizer
from gradatim.optim.soap import SOAP

__all__ = [
    "LBFGS",
    "SGD",
    "SOAP",
    "Adam",
    "AdamW",
    "LevenbergMarquardt",
    "Optimizer",
    "Result",
    "SSBroyden",
    "clip_grad_norm_",
    "clip_grad_value_",
    "schedules",
]

_REMEDIES = {
    "lr lr_scheduler": "Pass schedule= one of gd.optim.schedules, or set the optimiser's lr."
}

# These need the compiler and the transforms, so they are imported when first used.
_HOMES = {
    "LBFGS": "quasi_newton",
    "LevenbergMarquardt": "least_squares",
    "Result": "runs",
    "SSBroyden": "quasi_newton",
}

if _typing.TYPE_CHECKING:
    from gradatim.optim.least_squares import LevenbergMarquardt
    from gradatim.optim.quasi_newton import LBFGS, SSBroyden
    from gradatim.optim.runs import Result
else:  # Type checkers would accept any name.
    __getattr__ = _exports.lazy_imports(__name__, _HOMES, _REMEDIES)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
