"""Apply a primitive that has several results."""

from typing import Any

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor, wrap


def emit_all(primitive: p.MultipleResults, *args: Tensor, **params: Any) -> list[Tensor]:
    """Return the results of a primitive, in the body of an operator."""
    call = emit(primitive, *args, **params)
    return [wrap(node, node.type, None, call._home) for node in p.results(call._value)]
