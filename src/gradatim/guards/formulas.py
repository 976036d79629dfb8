"""Python's arithmetic on symbolic sizes, where the result is no polynomial: `int(0.8 * n)`.

An expression is a tuple of a function and its operands. Each call works it out with Python's own
functions, so its bits are those that the plain function would get.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.core.floats import TracedFloat, TracedNumber
from gradatim.core.methods import table
from gradatim.core.tensor import Tensor
from gradatim.ir.size_guards import SizeGuards, free_symbols
from gradatim.ir.sizes import Size, derived, example, guards_in_force, size_of

_MOST_OPERATIONS = 32
_FAILS, _FALSE, _TRUE, _SIZE, _FLOAT, _NUMPY_FLOAT = range(6)


class Formula:
    """A float that depends on sizes. The watcher does its arithmetic, or puts in its value."""

    __slots__ = ("expression", "operations")

    def __init__(self, expression: tuple[Any, ...], operations: int) -> None:
        self.expression, self.operations = expression, operations

    def pinned(self) -> Any:
        guards: Any = guards_in_force.get()
        for symbol in free_symbols(self.expression):
            guards.pin(size_of(symbol))
        return evaluate(guards.value(self.expression))

    def __eq__(self, other: object) -> bool:
        return bool(self.pinned() == other)

    def __bool__(self) -> bool:
        return bool(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def as_tensor(self) -> Tensor:
        """Return a traced number that promotes as the value would."""
        tensor: Tensor = table.computed(evaluate, (self.expression,), (), np.dtype(float))
        tensor.__class__ = TracedFloat if type(example_of(self)) is float else TracedNumber
        return tensor


SYMBOLS = (Size, Formula)
NUMBERS = frozenset((*SYMBOLS, bool, int, float, np.float64))


def evaluate(expression: Any) -> Any:
    """Return the value of an expression that has numbers for its sizes."""
    if type(expression) is not tuple:
        return expression
    return expression[0](*map(evaluate, expression[1:]))


def expression_of(number: Any) -> Any:
    if type(number) is Formula:
        return number.expression
    # As text, 2.0 differs from 2, and 0.0 from -0.0.
    return (type(number), str(number)) if isinstance(number, float) else number


def example_of(number: Any) -> Any:
    """Return the value that a number has in this call, and record no guard."""
    return evaluate(example(expression_of(number)))


def _outcome(expression: tuple[Any, ...]) -> int:
    try:
        with np.errstate(all="raise"):
            value = evaluate(expression)
    except (ArithmeticError, TypeError, ValueError):
        return _FAILS
    if type(value) is bool:
        return _TRUE if value else _FALSE
    if type(value) is int and 0 <= value < 2**63:
        return _SIZE
    return {float: _FLOAT, np.float64: _NUMPY_FLOAT}.get(type(value), _FAILS)


def applied(guards: SizeGuards, function: Callable[..., Any], numbers: Sequence[Any]) -> Any:
    """Return `function(*numbers)` as a boolean, a size or a formula, or `None` if it is none."""
    expression = (function, *map(expression_of, numbers))
    operations = 1 + sum(x.operations for x in numbers if type(x) is Formula)
    if operations > _MOST_OPERATIONS or not (outcome := guards.pin(derived(_outcome, expression))):
        return None
    if outcome == _SIZE:
        return derived(evaluate, expression)
    return Formula(expression, operations) if outcome >= _FLOAT else outcome == _TRUE
