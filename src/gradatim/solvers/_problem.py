"""The arguments that `odeint` and `odeint_event` share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import gradatim as gd
from gradatim.core.floats import TracedFloat
from gradatim.core.tensor import Tensor
from gradatim.func.closures import Closure, closure_of
from gradatim.ir import array_type
from gradatim.ops.arguments import check_choice
from gradatim.solvers._methods import METHODS
from gradatim.solvers._vectors import Packing, setting, step_limit


class Problem:
    """An initial value problem, checked and as tensors."""

    def __init__(self, name: str, y0: Any, method: str, *times: Any) -> None:
        check_choice(name, "method", method, tuple(METHODS))
        self._name, self.layout = name, Packing(name, "y0", y0)
        given = [t if hasattr(t, "dtype") else gd.asarray(t, dtype=gd.float64) for t in times]
        if any(t.dtype.kind == "c" for t in given):
            raise TypeError(f"{name}: the times must be real.")
        self._dtype = np.result_type(self.layout.dtype, *[t.dtype for t in given])
        self.times = [gd.asarray(t, dtype=self._dtype) for t in given]
        self.y0 = self.layout.pack(y0)

    def closure(self, f: Callable[..., Any], *others: Callable[..., Tensor]) -> Closure:
        """Record `f`, and `others` beside it, as one function of a time and a vector."""
        layout = self.layout

        def function(t: Tensor, y: Tensor) -> list[Tensor]:
            if t.dtype != y.dtype:
                # Like a Python float, it leaves the precision of the state alone.
                t.__class__ = TracedFloat
            slope = layout.pack(f(t, layout.unpack(y)), "the result of f")
            return [slope, *[other(t, layout.unpack(y)) for other in others]]

        return closure_of(self._name, function, [array_type((), self._dtype), layout.type])

    def settings(self, rtol: Any, atol: Any, step_size: Any, max_steps: Any) -> list[Tensor]:
        name, layout = self._name, self.layout
        if not isinstance(step_size, Tensor) and step_size == 0:
            raise ValueError(f"{name}: step_size must be positive, got 0.")
        return [
            layout.tolerance("rtol", rtol),
            layout.tolerance("atol", atol),
            setting(name, "step_size", math.inf if step_size is None else step_size, self._dtype),
            step_limit(name, max_steps),
        ]
