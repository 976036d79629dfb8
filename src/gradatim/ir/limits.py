"""The limits on what the library takes on. Past one it refuses, before the machine runs out."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

R = TypeVar("R")

#: In one trace, operator, static program or loaded file.
MOST_OPERATIONS = 1_000_000
#: Working out derivatives may make `MOST_OPERATIONS`, and this many more for each one given.
MOST_GROWTH = 50
#: On the tape, a gradient that has grown by more than this is not differentiated again.
LARGEST_NESTED = 20_000
#: The next factorial overflows float64.
HIGHEST_ORDER = 170
#: In one array, even one that is only broadcast or streamed.
MOST_ENTRIES = 2**40
#: In one `einsum`, whose search for an order takes their cube.
MOST_FACTORS = 128

#: New nodes are charged to the budget this many at a time, which costs next to nothing.
CHARGED_TOGETHER = 1024


class ArrayTooLarge(MemoryError):
    """A shape is past the limit, so nothing was allocated."""


class TooManyOperations(RuntimeError):
    """A graph is past the limit."""


def check_shape(shape: Sequence[object]) -> None:
    """Raise `MemoryError` if no array may have this shape. Empty and unknown axes count as one."""
    entries = 1
    for size in shape:
        if type(size) is int and size > 1:
            entries *= size
    if entries > MOST_ENTRIES:
        raise ArrayTooLarge(
            f"An array of shape {tuple(shape)} is past the limit of {MOST_ENTRIES:,} entries. "
            "Check the shapes that broadcast to it, or work in parts."
        )


def check_order(name: str, order: int) -> None:
    if order > HIGHEST_ORDER:
        raise ValueError(f"{name}: order {order} is past the limit of {HIGHEST_ORDER}.")


def check_operations(what: object, count: int) -> None:
    if count > MOST_OPERATIONS:
        raise TooManyOperations(
            f"There are more than {MOST_OPERATIONS:,} operations in {what}, which is the limit. "
            "Loops are unrolled: check that each ends, or compile one step and loop outside."
        )


def _check_derivatives(count: int, most: int) -> None:
    if count > most:
        raise TooManyOperations(
            f"These derivatives take more than {most:,} operations, which is the limit. Each "
            "nested gradient in reverse mode multiplies the work. Lower the order, or use "
            "gd.func.derivative or gd.func.taylor, whose cost grows slowly with it."
        )


def check_taped(steps: int) -> None:
    """Raise if a pass that keeps its graph would go over too many steps."""
    _check_derivatives(steps, MOST_OPERATIONS)


def check_nested(size: int, first_size: int) -> None:
    """Raise if the gradient of an operator has grown too much to be differentiated again."""
    _check_derivatives(size, LARGEST_NESTED + MOST_GROWTH * first_size)


@dataclass
class _Budget:
    most: int
    spent: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


def within_budget(given: int, work: Callable[[], R]) -> R:
    """Do `work`, which differentiates `given` operations, or raise once it has made too many."""
    context = copy_context()
    context.run(_budget.set, _Budget(MOST_OPERATIONS + MOST_GROWTH * given))
    return context.run(work)


def charge(count: int) -> None:
    """Count new nodes, or work that is as costly, against the budget in force, if there is one."""
    if budget := _budget.get():
        budget.spent += count
        _check_derivatives(budget.spent, budget.most)
