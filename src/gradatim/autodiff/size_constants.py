"""Scalars that are made of symbolic sizes alone, such as the divisor of a mean.

With numbers for the sizes they would be constants. The planner must treat them alike, or the bits
of a result would depend on whether its size had varied.
"""

from __future__ import annotations

import cmath
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.ir import CONSTANT, Node
from gradatim.ir.size_guards import free_symbols
from gradatim.ir.sizes import derived, guards_in_force, size_of, symbolic

_DEEPEST = 8


def uniform_example(node: Node) -> Any:
    """Return the number that fills `node` at the example sizes, if it is made of sizes alone.

    Only whether it is 0, 1, -1 or not finite is guarded. Use it further only after `pin_example`.
    """
    value, guards = p.uniform_value(node), guards_in_force.get()
    if value is not None or not guards or not (recipe := _recipe(p.unbroadcast(node))):
        return value
    if not symbolic(recipe) or not guards.can_answer(recipe):
        return None
    guards.pin(derived(_kind, recipe))
    return _value(guards.value(recipe)).item()


def pin_example(node: Node) -> None:
    if guards := guards_in_force.get():
        for symbol in free_symbols(_recipe(p.unbroadcast(node))):
            guards.pin(size_of(symbol))


def _recipe(node: Node, depth: int = _DEEPEST) -> tuple[Any, ...] | None:
    """Return the node, the values of its params, and the recipes of its arguments."""
    if node.op is CONSTANT and node.type.size == 1:
        return (node,)
    if not (depth and isinstance(node.op, p.Primitive) and node.type.size == 1):
        return None
    if node.args and not node.op._folds(node.type, node.args):
        return None
    args = []
    for arg in node.args:
        if (recipe := _recipe(arg, depth - 1)) is None:
            return None
        args.append(recipe)
    return node, tuple(node.params.values()), *args


def _value(recipe: tuple[Any, ...]) -> Any:
    node, *rest = recipe
    if not rest:
        return node.params["value"]
    params = dict(zip(node.params, rest[0], strict=True))
    if not node.args:
        return node.op(**params).params["value"]
    with np.errstate(all="ignore"):
        function = node.op.evaluator(*[arg.type for arg in node.args], **params)
        return np.asarray(function(*map(_value, rest[1:])))


def _kind(recipe: tuple[Any, ...]) -> int:
    value = _value(recipe).item()
    return (0, 1, -1).index(value) if value in (0, 1, -1) else 3 + cmath.isfinite(value)
