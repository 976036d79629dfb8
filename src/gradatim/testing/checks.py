"""Compare a function's derivatives with what its values imply."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim import func, tree
from gradatim.core.conversion import as_tensor
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import NUMBERS, Function, check_count, check_function
from gradatim.ir import Array
from gradatim.ir.limits import check_order
from gradatim.ops.creation import zeros
from gradatim.testing.differences import differentiate
from gradatim.tracing.trees import flatten

_Flat: TypeAlias = Callable[..., list[Tensor]]

_MODES = ("forward", "reverse")
#: Values that fix a derivative no better than this, relative to its size, prove nothing.
_VAGUEST = 0.02


def check_grad(
    fn: Function, args: Sequence[Any], order: int = 2, modes: Sequence[str] = _MODES
) -> None:
    """Raise `AssertionError` if a derivative of `fn` at `args`, up to `order`, is wrong.

    Every nesting of `modes` is compared with differences, along random directions that are the
    same on each call. Arguments and results may nest, and their floating-point leaves count.
    """
    check_function("check_grad", fn)
    check_count("check_grad", "order", order, 1)
    check_order("check_grad", order)
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not modes or not set(modes) <= set(_MODES):
        raise ValueError(f"check_grad: modes must be among {_MODES}, got {modes}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"check_grad: args must be a tuple of arguments, got a {type(args).__name__}. Write "
            "(x,) for one."
        )
    leaves, structure = flatten(tuple(args))
    moving = [index for index, leaf in enumerate(leaves) if _is_inexact(leaf)]

    def flat(*xs: Tensor) -> list[Tensor]:
        given = dict(zip(moving, xs, strict=True))
        result = fn(*structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [as_tensor(leaf) for leaf in tree.leaves(result) if _is_inexact(leaf)]

    point = [as_tensor(leaves[index]).numpy() for index in moving]
    if not point or not _values(flat, point):
        raise TypeError("check_grad: the arguments and the results must both hold floats.")
    generator = np.random.default_rng(0)
    checks: list[tuple[_Flat, list[Array], tuple[str, ...]]] = [(flat, point, ())]
    for _ in range(order):
        checks = [made for check in checks for made in _check(*check, modes, generator)]


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, (*NUMBERS, complex)) and as_tensor(leaf)._type.inexact


def _values(function: _Flat, point: Sequence[Array]) -> list[Array]:
    return [y.numpy() for y in function(*map(as_tensor, point))]


def _raveled(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays])


def _random_like(array: Array, generator: np.random.Generator) -> Array:
    parts = generator.uniform(0.5, 1, (2, *array.shape)) * generator.choice([-1, 1], array.shape)
    return np.asarray(
        parts[0] + 1j * parts[1] if array.dtype.kind == "c" else parts[0], array.dtype
    )


def _pushed(function: _Flat, count: int) -> _Flat:
    return lambda *both: list(func.jvp(function, both[:count], both[count:])[1])


def _pulled(function: _Flat, count: int) -> _Flat:
    def weighted(xs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        pairs = zip(function(*xs), weights, strict=True)
        return sum((_inner(w, y) for y, w in pairs), zeros((), "float32"))

    return lambda *both: list(func.grad(weighted)(both[:count], both[count:]))


def _inner(a: Any, b: Any) -> Any:
    return ((a.conj() * b).real if a.dtype.kind == "c" else a * b).sum()


def _check(
    function: _Flat,
    point: list[Array],
    beneath: tuple[str, ...],
    modes: Sequence[str],
    generator: np.random.Generator,
) -> list[tuple[_Flat, list[Array], tuple[str, ...]]]:
    """Check one derivative in each mode, and return each as a function to check in turn.

    Such a function takes its seeds too, so a rule that loses their history is caught.
    """
    values = _values(function, point)
    direction = [
        np.asarray(_random_like(x, generator) * np.maximum(np.abs(x), 1), x.dtype) for x in point
    ]
    weights = [_random_like(y, generator) for y in values]
    eps = max(float(np.finfo(array.dtype).eps) for array in (*point, *values))

    def along(t: float) -> Array:
        moved = [np.asarray(x + t * d) for x, d in zip(point, direction, strict=True)]
        return _raveled(_values(function, moved))

    (slopes,), (errors,) = differentiate(along, 1, eps)
    size = np.abs(slopes).max(initial=0)
    if not np.all(errors <= _VAGUEST * (size + np.abs(_raveled(values)).max(initial=0))):
        raise AssertionError(
            f"check_grad: differences can't find derivative {len(beneath) + 1}, since the function "
            "is not smooth and finite at these arguments. Choose others, or a lower order."
        )
    slack = errors + 1000 * eps * np.abs(slopes) + 16 * eps * size
    derived = []
    for mode in modes:
        if mode == "forward":
            derivative, at = _pushed(function, len(point)), point + direction
            found, expected, allowed = _raveled(_values(derivative, at)), slopes, slack
        else:
            derivative, at = _pulled(function, len(point)), point + weights
            found = _inner(_raveled(_values(derivative, at)), _raveled(direction))
            seeds = _raveled(weights)
            expected, allowed = _inner(seeds, slopes), np.linalg.norm(seeds * slack)
        _compare((mode, *beneath), *map(np.ravel, (found, expected, allowed)))
        derived.append((derivative, at, (mode, *beneath)))
    return derived


def _compare(nesting: Sequence[str], found: Array, expected: Array, allowed: Array) -> None:
    wrong = np.flatnonzero(~(np.abs(found - expected) <= allowed))
    if wrong.size:
        first = wrong[0]
        raise AssertionError(
            f"check_grad: the derivative of order {len(nesting)} is wrong in "
            f"{' over '.join(nesting)} mode. Along a random direction it is {found[first]:.9g}, "
            f"but differences give {expected[first]:.9g} ± {allowed[first]:.1g}."
        )
