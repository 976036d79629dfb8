"""The arguments that functions of a real variable take."""

from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ops.applying import require_kinds
from gradatim.ops.operands import Operand, aligned, cast


def real_floats(name: str, x: Operand) -> Tensor:
    """Return `x` as floats, in the body of an operator. Integers take the default dtype."""
    x = as_tensor(x)
    x = cast(x, dtypes.inexact(x.dtype))
    require_kinds(name, x, "f")
    return x


def aligned_floats(name: str, *operands: Tensor) -> list[Tensor]:
    """Bring `operands` to one real floating-point dtype and one shape."""
    return [real_floats(name, x) for x in aligned(name, *operands)]
