"""A function f applied to the eigenvalues of a Hermitian matrix, and its derivatives of any order.

With A = V Λ Vᴴ, and each direction written in the eigenvectors, the derivative along E₁, …, Eₖ is

    Σ  f[λ(i₀), …, λ(iₖ)]  E₁[i₀, i₁] ⋯ Eₖ[iₖ₋₁, iₖ]

over the inner indices and the orders of the directions (Daleckii and Krein). No eigenvector is
differentiated, so nothing is divided by a gap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff import masks
from gradatim.autodiff.batching import batch
from gradatim.autodiff.divided_differences import divided_differences, rounding_error
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.size_constants import uniform_example
from gradatim.autodiff.support import Supports
from gradatim.autodiff.transpose import Cotangent, pull_back
from gradatim.ir import Graph, Node, Type, array_type, constant, placeholder
from gradatim.ir.bodies import Body
from gradatim.primitives.linalg.algebra import (
    adjoint,
    distinct,
    in_dtype,
    in_each_row,
    times,
    transposed,
)

# Beyond the first order, one matrix may have this many divided differences.
_LARGEST_TABLE = 2**24


class Spectral(p.Composite, p.LinearInRest):
    """The gradient of trace F(A), where F' = f, differentiated once along each of some tangents.

    The primals are A and what f captured, and `body` is f as a function of an eigenvalue and those.
    The tangents follow, and `along` has the position of each one's primal. The gradient is for the
    primal at `wrt`, so with no tangents and a `wrt` of zero it is the transpose of f(A).

    Under `vmap`, a captured value and its tangents may have some leading axes of the stack.
    The result has `depth` of them.
    """

    def result_type(
        self, *types: Type, body: Body, along: tuple[int, ...], wrt: int, depth: int
    ) -> Type:
        a = types[0]
        p.eigvalsh.check_matrices(a, "square")
        if min((wrt, *along)) != 0 or list(along) != sorted(along):
            raise ValueError(f"{self.name}: there is no derivative along {along} for {wrt}.")

        def of(owner: int, depth: int) -> Type:
            x = body.inputs[owner]
            return array_type((*a.shape[:-2][:depth], *x.shape), x.dtype) if owner else a

        for type, owner in zip(types, _owners(body, along), strict=True):
            if type is not of(owner, len(type.shape) - body.inputs[owner].ndim):
                raise ValueError(f"{self.name}: {type} doesn't fit the matrices {a}.")
        return of(wrt, depth)

    def nonlinear(self, node: Node) -> int:
        return len(node.params["body"].inputs)

    def _tangents(self, node: Node) -> list[tuple[int, Node]]:
        return list(zip(node.params["along"], node.args[self.nonlinear(node) :], strict=True))

    def _with(self, node: Node, tangents: Sequence[tuple[int, Node]], **changed: int) -> Node:
        # In one order, so that equal derivatives are one node.
        ordered = sorted(tangents, key=lambda pair: (pair[0], pair[1].serial))
        params = {**node.params, "along": tuple(owner for owner, _ in ordered), **changed}
        return self(*node.args[: self.nonlinear(node)], *[t for _, t in ordered], **params)

    def jvp(self, node: Node, tangents: p.Tangents) -> Node | None:
        known, count = self._tangents(node), self.nonlinear(node)
        terms = [self._with(node, [*known, (i, t)]) for i, t in enumerate(tangents[:count]) if t]
        for i, tangent in enumerate(tangents[count:]):
            if tangent:
                terms.append(
                    self._with(node, [*known[:i], (known[i][0], tangent), *known[i + 1 :]])
                )
        return p.total(terms)

    def transpose(self, node: Node, cotangent: Node, index: int) -> Node:
        known = self._tangents(node)
        wrt, _ = known.pop(index - self.nonlinear(node))
        known.append((node.params["wrt"], cotangent))
        return self._with(node, known, wrt=wrt, depth=_depths(node)[index])

    def labels(self, node: Node) -> list[p.Labels]:
        # The axes that `body` itself has are fixed, as those of its captured values are.
        free = min(node.params["depth"], _depths(node)[0] - _own_axes(node.params["body"]))
        return [
            tuple(axis if axis < min(depth, free) else None for axis in range(arg.ndim))
            for arg, depth in zip(node.args, _depths(node), strict=True)
        ]

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        whole = [
            new if owner and not depth else p.broadcast(new, shape=(size, *old.shape))
            for new, old, depth, owner in zip(
                args, node.args, _depths(node), _owners(**node.params), strict=True
            )
        ]
        return self(*whole, **{**node.params, "depth": node.params["depth"] + 1})

    def expanded(self, *args: Node, **params: Any) -> Node:
        body, along, wrt = params["body"], params["along"], params["wrt"]
        count, types = len(body.inputs), [arg.type for arg in args]
        if not wrt:
            tangents = list(zip(along, args[count:], strict=True))
            return transposed(_derivative(body, args[:count], tangents))
        # It is the transpose of the derivative along one more tangent. The first tangent, which
        # is always one of A, is the cotangent there.
        *inputs, last = map(placeholder, [*types, self.result_type(*types, **params)])
        (_, first), *others = tangents = list(zip(along, inputs[count:], strict=True))
        y = _derivative(body, inputs[:count], [*others, (wrt, last)])
        # A matrix that `where` left out has a cotangent of zeros, and may be NaN itself.
        moving = functools.reduce(masks.both, [_moves(t) for owner, t in tangents if not owner])
        (found,) = pull_back([y], [Cotangent(p.conj(transposed(first)), moving)], [last])
        gradient = p.conj(found.dense()) if found else p.full(last.type, 0)
        # The tangent's value still chooses how each difference is found, and must favour nothing.
        shape = body.inputs[wrt].shape
        generic = np.cos(np.arange(1, math.prod(shape) + 1) ** 2).reshape(shape)
        probe = p.broadcast(constant(generic.astype(last.dtype)), shape=last.shape)
        return Graph((*inputs, last), (gradient,)).apply([*args, probe])[0]


def _moves(direction: Node) -> masks.Mask:
    """Return the matrices of `direction` that aren't all zeros."""
    nonzero = p.not_equal(direction, p.full(direction.type, 0))
    return masks.projected(nonzero, [*range(direction.ndim - 2), None, None], direction.shape)


def _own_axes(body: Graph) -> int:
    """Return how many of the stack's last axes f was recorded with."""
    return max(body.inputs[0].ndim - 1, 0)


def _owners(body: Body, along: tuple[int, ...], **others: int) -> tuple[int, ...]:
    """Return the position of the primal that each argument is, or is a tangent of."""
    return (*range(len(body.inputs)), *along)


def _depths(node: Node) -> list[int]:
    """Return how many axes of the stack each argument has."""
    ranks = [2, *[x.ndim for x in node.params["body"].inputs[1:]]]
    return [arg.ndim - ranks[i] for arg, i in zip(node.args, _owners(**node.params), strict=True)]


def _differentiated(y: Node, x: Node, tangent: Node) -> Node:
    return linearize([y], {x: tangent}, jvp=Supports().jvp)[0] or p.full(y.type, 0)


def _at_each(graph: Graph, points: Node, captured: Sequence[Node], stack: int) -> list[Node]:
    """Apply a function of one eigenvalue to `points`, whose first axes are the stack."""
    x, inner = graph.inputs[0], points.shape[stack:]
    outer = stack - _own_axes(graph)
    depths = [arg.ndim - own.ndim for arg, own in zip(captured, graph.inputs[1:], strict=True)]
    # The function's own axes go last, and it is mapped over all the others.
    axes = (*range(outer), *range(stack, points.ndim), *range(outer, stack))
    moved = p.permute(points, axes=axes)
    mapped = moved.shape[: outer + len(inner)]
    for axis, size in reversed(list(enumerate(mapped))):
        graph = batch(graph, [True, *[axis < depth for depth in depths]], size)
    results = graph.apply([p.reshape(moved, shape=(*mapped, *x.shape)), *captured])
    back = tuple(map(axes.index, range(points.ndim)))
    return [p.permute(p.reshape(y, shape=moved.shape), axes=back) for y in results]


def _derivative(body: Body, primals: Sequence[Node], tangents: Sequence[tuple[int, Node]]) -> Node:
    """Return f(A), differentiated along each tangent. It comes with its primal's position."""
    (a, *captured), (x, *inputs), tower = primals, body.inputs, [body.outputs[0]]
    directions = [tangent for owner, tangent in tangents if not owner]
    for owner, tangent in tangents:
        if owner:
            inputs.append(placeholder(body.inputs[owner].type))
            captured.append(tangent)
            tower = [_differentiated(tower[0], body.inputs[owner], inputs[-1])]
    for _ in directions:
        tower.append(_differentiated(tower[-1], x, p.full(x.type, 1)))

    def of_f(order: int, points: Node) -> list[Node]:
        graph = Graph((x, *inputs), (tower[order], rounding_error(tower[order], x)))
        return _at_each(graph, points, captured, a.ndim - 2)

    n, order = int(a.shape[-1]), len(directions)
    if order > 1 and n ** (order + 1) > _LARGEST_TABLE:
        raise ValueError(
            f"A derivative of order {order} of logm or matrix_function, for a matrix of {n} × {n}, "
            f"needs {n}^{order + 1} divided differences, and the limit is 2^24. For eigenvalues "
            "that stay apart, apply the function to those of eigh."
        )
    matrix = distinct(a)
    # A complex f has made a real matrix complex.
    if matrix.op is p.complex_ and uniform_example(matrix.args[1]) == 0:
        matrix = matrix.args[0]
    values, v = p.eigvalsh(matrix), in_dtype(p.eigvecsh(matrix), a.dtype)
    if x.ndim or any(arg.ndim > own.ndim for arg, own in zip(captured, inputs, strict=True)):
        values = p.broadcast(values, shape=a.shape[:-1])
    table = in_dtype(divided_differences(of_f, values, order), a.dtype)
    table, v = (
        p.broadcast(table, shape=(*a.shape[:-1], *[n] * order)),
        p.broadcast(v, shape=a.shape),
    )
    if not directions:
        return times(p.mul(v, in_each_row(table, v)), adjoint(v))
    within = [times(adjoint(v), times(direction, v)) for direction in directions]
    return times(times(v, _along_paths(table, within)), adjoint(v))


def _along_paths(table: Node, directions: Sequence[Node]) -> Node:
    """Return the sum at the top of this file, for each first and last index."""
    stack = tuple(range(directions[0].ndim - 2))

    def indices(count: int) -> tuple[int, ...]:
        return tuple(range(len(stack) + count))

    @functools.cache
    def paths(steps: tuple[Node, ...]) -> Node:
        if len(steps) == 1:
            return steps[0]
        *before, end = out = indices(len(steps) + 1)
        terms = []
        for last in dict.fromkeys(steps):
            others = list(steps)
            others.remove(last)
            term = p.contract_as(paths(tuple(others)), before, last, (*stack, before[-1], end), out)
            terms.append(p.scale(term, steps.count(last)))
        return p.total(terms) or terms[0]

    every = indices(len(directions) + 1)
    ends = (*indices(1), every[-1])
    return p.contract_as(table, every, paths(tuple(directions)), every, ends)


SPECTRAL = Spectral("spectral")
