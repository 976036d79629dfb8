"""Find out whether a derivative depends on the slope that convention gives a kink.

`abs(x)` becomes `abs(x) - probe(where(x == 0, gain * x, 0))`, which has the same value. A probe
gives zeros, so the derivatives are the same too, until it is switched on: then the kink has another
slope. A derivative that changes with it was taken at a kink, of a value that moves.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff import masks
from gradatim.ir import Array, Graph, Node, Type, constant, rebuild
from gradatim.ir.graph import reapply
from gradatim.primitives.logic import equals
from gradatim.primitives.structural import Linear

R = TypeVar("R")


@dataclass
class Probing:
    """One run of graphs with probes, each of which is named by the calls that it stands for."""

    #: The calls whose probes are switched on. `None` is all.
    on: Collection[str] | None = ()
    #: The calls whose probes were given anything but zeros, and the largest such entry.
    reached: dict[str, None] = field(default_factory=dict)
    largest: float = 0

    def run(self, work: Callable[[], R]) -> R:
        before, _state.probing = _state.probing, self
        try:
            return work()
        finally:
            _state.probing = before


class _State(threading.local):
    # Not a context variable, since NumPy's functions run in a context of their own.
    probing: Probing | None = None


_state = _State()


class Probe(Linear):
    """Zeros, or its argument while one of its `calls` is switched on."""

    transposes_masks = False

    def result_type(self, x: Type, *, calls: tuple[str, ...]) -> Type:
        return x

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False

    def evaluator(self, x: Type, *, calls: tuple[str, ...]) -> Callable[..., Array]:
        def probe(value: Array) -> Array:
            probing = _state.probing
            if probing and value.any():
                probing.reached.update(dict.fromkeys(calls))
                finite = np.abs(value[np.isfinite(value)])
                probing.largest = max(probing.largest, float(finite.max(initial=0)))
                if probing.on is None or any(call in probing.on for call in calls):
                    return value
            return np.zeros_like(value)

        return probe

    def labels(self, node: Node) -> list[p.Labels]:
        return [tuple(range(node.ndim))]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        return self(args[0], **node.params)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, **node.params)


PROBE = Probe("probe")


def with_probes(graph: Graph, call: str, seed: Sequence[int]) -> Graph:
    """Return `graph` with a probe at each kink. `call` names them."""
    generator = np.random.default_rng(seed)

    def probed(gap: Node, at: Node | None = None) -> Node:
        # Unequal gains, so that the kinks of |x - y| and |y - x| don't cancel.
        gains = constant(generator.uniform(0.5, 1.5, gap.shape), gap.dtype)
        at = at or equals(gap, 0)
        return masks.cleared(PROBE(masks.cleared(p.mul(gains, gap), at), calls=(call,)), at)

    def replace(old: Node, args: list[Node]) -> Node:
        node = reapply(old, args)
        change = _change(node, probed) if node.dtype.kind == "f" else None
        return p.sub(node, change) if change else node

    return Graph(graph.inputs, tuple(rebuild(graph.outputs, replace)))


def _change(node: Node, probed: Callable[..., Node]) -> Node | None:
    """Return zeros that are linear in whatever takes `node` off its kink, if it has one."""
    op, args = node.op, node.args
    if op in (p.abs_, p.sign):
        return probed(args[0])
    if isinstance(op, p.Extremum):
        return probed(p.sub(*args))
    if op is p.hypot:
        return p.total(probed(arg, equals(node, 0)) for arg in args)
    if op is p.root:
        change = _of_squares(args[0], probed)
        return change and masks.cleared(change, equals(node, 0))
    if op is p.where and (x := _rectified(*args)):
        return probed(x)
    if op in (p.reduce_max, p.reduce_min):
        # Largest entries that move together keep their gaps of zero.
        reduction: Any = op
        gaps = p.sub(args[0], reduction.restore(node, node))
        return p.reduce_sum(probed(gaps), **node.params)
    return None


def _of_squares(total: Node, probed: Callable[..., Node]) -> Node | None:
    """Return a sum of squares, with a probe of each term's root in its place."""
    if total.op is p.mul and total.args[0] is total.args[1]:
        return probed(total.args[0])
    if total.op not in (p.add, p.reduce_sum, p.reshape):
        return None
    terms = [term for arg in total.args if (term := _of_squares(arg, probed))]
    return total.op.with_args(total, terms) if len(terms) == len(total.args) else None


def _rectified(condition: Node, a: Node, b: Node) -> Node | None:
    """Return the `x` of a selection like `where(x <= 0, 0, x)`, as in `relu` and its relatives."""
    if condition.op not in (p.less, p.less_equal):
        return None
    for x, bound in (condition.args, condition.args[::-1]):
        # `where(x < 0, -x, x)` is the remedy for a kink.
        if p.uniform_value(bound) == 0 and x in (a, b) and p.neg(x) not in (a, b):
            return x
    return None
