"""Find the runs of elementwise work that are one smooth function of one array, as SiLU is."""

from __future__ import annotations

import functools
import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.size_constants import uniform_example
from gradatim.ir import Node, array_type, placeholder, toposort

_ARITHMETIC = (p.add, p.sub, p.neg, p.mul)


class _Origin(NamedTuple):
    root: Node
    #: Whether anything but a polynomial lies between.
    curved: bool = False


class Activations:
    """Tells which array each node is a function of. It remembers what it has seen."""

    def __init__(self) -> None:
        self._origins: dict[Node, _Origin] = {}
        self.riccati = functools.cache(_riccati)

    def argument(self, node: Node) -> Node | None:
        """Return the z of which `node` is a function f(z) alone, if f is worth treating whole."""
        for step in toposort([node], self._origins):
            self._origins[step] = self._origin(step)
        root, curved = self._origins[node]
        return root if curved else None

    def _origin(self, node: Node) -> _Origin:
        op = node.op
        # `where` stays outside, since a selection must never become a product.
        if not isinstance(op, p.Elementwise) or not (op.partials or op in _ARITHMETIC):
            return _Origin(node)
        varying = [self._origins[arg] for arg in node.args if uniform_example(arg) is None]
        if node.dtype.kind != "f" or len({origin.root for origin in varying}) != 1:
            return _Origin(node)
        if any(origin.curved for origin in varying):
            return _Origin(varying[0].root, True)
        if op in _ARITHMETIC:
            return varying[0]
        # The bare derivatives of log(z) or 1 / z overflow long before those of the whole do.
        return _Origin(varying[0].root, True) if has_no_pole(node) else _Origin(node)


class Riccati(NamedTuple):
    """A function whose slope is a quadratic in its value, as in tanh' = 1 - tanh².

    When the value changes by d, the slope changes by `linear` · d + `quadratic` · d².
    """

    linear: Node
    quadratic: Fraction


def _riccati(node: Node, root: Node) -> Riccati | None:
    """Read from the first-order rules whether `node` is such a function of `root`."""
    slope = _slope(node, root)
    second = slope and _slope(slope, root)
    if not second or second.op is not p.mul or slope not in second.args:
        return None
    linear = second.args[second.args[0] is slope]
    outer, function = _without_factors(linear)
    inner, rest = _without_factors(_slope(function, root) or function)
    return Riccati(linear, outer * inner / 2) if rest is slope and function is not slope else None


def _slope(node: Node, root: Node) -> Node | None:
    if isinstance(node.op, p.Elementwise) and node.op.partials and node.args == (root,):
        return node.op.partial(node, 0)
    return None


def _without_factors(node: Node) -> tuple[Fraction, Node]:
    """Return c and y, where `node` is c · y."""
    if node.op is p.neg:
        return Fraction(-1), node.args[0]
    for factor, rest in itertools.permutations(node.args if node.op is p.mul else (), 2):
        if (value := p.uniform_value(factor)) is not None:
            return Fraction(value), rest
    return Fraction(1), node


def has_no_pole(node: Node) -> bool:
    """Whether an elementwise step and all its derivatives are finite for finite arguments."""
    op = node.op
    if op is p.div:
        return uniform_example(node.args[1]) is not None
    return len(node.args) == 1 and not node.params and _never_divides(op)


@functools.cache
def _never_divides(op: p.Elementwise) -> bool:
    """Whether the derivatives of `op`, to any order, are free of quotients and powers."""
    seen, pending = {op}, [op(placeholder(array_type((), np.dtype(float))))]
    while pending:
        node = pending.pop()
        assert isinstance(node.op, p.Elementwise)
        for step in toposort([node.op.partial(node, 0)]):
            if isinstance(step.op, p.Elementwise) and step.op.partials and step.op not in seen:
                if len(step.args) > 1 or step.params:
                    return False
                seen.add(step.op)
                pending.append(step)
    return True
