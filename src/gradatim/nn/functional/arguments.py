"""What the functions here do alike with their arguments."""

from typing import Any

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.sizes import may_equal
from gradatim.ops.operands import Operand


def setting(value: Any) -> Any:
    """Return a slope, a rate or the like. One of NumPy's scalars must not widen the result."""
    return value.item() if isinstance(value, np.generic) else value


def check_probability(name: str, value: float) -> None:
    if not isinstance(value, Tensor) and not 0 <= value <= 1:
        raise ValueError(f"{name}: a probability must be between 0 and 1, got {value}.")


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


def class_numbers(name: str, numbers: Any, count: int, ignored: int | None = None) -> Tensor:
    """Return `numbers` as a tensor of integers, which must be below `count` and not negative."""
    tensor = as_tensor(numbers)
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"{name}: expected integer indices, got {tensor.dtype}.")
    if recorder.get() is None:
        values = np.asarray(tensor, copy=False)
        wrong = values[((values < 0) | (values >= count)) & (values != ignored)]
        if wrong.size:
            raise IndexError(f"{name}: the index {wrong[0]} is not between 0 and {count - 1}.")
    return tensor
