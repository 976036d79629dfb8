"""Write the elimination of real matrices up to 3 × 3 as arithmetic on their entries, for an engine.

    solve(a, b)  →  where(|a₁₀| > |a₀₀|, …), a₁₀ / a₀₀, …

XLA fuses that with its surroundings, and a CUDA graph can hold it. Neither holds for their solvers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gradatim import primitives as p
from gradatim.compiler.rewrite.control import in_bodies
from gradatim.control.base import has_control_flow
from gradatim.ir import Node, Op, rebuild

_SIZES = (1, 2, 3)


def unrolled(outputs: Sequence[Node]) -> Sequence[Node]:
    def replace(node: Node, args: list[Node]) -> Node | None:
        write = _WRITERS.get(node.op)
        small = write and args[0].dtype.kind == "f" and args[0].shape[-1] in _SIZES
        return write(*args) if write and small else None

    outputs = rebuild(outputs, replace)
    return in_bodies(outputs, unrolled) if has_control_flow(outputs) else outputs


def _entries(a: Node) -> list[list[Node]]:
    indices, stack = range(a.shape[-1]), a.shape[:-2]
    rows = [p.narrow(a, a.ndim - 2, i, 1) for i in indices]
    return [
        [p.reshape(p.narrow(row, a.ndim - 1, j, 1), shape=stack) for j in indices] for row in rows
    ]


def _like(entry: Node, x: Node) -> Node:
    """Repeat an entry of each matrix along a row of the right-hand side, if `x` is one."""
    lined_up = p.reshape(entry, shape=(*entry.shape, *[1] * (x.ndim - entry.ndim)))
    return p.broadcast(lined_up, shape=x.shape)


def _eliminated(rows: list[list[Node]]) -> tuple[list[list[Node]], Node]:
    """Return each row from its pivot on, and the sign of the exchanges."""
    done, one = [], p.full(rows[0][0].type, 1)
    sign = one
    while rows:
        top, *rows = rows
        for index, row in enumerate(rows):
            larger, pairs = p.less(p.abs_(top[0]), p.abs_(row[0])), list(zip(top, row, strict=True))
            rows[index] = [p.where(_like(larger, a), a, b) for a, b in pairs]
            top = [p.where(_like(larger, a), b, a) for a, b in pairs]
            sign = p.where(larger, p.neg(sign), sign)
        done.append(top)
        # Beneath a pivot of zero there is nothing to eliminate.
        pivot = p.where(p.equal(top[0], p.full(one.type, 0)), one, top[0])
        rows = [
            [
                p.sub(entry, p.mul(_like(p.div(row[0], pivot), above), above))
                for entry, above in zip(row[1:], top[1:], strict=True)
            ]
            for row in rows
        ]
    return done, sign


def _solve(a: Node, b: Node) -> Node:
    rows, _ = _eliminated(
        [[*row, p.narrow(b, a.ndim - 2, i, 1)] for i, row in enumerate(_entries(a))]
    )
    known: list[Node] = []
    for pivot, *factors, right in reversed(rows):
        terms = [p.mul(_like(factor, x), x) for factor, x in zip(factors, known, strict=True)]
        known.insert(0, p.div(functools.reduce(p.sub, terms, right), _like(pivot, right)))
    return p.concat(*known, axis=a.ndim - 2)


def _det(a: Node) -> Node:
    rows, sign = _eliminated(_entries(a))
    return functools.reduce(p.mul, [row[0] for row in rows], sign)


def _slogdet(a: Node) -> Node:
    rows, sign = _eliminated(_entries(a))
    sign = functools.reduce(p.mul, [p.sign(row[0]) for row in rows], sign)
    size = functools.reduce(p.add, [p.log(p.abs_(row[0])) for row in rows])
    # A zero has no sign.
    return p.pack([p.where(p.equal(sign, p.full(sign.type, 0)), p.abs_(sign), sign), size])


_WRITERS: dict[Op, Callable[..., Node]] = {p.solve: _solve, p.det: _det, p.slogdet: _slogdet}
