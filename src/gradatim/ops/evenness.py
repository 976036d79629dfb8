"""Even functions of `abs(t)`, which are smooth although their argument has a kink.

Every derivative of `abs` at zero is zero, so by the chain rule `abs(t) ** 2` would be flat there.
An even function can't tell `abs(t)` from `t`. So it looks back along the tape, and where `t` is
zero it adds `t` to its argument. That changes no value, and no derivative for `abs(t)` itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.dispatch import OperatorRule, apply
from gradatim.core.tape import FREED, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.ir import Node, dependents
from gradatim.ops.comparison import where
from gradatim.ops.operands import Operand

_KINKED = frozenset(("abs", "fabs"))
_MOVES = (p.neg, p.convert, p.broadcast, p.reshape, p.permute, p.slice_)
#: How many scalings may lie between `abs` and an even function. Each square searches that far.
_MOST_SCALINGS = 3


class _Magnitude(NamedTuple):
    """A multiple of `abs(t)`."""

    #: The step of `abs`.
    kink: Step
    #: Each later step, with the position of the argument that it scales or moves.
    scalings: tuple[tuple[Step, int], ...] = ()

    def shares_its_kink(self, other: "_Magnitude") -> bool:
        ours, theirs = self.kink, other.kink
        return ours.parents[0] is theirs.parents[0] and ours.saved[0] is theirs.saved[0]


def _scales(node: Node, varying: set[Node]) -> bool:
    if node.op is p.mul:
        return not varying.issuperset(node.args)
    return node.args[1] not in varying if node.op is p.div else node.op in _MOVES


@functools.lru_cache(maxsize=1024)
def _scaled_arguments(rule: OperatorRule) -> tuple[int, ...] | None:
    """Return the arguments that an operator only scales or moves, or `None` if it is `abs`."""
    graph = rule.function.graph
    if not rule.function.single:
        return ()
    if rule.name in _KINKED and graph.outputs[0].op is p.abs_:
        return None
    found = []
    for index, source in enumerate(graph.inputs):
        path = dependents(graph.outputs, [source])
        saves_the_rest = {index, *rule.keeps}.issuperset(range(len(graph.inputs)))
        if path and saves_the_rest and all(_scales(node, set(path)) for node in path[1:]):
            found.append(index)
    return tuple(found)


def _magnitude(step: Step | None, depth: int = _MOST_SCALINGS) -> _Magnitude | None:
    if step is None or type(step.rule) is not OperatorRule or step.saved is FREED:
        return None
    # The added term would get past a cut or a hook.
    if step.notes and (step.notes.frozen or step.notes.hooks):
        return None
    scaled = _scaled_arguments(step.rule)
    if scaled is None:
        return _Magnitude(step)
    for index in scaled if depth else ():
        if found := _magnitude(step.parents[index], depth - 1):
            return _Magnitude(found.kink, (*found.scalings, (step, index)))
    return None


def _saved_argument(step: Step, index: int, beside: Tensor) -> Tensor:
    rule = step.rule
    assert isinstance(rule, OperatorRule)
    value = step.saved[rule.keeps.index(index)]
    return wrap(value, rule.graph_types[index], step.parents[index], beside._home)


def _signed(x: Tensor, magnitude: _Magnitude, exponent: Operand | None = None) -> Tensor:
    if x._local() is not x or (not x._home and x._value.all()):
        return x
    t = _saved_argument(magnitude.kink, 0, x)
    term = where(t == 0, t, 0)
    for step, scaled in magnitude.scalings:
        assert isinstance(step.rule, OperatorRule)
        positions = range(len(step.parents))
        args = [term if i == scaled else _saved_argument(step, i, x) for i in positions]
        (term,) = apply(step.rule.function, args)
    # Elsewhere the term may be zero times infinity.
    needed = x == 0
    if exponent is not None:
        power = as_tensor(exponent).detach()
        needed = needed & (power.real % 2 == 0) & (power.imag == 0)
    return x + where(needed, term, 0)


def unkinked(x: Any, exponent: Operand | None = None) -> Any:
    """Return `x` for an even function, or for those powers whose `exponent` is even."""
    if not isinstance(x, Tensor):
        return x
    if x._step is None:
        # An operator's body keeps no tape, and nobody can ask for a gradient within it.
        bare = x._home and exponent is None and x._value.op is p.abs_
        return wrap(x._value.args[0], x._type, None, x._home) if bare else x
    magnitude = _magnitude(x._step)
    return x if magnitude is None else _signed(x, magnitude, exponent)


def even(function: Callable[[Operand], Tensor]) -> Callable[[Operand], Tensor]:
    """Declare that an operator of one operand has f(-x) = f(x)."""

    @functools.wraps(function)
    def call(x: Any, /) -> Tensor:
        return function(unkinked(x))

    return call


def jointly_even(
    function: Callable[[Operand, Operand], Tensor],
) -> Callable[[Operand, Operand], Tensor]:
    """Declare that an operator of two operands has f(-a, -b) = f(a, b)."""

    @functools.wraps(function)
    def call(x1: Any, x2: Any, /) -> Tensor:
        # A search would slow every product, so the factors must be one, or one must be bare.
        if type(x2) is Tensor is type(x1) and (a := x1._step) and (b := x2._step):
            left, right = a.rule, b.rule
            if left and right and (a is b or left.name in _KINKED or right.name in _KINKED):
                first, second = _magnitude(a), _magnitude(b)
                if first and second and first.shares_its_kink(second):
                    return function(_signed(x1, first), _signed(x2, second))
        return function(x1, x2)

    return call
