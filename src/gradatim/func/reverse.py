"""Reverse mode: `grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from gradatim.core.context import Setting, differentiating, enable_grad
from gradatim.core.tape import Step, next_serial
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import (
    Argnums,
    Chosen,
    Function,
    Returned,
    check_function,
    floats_of,
    matching,
)
from gradatim.func.recording import Recording
from gradatim.func.steps import Keeping, variable


class Arguments(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]
    #: Variables among the arguments that no code of the user's has seen, or can have closed over.
    unseen: Set[Step | None] = frozenset()


class Derived:
    """A derivative of `f`.

    Nested directly, as in `grad(grad(f))`, they share one variable, so that the planner sees one
    derivative of high order and not many mixed ones.
    """

    def __init__(self, name: str, f: Function, run: Callable[[Arguments], Any]) -> None:
        check_function(name, f)
        functools.update_wrapper(self, f, updated=())
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(Arguments(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class Taped:
    """One run of `f` on the tape of the surroundings, ready to be differentiated."""

    def __init__(
        self, name: str, f: Function, call: Arguments, chosen: Chosen, has_aux: bool
    ) -> None:
        start = next_serial()
        self.variables = [x if x._step in call.unseen else variable(x) for x in chosen.leaves]
        args = chosen.arguments([x._alias() for x in self.variables])
        inner = Arguments(args, call.kwargs, {*call.unseen, *[x._step for x in self.variables]})
        with enable_grad(), Setting(differentiating, name):
            value = f._run(inner) if isinstance(f, Derived) else f(*args, **call.kwargs)
            self.returned = Returned(name, value, has_aux)
        self.keeping = Keeping(self.returned.tensors, start)

    def values(self) -> list[Tensor]:
        """Return the tensors that `f` returned."""
        return self.keeping.released(self.returned.tensors)

    def gradients(self, scalar: Tensor) -> list[Tensor]:
        return self.keeping.gradients([scalar], [None], self.variables)


def _value_and_grad(
    name: str, f: Function, argnums: Argnums, has_aux: bool, call: Arguments
) -> Any:
    chosen = Chosen(name, argnums, call.args)
    taped = Taped(name, f, call, chosen, has_aux)
    value = taped.returned.scalar(name)
    if value.dtype.kind == "c":
        raise TypeError(
            f"{name}: the function must return a real scalar, got {value._type}. Take its real or "
            "imaginary part, or use jacobian."
        )
    gradient = chosen.nest(taped.gradients(value))
    values = taped.values()
    return ((values[0], taped.returned.aux(values)) if has_aux else values[0]), gradient


def value_and_grad(fun: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return the function that gives `(value, gradient)`, or `((value, aux), gradient)`."""
    name = "value_and_grad"
    return Derived(name, fun, lambda call: _value_and_grad(name, fun, argnums, has_aux, call))


def grad(fun: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return the function that gives the gradient of the scalar `fun` for its `argnums`.

    With `has_aux`, `fun` returns `(scalar, aux)`, and the new function `(gradient, aux)`.
    """

    def run(call: Arguments) -> Any:
        value, gradient = _value_and_grad("grad", fun, argnums, has_aux, call)
        return (gradient, value[1]) if has_aux else gradient

    return Derived("grad", fun, run)


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `(output, pull_back)`, followed by `aux` with `has_aux`.

    `pull_back(cotangent)` takes a weight for the output, and gives a gradient for each primal.
    """
    check_function("vjp", fun)
    leaves, structure = floats_of("vjp", "a primal", primals)
    recording = Recording("vjp", lambda xs: fun(*structure.unflatten(xs)), leaves, has_aux)
    returned, values = recording.returned, recording.values()
    expected = [output._type for output in returned.outputs]

    def pull_back(cotangent: Any) -> Any:
        seeds = matching("vjp", "the cotangent", cotangent, returned.structure, expected)
        return structure.unflatten(recording.pull_back(seeds))

    return returned.output(values), pull_back, *([returned.aux(values)] if has_aux else [])
