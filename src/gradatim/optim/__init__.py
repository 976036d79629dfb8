"""Optimisers, learning-rate schedules and gradient clipping."""

import importlib as _importlib
import typing as _typing

from gradatim.core import foreign as _foreign
from gradatim.optim import schedules
from gradatim.optim.clipping import clip_grad_norm_, clip_grad_value_
from gradatim.optim.first_order import SGD, Adam, AdamW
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

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise _foreign.absent(f"module {__name__!r}", name, _REMEDIES)
        return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
