"""Decide which requested gradients run in Taylor mode, and lower them all to primitives."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gradatim import primitives as p
from gradatim.autodiff.basis import Basis, Direction, Polynomial
from gradatim.autodiff.partials import PARTIAL, Partials, Path, polynomial_of
from gradatim.autodiff.requests import GRADIENT, Request
from gradatim.autodiff.rows import peel, row_axes
from gradatim.autodiff.taylor import Taylor
from gradatim.ir import Node, array_type, consumers, decompose, dependents, rebuild, toposort
from gradatim.ir.graph import PICK, reapply

# Beyond this, even writing a request down as partial derivatives costs more than reverse mode.
_MOST_PARTIALS = 4096
_MOST_DIRECTIONS = 512
_MOST_WITHOUT_ROWS = 128

_tags = itertools.count()


def lower(outputs: Sequence[Node]) -> tuple[list[Node], list[str]]:
    """Return `outputs` in primitives alone, and a line on the mode of each derivative."""
    outputs = _mark_variables(outputs)
    refusals: dict[Node, str] = {}
    while True:
        plan = _Plan(outputs, refusals)
        bases = plan.bases_if_cheaper()
        if bases is not None:
            return _drop_markers(_expand(plan.outputs, bases)), plan.report(bases)


def _mark_variables(outputs: Sequence[Node]) -> list[Node]:
    """Decompose, keeping each value that a request names apart from equal ones."""
    requests = [Request.of(node) for node in toposort(outputs) if node.op is GRADIENT]
    named = {node for request in requests for node in (*request.inputs, *request.cuts)}
    return decompose(
        outputs, lambda old, new: p.variable(new, tag=next(_tags)) if old in named else new
    )


def _drop_markers(outputs: Sequence[Node]) -> list[Node]:
    markers = (p.variable, p.stop_gradient)
    return rebuild(outputs, lambda node, args: args[0] if node.op in markers else None)


def _resolver(
    answer: Callable[[Node, Request], list[Node] | None],
    other: Callable[[Node, list[Node]], Node | None],
) -> Callable[[Node, list[Node]], Node | None]:
    """Return a rule for `rebuild` that replaces the requests which `answer` can answer."""
    answers: dict[Node, list[Node] | None] = {}

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is GRADIENT:
            answers[node] = answer(node, Request.of(node, args))
            return None
        gradients = answers.get(node.args[0]) if node.op is PICK else None
        return gradients[node.params["index"]] if gradients else other(node, args)

    return replace


def _expand(outputs: Sequence[Node], bases: dict[int, Basis]) -> list[Node]:
    variables: dict[int, Node] = {}
    taylor = Taylor(variables)

    def expand(node: Node, args: list[Node]) -> Node | None:
        if node.op is p.variable:
            variables[node.params["tag"]] = reapply(node, args)
        if node.op is not PARTIAL:
            return None
        polynomial = polynomial_of(node)
        basis = bases[next(iter(polynomial))[0].tag]
        return taylor.apply(polynomial, args[0], basis) or p.full(node.type, 0)

    return rebuild(outputs, _resolver(lambda _, request: request.in_reverse(), expand))


class _StandAside(Exception):
    """Taylor mode can't answer a request. The message says why."""


@dataclass
class _Family:
    """Variables whose derivatives are carried together."""

    tags: set[int]
    requests: list[Node] = field(default_factory=list)
    operators: list[Polynomial] = field(default_factory=list)


class _Plan:
    """The graph with every request that allows it rewritten as partial derivatives."""

    def __init__(self, outputs: Sequence[Node], refusals: dict[Node, str]) -> None:
        self._refusals = refusals
        self._readers = consumers(toposort(outputs))
        self._results = set(outputs)
        self._orders: dict[Node, int] = {}
        self._partials = Partials()
        self._derived: dict[Node, bool] = {}
        merge = self._partials.merge
        self.outputs = rebuild(outputs, _resolver(self._answer, lambda n, a: merge(reapply(n, a))))

    def _answer(self, node: Node, request: Request) -> list[Node] | None:
        if node in self._refusals:
            return None
        picks = {reader.params["index"]: reader for reader in self._readers[node]}
        try:
            return [
                self._gradient(node, request, x, picks[index]) if index in picks else x
                for index, x in enumerate(request.inputs)
            ]
        except _StandAside as reason:
            self._refusals[node] = str(reason)
            self._orders.pop(node, None)
            return None

    def _gradient(self, node: Node, request: Request, x: Node, result: Node) -> Node:
        path = dependents(request.outputs, [x])
        if any(step.op is GRADIENT for step in path):
            raise _StandAside("it differentiates a result of reverse mode")
        if not set(request.cuts).isdisjoint(path):
            raise _StandAside("part of its graph is cut off")
        if x.type.size == 0 or x.dtype.kind != "f":
            raise _StandAside("its input is empty or not real")
        ends = peel(request.outputs, request.seeds, x, path)
        between = Path(dependents(ends, [x]))
        rows = row_axes(x, between.nodes)
        positions = self._positions_read(result, set(rows))
        order = between.order() + 1
        if not rows and len(positions) > _MOST_WITHOUT_ROWS:
            raise _StandAside("its input has no rows that stay apart")
        if len(positions) > 1 and order == 1 and not node.params["differentiable"]:
            raise _StandAside("one backward pass gives the whole gradient")
        if len(positions) * max(1, len(between.partials)) > _MOST_PARTIALS:
            raise _StandAside("it would take too many directions")
        self._orders[node] = max(order, self._orders.get(node, 0))

        plain = self._without_partials(between.nodes)
        shape = tuple(size if axis in rows else 1 for axis, size in enumerate(x.shape))
        zeros = p.full(array_type(shape, x.dtype), 0)
        columns = {}
        for position in positions:
            slopes = between.along(Direction(x.params["tag"], position), list(ends), plain)
            columns[position] = p.total(
                slope
                and _per_row(p.mul(ends[end], slope), [at[end] for at in rows.values()], zeros)
                for end, slope in zip(ends, slopes, strict=True)
            )
        return self._partials.tidy([_join(columns, x, set(rows), zeros)])[0]

    def _without_partials(self, nodes: Sequence[Node]) -> set[Node]:
        for node in toposort(nodes, self._derived):
            self._derived[node] = node.op is PARTIAL or any(self._derived[a] for a in node.args)
        return {node for node in nodes if not self._derived[node]}

    def _positions_read(self, gradient: Node, rows: set[int]) -> list[tuple[int, ...]]:
        """Return the columns of a gradient that the program goes on to use."""
        if (
            math.prod(n for axis, n in enumerate(gradient.shape) if axis not in rows)
            > _MOST_DIRECTIONS
        ):
            raise _StandAside("its input has too many entries that interact")
        copies = [gradient, *[n for n in self._readers[gradient] if n.op is p.stop_gradient]]
        readers = [n for copy in copies for n in self._readers[copy] if n not in copies]
        windows = [n.params["window"] for n in readers if n.op is p.slice_]
        if len(windows) < len(readers) or not self._results.isdisjoint(copies):
            windows = [p.whole(gradient.shape)]
        positions: set[tuple[int, ...]] = set()
        for window in windows:
            ranges = [
                range(-1, 0) if axis in rows else range(start, start + count * step, step)
                for axis, (start, count, step) in enumerate(window)
            ]
            positions.update(itertools.product(*ranges))
        return sorted(positions)

    def bases_if_cheaper(self) -> dict[int, Basis] | None:
        """Return a basis for each variable, or refuse what reverse mode does with less work.

        Both costs are counted in passes through the function. In reverse, each gradient goes
        back through all the passes beneath it, so its cost doubles with its order.
        """
        bases: dict[int, Basis] = {}
        settled = True
        for family in self._families():
            basis = Basis(family.operators)
            forward = len(basis.components())
            reverse = sum(2 ** (self._orders[request] - 1) for request in family.requests)
            if forward > reverse and family.requests:
                reason = f"it takes {reverse + 1} passes, and Taylor mode {forward + 1}"
                self._refusals.update(dict.fromkeys(family.requests, reason))
                settled = False
            bases.update(dict.fromkeys(family.tags, basis))
        return bases if settled else None

    def _families(self) -> list[_Family]:
        families: dict[int, _Family] = {}

        def unite(tags: Iterable[int]) -> _Family:
            first, *others = [families.setdefault(tag, _Family({tag})) for tag in tags]
            for other in others:
                if not other.tags <= first.tags:
                    first.tags |= other.tags
                    first.requests += other.requests
                    first.operators += other.operators
                    families.update(dict.fromkeys(other.tags, first))
            return first

        for request in self._orders:
            unite(x.params["tag"] for x in Request.of(request).inputs).requests.append(request)
        for node in toposort(self.outputs):
            if node.op is PARTIAL:
                polynomial = polynomial_of(node)
                unite({d.tag for term in polynomial for d in term}).operators.append(polynomial)
        return list({id(family): family for family in families.values()}.values())

    def report(self, bases: dict[int, Basis]) -> list[str]:
        lines: dict[str, int] = defaultdict(int)
        for node in sorted([*self._orders, *self._refusals], key=lambda node: node.serial):
            if node in self._refusals:
                mode = f"reverse mode, because {self._refusals[node]}"
            else:
                carried = len(bases[Request.of(node).inputs[0].params["tag"]].components())
                mode = f"Taylor mode, order {self._orders[node]}, {carried} derivatives carried"
            lines[f"grad at {node.params['origin']}: {mode}"] += 1
        return [line + (f" ({count} calls)" if count > 1 else "") for line, count in lines.items()]


def _per_row(term: Node, rows: list[int], like: Node) -> Node:
    """Sum `term` within each row, and lay the result out like one column of the gradient."""
    summed = p.reduce_sum(term, axes=tuple(axis for axis in range(term.ndim) if axis not in rows))
    ordered = p.permute(summed, axes=tuple(sorted(rows).index(axis) for axis in rows))
    return p.convert(p.reshape(ordered, shape=like.shape), dtype=like.dtype)


def _join(
    columns: dict[tuple[int, ...], Node | None], x: Node, rows: set[int], zeros: Node
) -> Node:
    """Put the columns of a gradient side by side. Those that nothing reads are `zeros`."""
    ranges = [[-1] if axis in rows else range(size) for axis, size in enumerate(x.shape)]
    pieces = [columns.get(position) or zeros for position in itertools.product(*ranges)]
    for axis in reversed(range(x.ndim)):
        count = len(ranges[axis])
        pieces = [p.concat(*pieces[i : i + count], axis=axis) for i in range(0, len(pieces), count)]
    return pieces[0]
