"""Call Python from inside a compiled function: once for each run, and in the order written."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.core.context import eagerly, no_grad, recorder
from gradatim.core.conversion import from_array, to_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Array, Type


class _HostCall(p.Primitive):
    """`function(x)`, which has the type of `x`, once `after` has been computed."""

    differentiable = False

    def result_type(self, *types: Type, **params: Any) -> Type:
        return types[0]

    def evaluator(self, *types: Type, **params: Any) -> Callable[..., Array]:
        return lambda x, after: params["function"](x)


_host_call = _HostCall("host_call")

# Each call reads this tensor and gives it a new value that depends on the call's result. A compiled
# function applies its writes, so no call is dropped as unused, merged with another, or reordered.
with eagerly():
    _token = to_tensor(0.0, "float32")


@operator
def _in_turn(x: Tensor, token: Tensor, function: Callable[[Array], Array]) -> tuple[Tensor, Tensor]:
    result = emit(_host_call, x, token, function=function)
    return result, emit(_host_call, token, result, function=np.array)


@no_grad
def on_host(function: Callable[[Array], Array], x: Tensor) -> Tensor:
    """Return `function` of the value of `x`: a new array of its type. It has no history."""
    if recorder.get() is None:
        return from_array(function(x.numpy()))
    result, token = _in_turn(x, _token, function)
    _token.copy_(token)
    return result
