"""The Laplacian of a scalar function of one point."""

from typing import Any

import numpy as np

from gradatim.core.context import enable_grad, recorder
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Argnums, Chosen, Function, check_real
from gradatim.func.reverse import Arguments, Derived, Taped
from gradatim.func.staged import Staged, apply_writes
from gradatim.func.steps import gradients
from gradatim.func.subtrace import Subtrace
from gradatim.ops.complex_parts import imag, real
from gradatim.ops.creation import zeros_like


def value_grad_and_laplacian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives `(value, gradient, laplacian)` of the scalar `f`."""
    name = "value_grad_and_laplacian"

    def run(call: Arguments) -> Any:
        chosen, (value, *gradient, total) = _planned(name, f, argnums, call)
        return value, chosen.nest(gradient), total

    return Derived(name, f, run)


def laplacian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that sums the second derivatives of the scalar `f` for its `argnums`."""
    return Derived("laplacian", f, lambda call: _planned("laplacian", f, argnums, call)[1][-1])


def _planned(
    name: str, f: Function, argnums: Argnums, call: Arguments
) -> tuple[Chosen, list[Tensor]]:
    """Take the derivatives in a trace, where the planner carries their sum as one quantity."""
    if recorder.get():
        return _derivatives(name, f, argnums, call)
    trace = Subtrace(name)
    with trace.recording(may_write=True):
        chosen, results = _derivatives(name, f, argnums, call)
    apply_writes(trace)
    return chosen, Staged(trace, results)()


def _derivatives(
    name: str, f: Function, argnums: Argnums, call: Arguments
) -> tuple[Chosen, list[Tensor]]:
    chosen = Chosen(name, argnums, call.args)
    check_real(name, chosen.leaves)
    taped = Taped(name, f, call, chosen, has_aux=False)
    value = taped.returned.scalar(name)
    with enable_grad():
        if value.dtype.kind == "c":
            parts = [_slopes_and_sum(part(value), taped.variables) for part in (real, imag)]
            found = [a + 1j * b for a, b in zip(*parts, strict=True)]
        else:
            found = _slopes_and_sum(value, taped.variables)
    return chosen, taped.keeping.released([value, *found])


def slopes_and_curvatures(
    value: Tensor, variables: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the gradient for each variable, and the second derivative along each entry."""
    slopes = gradients([value], [None], variables, create_graph=True)
    terms = [
        gradients([slope[index]], [None], [x], create_graph=True)[0][index]
        for slope, x in zip(slopes, variables, strict=True)
        for index in np.ndindex(x.shape)
    ]
    return slopes, terms


def _slopes_and_sum(value: Tensor, variables: list[Tensor]) -> list[Tensor]:
    slopes, terms = slopes_and_curvatures(value, variables)
    return [*slopes, sum(terms[1:], terms[0]) if terms else zeros_like(value)]
