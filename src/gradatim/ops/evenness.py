"""Even functions of `abs(t)`, which are smooth although their argument has a kink.

Every derivative of `abs` at zero is zero, so by the chain rule `abs(t) ** 2` would be flat there.
An even function can't tell `abs(t)` from `t`. So it looks back along the tape, and where `t` is
zero it adds `t` to its argument. That changes no value, and no derivative for `abs(t)` itself.
If it finds a length there instead, such as a norm, it goes through its square (`lengths.py`).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeAlias

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor, scalar
from gradatim.core.dispatch import OperatorRule, apply
from gradatim.core.operator import emit, operator
from gradatim.core.tape import FREED, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.core.windows import ReadRule
from gradatim.ir import Node, dependents
from gradatim.ops.comparison import where
from gradatim.ops.lengths import detoured, square_of, squared, squaring
from gradatim.ops.operands import Operand

P = ParamSpec("P")
_Unary: TypeAlias = Callable[[Operand], Tensor]

_KINKED = frozenset(("abs", "fabs"))
_BARE = _KINKED | {"cdist", "hypot", "matrix_norm", "norm", "sqrt", "vector_norm"}
_MOVES = (p.neg, p.convert, p.broadcast, p.reshape, p.permute, p.slice_)
#: How many scalings may lie between `abs` and an even function. Each square searches that far.
_MOST_SCALINGS = 3


class _Magnitude(NamedTuple):
    """A multiple of `abs(t)`, or of a length."""

    #: The step of `abs`, or of the length.
    kink: Step
    #: Each later step, with the position of the argument that it scales or moves.
    scalings: tuple[tuple[Step, int], ...] = ()

    def shares_its_kink(self, other: "_Magnitude") -> bool:
        ours, theirs = self.kink, other.kink
        if self.is_length() or other.is_length():
            pairs = zip(
                (*ours.parents, *ours.saved), (*theirs.parents, *theirs.saved), strict=False
            )
            # The arguments come first, and the results of two calls are never one.
            arguments = list(pairs)[: 2 * len(ours.parents)]
            same = ours.rule is theirs.rule and all(a is b for a, b in arguments)
            return same and self.is_in_place() and other.is_in_place()
        return ours.parents[0] is theirs.parents[0] and ours.saved[0] is theirs.saved[0]

    def is_length(self) -> bool:
        return not _is_abs(self.kink.rule)

    def is_in_place(self) -> bool:
        """Whether each entry is a multiple of the same entry of the kink."""
        return all(_keeps_places(step, index) for step, index in self.scalings)

    def steps(self) -> list[Step]:
        return [self.kink, *[step for step, _ in self.scalings]]

    def scaled(self, term: Tensor) -> Tensor:
        """Return what the scalings make of `term`, in the place of the kink's result."""
        for step, scaled in self.scalings:
            if isinstance(step.rule, ReadRule):
                term = step.rule.of(term)
                continue
            assert isinstance(step.rule, OperatorRule)
            positions = range(len(step.parents))
            args = [term if i == scaled else _saved_argument(step, i, term) for i in positions]
            (term,) = apply(step.rule.function, args)
        return term


def _is_abs(rule: Any) -> bool:
    return rule.name in _KINKED and rule.function.declared.graph.outputs[0].op is p.abs_


def _keeps_places(step: Step, index: int) -> bool:
    if not isinstance(step.rule, OperatorRule):
        return False
    graph = step.rule.function.graph
    path = dependents(graph.outputs, [graph.inputs[index]])
    return all(isinstance(node.op, p.Elementwise) for node in path[1:])


def _scales(node: Node, varying: set[Node]) -> bool:
    if node.op is p.mul:
        return not varying.issuperset(node.args)
    return node.args[1] not in varying if node.op is p.div else node.op in _MOVES


@functools.lru_cache(maxsize=1024)
def _scaled_arguments(rule: OperatorRule) -> tuple[int, ...] | None:
    """Return the arguments that an operator only scales or moves, or `None` if it has a kink."""
    graph = rule.function.graph
    if not rule.function.single:
        return ()
    if _is_abs(rule) or squaring(rule):
        return None
    found = []
    for index, source in enumerate(graph.inputs):
        path = dependents(graph.outputs, [source])
        saves_the_rest = {index, *rule.keeps}.issuperset(range(len(graph.inputs)))
        if path and saves_the_rest and all(_scales(node, set(path)) for node in path[1:]):
            found.append(index)
    return tuple(found)


def _magnitude(step: Step | None, depth: int = _MOST_SCALINGS) -> _Magnitude | None:
    if step is None or type(step.rule) not in (OperatorRule, ReadRule) or step.saved is FREED:
        return None
    # A detour would never be taken past a cut or a hook.
    if step.notes and (step.notes.frozen or step.notes.hooks):
        return None
    rule = step.rule
    scaled = _scaled_arguments(rule.generic or rule) if type(rule) is OperatorRule else (0,)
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


def _may_vanish(x: Tensor) -> bool:
    return x._local() is x and bool(x._home or not x._value.all())


def _is_even(exponent: Operand) -> Tensor:
    power = as_tensor(exponent).detach()
    return (power.real % 2 == 0) & (power.imag == 0)


def _signed(x: Tensor, magnitude: _Magnitude, exponent: Operand | None = None) -> Tensor:
    if not _may_vanish(x):
        return x
    rule, t = magnitude.kink.rule, _saved_argument(magnitude.kink, 0, x)
    assert isinstance(rule, OperatorRule)
    if rule.function.declared is not rule.function:
        # `detect_anomaly` tries other derivatives for `abs`, which an even function must not see.
        t = t - apply(rule.function, [t])[0]
    term = magnitude.scaled(where(t == 0, t, 0))
    # Elsewhere the term may be zero times infinity.
    needed = x == 0 if exponent is None else (x == 0) & _is_even(exponent)
    return detoured(x + where(needed, term, 0), x, magnitude.steps(), reaches=True)


@operator
def _ones_like(x: Tensor) -> Tensor:
    return emit(p.broadcast, scalar(1, x.dtype), shape=x.shape)


def _product(first: _Magnitude, second: _Magnitude, beside: Tensor) -> Tensor:
    """Return the product of two multiples of one length."""
    square = square_of(first.kink, beside)
    return first.scaled(square) * second.scaled(_ones_like(square))


def _magnitude_of(x: Any) -> _Magnitude | None:
    return _magnitude(x._step) if isinstance(x, Tensor) and x._step else None


def _in_a_body(x: Any) -> bool:
    # An operator's body keeps no tape, and nobody can ask for a gradient within it.
    return isinstance(x, Tensor) and x._home is not None and isinstance(x._value.op, p.Primitive)


def unkinked(x: Any, exponent: Operand | None = None) -> Any:
    """Return `x` for an even function, or for those powers whose `exponent` is even."""
    if magnitude := _magnitude_of(x):
        return x if magnitude.is_length() else _signed(x, magnitude, exponent)
    bare = _in_a_body(x) and x._step is None and exponent is None and x._value.op is p.abs_
    return wrap(x._value.args[0], x._type, None, x._home) if bare else x


def evenly(
    function: Callable[[Any], Tensor],
    of_square: Callable[[Tensor], Tensor],
    x: Any,
    exponent: Operand | None = None,
) -> Tensor:
    """Return the even `function(x)`, which is `of_square(x * x)` at and near zero.

    A power is even only where its `exponent` is.
    """
    magnitude = _magnitude_of(x)
    if not magnitude and not _in_a_body(x):
        return function(x)
    plain = function(unkinked(x, exponent))
    if magnitude and magnitude.is_length() and _may_vanish(x):
        square = _product(magnitude, magnitude, x)
    elif not x._step and (node := squared(x._value)):
        square = x._home.adopt(node)
    else:
        return plain
    needed = (x == 0) & (square == 0)
    if exponent is not None:
        needed = needed & _is_even(exponent) & (as_tensor(exponent).real > 0)
    smooth = where(needed, of_square(square), plain)
    return detoured(smooth, plain, magnitude.steps()) if magnitude else smooth


@operator
def _hyp0f1_at_zero(square: Tensor, order: int, factor: float) -> Tensor:
    return emit(p.hyp0f1_at_zero, square * factor, order=order)


def hypergeometric(b: float, factor: float) -> Callable[[Tensor], Tensor]:
    """Return 0F1(; b; factor * square), as a function of the square that holds at zero."""
    return lambda square: _hyp0f1_at_zero(square, int(2 * b), factor)


def even(of_square: Callable[[Tensor], Tensor]) -> Callable[[_Unary], _Unary]:
    """Declare that an operator of one operand has f(x) = `of_square(x * x)`."""

    def declare(function: _Unary) -> _Unary:
        @functools.wraps(function)
        def call(x: Any, /) -> Tensor:
            return evenly(function, of_square, x)

        return call

    return declare


def even_by_default(norm: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Declare that a norm is even in each entry of its argument, unless it is given an order."""

    @functools.wraps(norm)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        plain = len(args) == 1 and kwargs.get("ord") is None
        return norm(*([unkinked(args[0])] if plain else args), **kwargs)

    return call


def jointly_even(
    function: Callable[[Operand, Operand], Tensor],
) -> Callable[[Operand, Operand], Tensor]:
    """Declare that an operator is the product of its two operands, so f(-a, -b) = f(a, b)."""

    def of_magnitudes(x1: Tensor, x2: Tensor, first: _Magnitude, second: _Magnitude) -> Tensor:
        if not first.is_length():
            return function(_signed(x1, first), _signed(x2, second))
        plain = function(x1, x2)
        if not _may_vanish(plain) or x1._local() is not x1:
            return plain
        product = _product(first, second, plain)
        smooth = where((plain == 0) & (product == 0), product, plain)
        return detoured(smooth, plain, first.steps() + second.steps())

    @functools.wraps(function)
    def call(x1: Any, x2: Any, /) -> Tensor:
        # A search would slow every product, so the factors must be one, or one must be bare.
        if type(x2) is Tensor is type(x1) and (a := x1._step) and (b := x2._step):
            left, right = a.rule, b.rule
            if left and right and (a is b or left.name in _BARE or right.name in _BARE):
                first, second = _magnitude(a), _magnitude(b)
                if first and second and (a is b or first.shares_its_kink(second)):
                    return of_magnitudes(x1, x2, first, second)
        elif x1 is x2 and _in_a_body(x1):
            return evenly(lambda x: function(x, x), lambda square: square, x1)
        return function(x1, x2)

    return call
