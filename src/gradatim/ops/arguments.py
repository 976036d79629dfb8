"""Checks of arguments that many operators make, so that their errors read alike."""

from collections.abc import Collection

from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.ops.operands import Operand, aligned, floats

_KINDS = {"b": "boolean", "i": "integer", "f": "real floating-point", "c": "complex"}


def check_choice(name: str, what: str, value: object, choices: Collection[object]) -> None:
    """Raise `ValueError` unless `value`, the argument called `what`, is one of `choices`."""
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name}: {what} must be {', '.join(others)} or {last}, got {value!r}.")


def require_kinds(name: str, x: Tensor, kinds: str) -> None:
    """Raise `TypeError` unless the dtype of `x` is of one of NumPy's `kinds`."""
    if x.dtype.kind not in kinds:
        allowed = " or ".join(word for kind, word in _KINDS.items() if kind in kinds)
        raise TypeError(
            f"{name}: {x.dtype} is not supported. Convert to a dtype that is {allowed}."
        )


def ordered(name: str, x: Operand) -> Tensor:
    """Return `x` as a tensor whose entries can be compared."""
    x = as_tensor(x)
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: {x.dtype} has no order. Take abs or real first.")
    return x


def real_floats(name: str, x: Operand) -> Tensor:
    """Return `x` as floats, in the body of an operator. Integers take the default dtype."""
    x = floats(x)
    require_kinds(name, x, "f")
    return x


def aligned_floats(name: str, *operands: Tensor) -> list[Tensor]:
    """Bring `operands` to one real floating-point dtype and one shape."""
    return [real_floats(name, x) for x in aligned(name, *operands)]
