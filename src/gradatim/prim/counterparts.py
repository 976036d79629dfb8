"""Record a primitive's spelling as calls of operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.core.context import Setting, recorder
from gradatim.ir import Function, Node, constant, rebuild
from gradatim.ir.graph import result_types
from gradatim.tracing.trace import Trace


def as_operators(
    node: Node, args: Sequence[Node], spelling: Callable[..., Any] | None = None
) -> list[Node]:
    """Return the results of the primitive of `node` for `args`, as calls of operators.

    `spelling` takes the place of the primitive's own.
    """
    write, trace = spelling or p.primitive_of(node).spelled, Trace(node.op.name)
    trace.has_rows = False
    with Setting(recorder, trace):
        made = write(sys.modules["gradatim"], *map(trace.adopt, args), **node.params)
    known = {arg: arg for arg in args} | {x.input: constant(x.snapshot) for x in trace.arrays}
    outputs = [x._value for x in (made if isinstance(made, tuple) else [made])]
    results = rebuild(outputs, _without_identities, known)
    assert tuple(result.type for result in results) == result_types(node)
    return results


def _without_identities(node: Node, args: list[Node]) -> Node | None:
    op = node.op
    returns_argument = isinstance(op, Function) and op.graph.outputs == op.graph.inputs
    return args[0] if op is p.stop_gradient or (returns_argument and len(args) == 1) else None
