"""Connect the operators to the methods of tensors and of symbolic sizes."""

from collections.abc import Callable
from typing import Any

from gradatim.core.conversion import scalar_type
from gradatim.core.dtypes import float64, with_scalar
from gradatim.core.exports import exported
from gradatim.core.floats import TracedFloat
from gradatim.core.methods import table
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import Size
from gradatim.ops import creation, indexing, paths, public, writing
from gradatim.ops.numpy_functions import Counterparts
from gradatim.ops.operands import as_operands, as_scalar, is_scalar

OPERATORS = exported(vars(public))


def _among_scalars(method: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Apply a method of tensors. Among Python scalars, traced or not, the result is one too."""
    if not all(map(is_scalar, operands)):
        return method(*operands)
    result = method(*as_operands(*operands))
    result.__class__ = TracedFloat
    return result


def _with_a_size(name: str, *operands: Any) -> Tensor:
    function: Callable[..., Tensor] = OPERATORS[name]
    if not all(map(is_scalar, operands)):
        return function(*operands)
    result = function(*[as_scalar(x, with_scalar(float64, scalar_type(x))) for x in operands])
    result.__class__ = TracedFloat
    return result


Size.as_scalar = _with_a_size
_counterparts = Counterparts(OPERATORS)
table.provide(
    **OPERATORS,
    computed=creation.computed,
    getitem=indexing.getitem,
    assign=writing.assign,
    update=writing.update,
    shortened=paths.shortened,
    among_scalars=_among_scalars,
    numpy_ufunc=_counterparts.ufunc,
    numpy_function=_counterparts.function,
)
