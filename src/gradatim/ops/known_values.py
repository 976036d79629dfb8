"""The entries of a tensor, for the operators whose result has a shape that depends on them."""

from typing import Any

import numpy as np

from gradatim.backends.numpy import to_python
from gradatim.core.context import recorder, user_line
from gradatim.core.subclasses import check_plain
from gradatim.core.tensor import Tensor
from gradatim.ir import INPUT, Array, Graph, toposort
from gradatim.ir.sizes import symbolic


def integers_of(x: Any, use: str, what: str) -> Array:
    """Return the entries of `x`, which must be integers. Any beyond 64 bits are Python's."""
    values = values_of(x, use)
    if values.dtype.kind in "iub" or not values.size:
        return values
    whole = np.asarray(values if isinstance(x, Tensor) else x, object)
    if not all(isinstance(entry, int | np.integer) for entry in whole.flat):
        raise TypeError(f"{use}: {what} must be integers, got {values.dtype}.")
    return whole


def values_of(x: Any, use: str) -> Array:
    """Return the entries of `x`, for a `use` whose result has a shape that depends on them."""
    if not isinstance(x, Tensor):
        check_plain(x)
        if isinstance(x, np.ndarray) and (current := recorder.get()):
            current.reads_contents(x)
        return np.asarray(x)
    x = x._local()
    if x._home:
        nodes = toposort([x._value])
        if not any(n.op is INPUT or symbolic((n.shape, *n.params.values())) for n in nodes):
            from gradatim.autodiff.planner import lower  # It is slow to import.

            return to_python(Graph((), tuple(lower([x._value])[0])))()[0]
    try:
        return np.asarray(x._array(use))
    except TypeError:
        raise TypeError(
            f"{user_line()}: {use} gives a shape that depends on the values of a traced tensor "
            f"({x._type}), and a compiled function's shapes are fixed. Keep the shape and select "
            "with gd.where, or use a NumPy array from outside the function."
        ) from None
