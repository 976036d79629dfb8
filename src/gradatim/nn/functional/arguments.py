"""What the functions here do alike with their arguments."""

from typing import Any

import numpy as np

from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.sizes import may_equal
from gradatim.ops.operands import Operand


def setting(value: Any) -> Any:
    """Return a slope, a rate or the like. One of NumPy's scalars must not widen the result."""
    return value.item() if isinstance(value, np.generic) else value


def check_probability(name: str, p: float) -> None:
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(f"{name}: a probability must be between 0 and 1, got {p}.")


def same_shape(first: Shape, second: Shape) -> bool:
    """Whether two shapes are equal, or may be once their symbols are known."""
    return len(first) == len(second) and all(map(may_equal, first, second))


def delivered(result: Tensor, input: Operand, inplace: bool) -> Tensor:
    """Return `result`, written to `input` if `inplace`."""
    if not inplace:
        return result
    if not isinstance(input, Tensor):
        raise TypeError(f"inplace=True needs a tensor to write to, got {type(input).__name__}.")
    return input.copy_(result)
