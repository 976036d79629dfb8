"""Even functions of a length, such as a norm or a complex `abs`, which are smooth where it is zero.

The length has no second derivative there, but its square is a sum of squares. An even function is
a smooth function of that square, and is computed from it wherever the length is zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.autodiff.variables import DETOUR, PARTIAL_DETOUR
from gradatim.core.context import grad_enabled
from gradatim.core.dispatch import OperatorRule, Specialization, apply
from gradatim.core.operator import operator
from gradatim.core.tape import Detour, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.ir import Graph, Node

#: How many scalings and moves an operator's body may put after a root.
_DEEPEST = 6


def squared(length: Node, depth: int = _DEEPEST) -> Node | None:
    """Return the square of `length` without the root that it ends in, if it ends in one."""
    op, args = length.op, length.args
    if length.dtype.kind != "f" or not depth:
        return None
    if op in (p.root, p.sqrt):
        return args[0]
    if op is p.hypot:
        return p.total(squared(x, depth - 1) or p.mul(x, x) for x in args)
    if op in (p.broadcast, p.reshape, p.permute, p.slice_):
        inner = squared(args[0], depth - 1)
        return inner and op.with_args(length, [inner])
    for index in {p.mul: (0, 1), p.div: (0,)}.get(op, ()):  # type: ignore[call-overload]
        if inner := squared(args[index], depth - 1):
            other = args[1 - index]
            return op.with_args(length, [op.with_args(length, [inner, other]), other])
    return None


@functools.lru_cache(maxsize=1024)
def squaring(rule: OperatorRule) -> Specialization | None:
    """Return the operator that gives the square of what `rule`'s gives, if that is a length."""
    graph = rule.function.declared.graph
    square = squared(graph.outputs[0]) if rule.function.single else None
    if square is None:
        return None
    # A bare `sqrt` saves its result alone.
    bare = graph.inputs == (square,) and rule.keeps == (1,)
    if not bare and not set(rule.keeps).issuperset(range(len(graph.inputs))):
        return None
    return Specialization(f"{rule.name}_squared", Graph(graph.inputs, (square,)))


def square_of(step: Step, beside: Tensor) -> Tensor:
    """Return the square of the length that `step` made, from the arguments that it saved."""
    rule = step.rule
    assert isinstance(rule, OperatorRule)
    function, values = squaring(rule), step.saved
    assert function is not None
    if rule.keeps[0]:
        values = values[0].args if beside._home else [values[0] * values[0]]
    args = zip(values, rule.graph_types, step.parents, strict=False)
    return apply(function, [wrap(*arg, beside._home) for arg in args])[0]


def _taking_the_first(name: str) -> Callable[..., Tensor]:
    def first(smooth: Tensor, plain: Tensor, *between: Tensor) -> Tensor:
        return smooth

    first.__name__ = name
    return operator(first)


_DETOURS = {False: _taking_the_first(DETOUR), True: _taking_the_first(PARTIAL_DETOUR)}


def detoured(
    smooth: Tensor, plain: Tensor, between: Sequence[Step], reaches: bool = False
) -> Tensor:
    """Return `smooth`, which equals `plain` and skips the steps `between`.

    A pass goes through `plain` instead if one of those has a cut or a hook. So does a pass for
    one of them, unless `smooth` `reaches` them too.
    """
    home: Any = smooth._home
    if not grad_enabled.get() or not smooth._step:
        return plain
    if home:
        skipped = [wrap(home.nodes_of(step)[-1], step.type, step, home) for step in between]
        result = _DETOURS[reaches](smooth, plain, *skipped)
    else:
        result = smooth._alias()
    result._step = Step(Detour(between, reaches), (smooth._step, plain._step), None, result._type)
    if home:
        home.bind(result._step, result._value)
    return result
