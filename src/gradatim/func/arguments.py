"""Checks on what goes into a transform, and on what its function returns."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim.core.conversion import as_tensor
from gradatim.core.floats import TracedFloat
from gradatim.core.tensor import Tensor
from gradatim.eager.walk import identified
from gradatim.ir import Type
from gradatim.tracing.trees import Structure, flatten

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | Sequence[int]

ARRAYS = (Tensor, np.ndarray, np.generic)
NUMBERS = (*ARRAYS, float, int, complex)


def check_function(name: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{name}: expected a function, got {type(f).__name__}.")


def check_count(name: str, what: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name}: {what} must be an integer, got {value!r}.")
    if value < least:
        raise ValueError(f"{name}: {what} must be at least {least}, got {value}.")


def tensors_of(name: str, what: str, tree: Any) -> tuple[list[Tensor], Structure]:
    """Return the leaves of `tree` as local tensors, and its structure."""
    leaves, structure = flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, NUMBERS):
            module = hasattr(leaf, "named_parameters")
            raise TypeError(
                f"{name}: {what} must hold tensors, arrays or floats, got {type(leaf).__name__}."
                + module * " Pass dict(module.named_parameters()), and use functional_call."
            )
    return [as_tensor(leaf)._local() for leaf in leaves], structure


def floats_of(name: str, what: str, tree: Any) -> tuple[list[Tensor], Structure]:
    """Do `tensors_of` for a tree that must have derivatives."""
    tensors, structure = tensors_of(name, what, tree)
    for tensor in tensors:
        if not tensor._type.inexact:
            raise TypeError(
                f"{name}: {what} must be floating-point, got {tensor._type}. Write 1.0 for 1, or "
                "convert it with astype('float64')."
            )
    return tensors, structure


def check_real(name: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype.kind == "c":
            raise TypeError(
                f"{name}: an argument to differentiate for must be real, got {tensor._type}. Pass "
                "its real and imaginary parts apart, or use jvp or vjp."
            )


def matching(
    name: str, what: str, tree: Any, structure: Structure, types: Sequence[Type]
) -> list[Tensor]:
    """Return the leaves of `tree`, which must have this structure and these types."""
    try:
        leaves: list[Any] = structure.flatten_up_to(tree)
    except ValueError:
        raise TypeError(
            f"{name}: {what} must be nested as {sketch(structure)}, got {sketch(flatten(tree)[1])}."
        ) from None
    tensors = []
    for leaf, expected in zip(leaves, types, strict=True):
        if not isinstance(leaf, NUMBERS):
            raise TypeError(f"{name}: {what} must hold {expected}, got {type(leaf).__name__}.")
        adapts = type(leaf) in (int, float, complex, TracedFloat)
        tensor = as_tensor(leaf, expected.dtype if adapts else None)._local()
        tensor = identified(tensor, expected.shape)
        if tensor.shape != expected.shape:
            raise ValueError(f"{name}: {what} must hold {expected}, got {tensor._type}.")
        if tensor.dtype != expected.dtype:
            raise TypeError(f"{name}: {what} must hold {expected}, got {tensor._type}.")
        tensors.append(tensor)
    return tensors


def sketch(structure: Structure) -> str:
    return repr(structure.unflatten([...] * structure.num_leaves)).replace("Ellipsis", "*")


class Chosen:
    """The arguments that `argnums` names, as a flat list of tensors."""

    def __init__(self, name: str, argnums: Argnums, args: Sequence[Any]) -> None:
        self._args = args
        self._single = not isinstance(argnums, Sequence)
        numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
        if not all(isinstance(n, int | np.integer) for n in numbers):
            raise TypeError(f"{name}: argnums must be one integer or several, got {argnums!r}.")
        if not all(-len(args) <= n < len(args) for n in numbers):
            raise TypeError(
                f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments."
            )
        self._positions = [n % len(args) for n in numbers]
        if len(set(self._positions)) != len(numbers):
            raise ValueError(f"{name}: argnums must name each argument once, got {argnums}.")
        trees = tuple(args[position] for position in self._positions)
        self.leaves, self._structure = floats_of(name, "an argument to differentiate for", trees)

    def arguments(self, leaves: Sequence[Tensor]) -> list[Any]:
        """Return all the arguments, with `leaves` in place of the chosen ones."""
        trees: Any = self._structure.unflatten(leaves)
        replaced = dict(zip(self._positions, trees, strict=True))
        return [replaced.get(position, arg) for position, arg in enumerate(self._args)]

    def nest(self, leaves: Sequence[Any]) -> Any:
        """Return `leaves` nested as the chosen argument is, or as a tuple of several."""
        trees: Any = self._structure.unflatten(leaves)
        return trees[0] if self._single else trees


class Returned:
    """What a function gave: its outputs, and with `has_aux` whatever came beside them."""

    def __init__(self, name: str, value: Any, has_aux: bool) -> None:
        if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise TypeError(
                f"{name}: with has_aux, the function must return a pair (output, aux), got "
                f"{describe(value)}."
            )
        output, aux = value if has_aux else (value, None)
        self.outputs, self.structure = tensors_of(name, "the function's output", output)
        self._aux, self._aux_structure = flatten(aux)
        #: The outputs, followed by the tensors in `aux`.
        self.tensors = self.outputs + [x._local() for x in self._aux if isinstance(x, Tensor)]

    def output(self, tensors: Sequence[Tensor]) -> Any:
        """Return the output, with the first of `tensors` in place of its own."""
        return self.structure.unflatten(tensors[: len(self.outputs)])

    def aux(self, tensors: Sequence[Tensor]) -> Any:
        """Return `aux`, with the rest of `tensors` in place of its own."""
        rest = iter(tensors[len(self.outputs) :])
        leaves = [next(rest) if isinstance(x, Tensor) else x for x in self._aux]
        return self._aux_structure.unflatten(leaves)

    def scalar(self, name: str) -> Tensor:
        """Return the output, which must be one floating-point number."""
        output = self.output(self.outputs)
        if not isinstance(output, Tensor) or output.ndim or not output._type.inexact:
            remedy = "Sum it, or use jacobian. For each of many points, use vmap."
            if isinstance(output, Tensor) and output.ndim and output.size == 1:
                remedy = "Take its one entry with [0] or squeeze()."
            elif isinstance(output, tuple | list):
                remedy = "To return more, use grad with has_aux=True and a pair."
            raise TypeError(
                f"{name}: the function must return a floating-point scalar, got "
                f"{describe(output)}. {remedy}"
            )
        return output


def describe(value: Any) -> str:
    return str(value._type) if isinstance(value, Tensor) else f"a {type(value).__name__}"
