"""Derivatives of a graph along a straight line, to any order."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.basis import Basis, Direction
from gradatim.autodiff.taylor import Taylor
from gradatim.ir import Graph, Node, constant, placeholder, rebuild, toposort
from gradatim.ir.collector import uncollected
from gradatim.ir.limits import within_budget

# The graph holds no other variable, and none is left in the result.
_TAG = -1


def along_a_line(graph: Graph, moving: Sequence[Node], order: int) -> Graph:
    """Return the derivatives of the outputs, from order 0 to `order`, as the `moving` inputs move.

    The new graph takes a velocity for each of those after its own inputs.
    """
    given = len(toposort(graph.outputs))
    return uncollected(lambda: within_budget(given, lambda: _along_a_line(graph, moving, order)))


def _along_a_line(graph: Graph, moving: Sequence[Node], order: int) -> Graph:
    velocities = [placeholder(x.type) for x in moving]
    time = p.variable(constant(0, np.dtype("float64")), tag=_TAG)
    lines = {
        x: p.add(x, p.mul(p.broadcast(p.convert(time, dtype=x.dtype), shape=x.shape), velocity))
        for x, velocity in zip(moving, velocities, strict=True)
    }
    outputs = rebuild(graph.outputs, known=dict(lines))
    operators = [{(Direction(_TAG, ()),) * n: Fraction(1)} for n in range(1, order + 1)]
    taylor, basis = Taylor({_TAG: time}), Basis(operators)
    derivatives = [
        taylor.apply(operator, output, basis) or p.full(output.type, 0)
        for operator in operators
        for output in outputs
    ]
    # At time zero the line is at x exactly, whatever 0 * velocity gives.
    results = rebuild(
        [*outputs, *derivatives],
        lambda node, args: args[0] if node.op is p.variable else None,
        {line: x for x, line in lines.items()},
    )
    return Graph((*graph.inputs, *velocities), tuple(results))
