"""Decide which requested gradients run in Taylor mode, and lower them all to primitives."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gradatim import primitives as p
from gradatim.autodiff.basis import Basis, Direction
from gradatim.autodiff.custom import MARKERS, has_forward_mode, without_markers
from gradatim.autodiff.edge_lists import move_work_to_nodes
from gradatim.autodiff.forward_laplacian import ForwardLaplacian, directions_of
from gradatim.autodiff.partials import PARTIAL, SLOPE, Partials, Path, polynomial_of
from gradatim.autodiff.ranges import take_ranges_first
from gradatim.autodiff.requests import GRADIENT, Request
from gradatim.autodiff.rows import peel, row_axes, weights_of
from gradatim.autodiff.size_constants import pin_example
from gradatim.autodiff.taylor import Taylor
from gradatim.autodiff.variables import mark_variables
from gradatim.ir import Node, array_type, consumers, dependents, rebuild, toposort
from gradatim.ir.collector import uncollected
from gradatim.ir.graph import PICK, reapply
from gradatim.ir.limits import within_budget

# Beyond this, even writing a request down as partial derivatives costs more than reverse mode.
_MOST_PARTIALS = 4096
MOST_DIRECTIONS = 512
_MOST_WITHOUT_ROWS = 128

# A Laplacian takes its directions as an axis from the first of these counts, and that of a plain
# network past the second.
_FEWEST_STACKED, _MOST_UNSTACKED = 6, 128

_PATIENT_ATTEMPTS = 1
_ONE_PASS = "one backward pass gives all the gradients"


def lower(outputs: Sequence[Node], final: bool = True) -> tuple[list[Node], list[str]]:
    """Return `outputs` in primitives alone, and a line on the mode of each derivative.

    Unless `final`, the result can be differentiated again: it keeps its cuts and custom rules.
    """
    given = len(toposort(outputs))
    return uncollected(lambda: within_budget(given, lambda: _lower(outputs, final)))


def _lower(outputs: Sequence[Node], final: bool) -> tuple[list[Node], list[str]]:
    outputs, names = mark_variables(outputs)
    outputs = move_work_to_nodes(outputs)
    refusals: dict[Node, str] = {}
    attempts = 0
    while True:
        plan = _Plan(outputs, names, refusals)
        bases = plan.bases_if_cheaper()
        if bases is not None:
            plan.pin_examples()
            planned = take_ranges_first(plan.outputs) if names else plan.outputs
            markers = MARKERS if final else (p.variable,)
            expanded = _expand(planned, bases, plan.stacked)
            return without_markers(expanded, markers), plan.report(bases)
        attempts += 1
        if attempts > _PATIENT_ATTEMPTS:
            # In a time-stepping loop, each refusal would otherwise free just the next step to try.
            refusals.update(plan.reversed)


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


def _expand(outputs: Sequence[Node], bases: dict[int, Basis], stacked: set[Basis]) -> list[Node]:
    variables: dict[int, Node] = {}
    taylor = Taylor(variables)
    laplacians = {basis: ForwardLaplacian(basis, variables, taylor) for basis in stacked}

    def expand(node: Node, args: list[Node]) -> Node | None:
        if node.op is p.variable:
            variables[node.params["tag"]] = reapply(node, args)
        if node.op is SLOPE:
            return args[0]
        if node.op is p.mul and any(slopes := [arg.op is SLOPE for arg in node.args]):
            return taylor.supports.times(args[0], args[1], (slopes[1], slopes[0]))
        if node.op is not PARTIAL:
            return None
        polynomial = polynomial_of(node)
        basis = bases[next(iter(polynomial))[0].tag]
        if basis in laplacians:
            return laplacians[basis].apply(polynomial, args[0]) or p.full(node.type, 0)
        return taylor.apply(polynomial, args[0], basis) or p.full(node.type, 0)

    return rebuild(outputs, _resolver(lambda _, asked: asked.in_reverse(taylor.shortcuts), expand))


class _StandAside(Exception):
    """Taylor mode can't answer a request. The message says why."""


@dataclass
class _Family:
    """Variables whose derivatives are carried together."""

    tags: set[int]
    requests: list[Node] = field(default_factory=list)
    #: Its `PARTIAL` nodes.
    partials: list[Node] = field(default_factory=list)

    def can_stack(self, basis: Basis) -> bool:
        """Whether its directions should be an axis, as for the Laplacian of a wave function."""
        directions = directions_of(basis)
        if len(directions) < _FEWEST_STACKED:
            return False
        nodes = toposort(self.partials)
        variables = [n for n in nodes if n.op is p.variable and n.params["tag"] in self.tags]
        path = dependents(self.partials, variables)
        # A plain network has no zeros to skip, and is quicker with all directions in one kernel.
        rows = directions[0].position.count(-1)
        plain = all(len(p.squeezed(node.shape)) <= rows + 1 for node in path)
        return not plain or len(directions) > _MOST_UNSTACKED


class _Plan:
    """The graph with every request that allows it rewritten as partial derivatives."""

    def __init__(
        self, outputs: Sequence[Node], names: dict[Node, str], refusals: dict[Node, str]
    ) -> None:
        self._names = names
        self._refusals = refusals
        self._readers = consumers(toposort(outputs))
        self._results = set(outputs)
        # Reverse mode answers r requests in fewer than 2**r passes, so more directions seldom pay.
        requests = [Request.of(node) for node in self._readers if node.op is GRADIENT]
        self._widest_without_rows = 2 ** min(max(len(requests), 3), 7)
        #: How many requests there are for each variable.
        self._asked = Counter(x.params.get("tag") for request in requests for x in request.inputs)
        self._orders: dict[Node, int] = {}
        #: For each request whose input has no rows, what mixes them.
        self._mixing: dict[Node, str] = {}
        #: Requests that reverse mode has answered here, so that later ones can still go forward.
        self.reversed: dict[Node, str] = {}
        #: The bases whose directions are an axis.
        self.stacked: set[Basis] = set()
        self._partials = Partials()
        self._derived: dict[Node, bool] = {}
        self.outputs = rebuild(outputs, _resolver(self._answer, self._copy))

    def pin_examples(self) -> None:
        for scalar in self._partials.examples:
            pin_example(scalar)

    def _copy(self, node: Node, args: list[Node]) -> Node:
        copy = self._partials.merge(reapply(node, args))
        if node in self._names:
            self._names.setdefault(copy, self._names[node])
        return copy

    def _answer(self, node: Node, request: Request) -> list[Node] | None:
        if node in self._refusals:
            return None
        picks = {reader.params["index"]: reader for reader in self._readers[node]}
        try:
            with self._partials.tentatively():
                return [
                    self._gradient(node, request, x, picks[index]) if index in picks else x
                    for index, x in enumerate(request.inputs)
                ]
        except _StandAside as reason:
            self._refusals[node] = str(reason)
            self._orders.pop(node, None)
            self.reversed.pop(node, None)
            return None

    def _gradient(self, node: Node, request: Request, x: Node, result: Node) -> Node:
        if node.params.get("reverse"):
            raise _StandAside(_ONE_PASS)
        path = dependents(request.outputs, [x])
        if not set(request.cuts).isdisjoint(path):
            raise _StandAside("no_grad_vars or stop_gradient cuts its path")
        if x.type.size == 0 or x.dtype.kind != "f":
            raise _StandAside("its input is empty or not real")
        if not has_forward_mode(path):
            raise _StandAside("a custom_vjp on its path has no forward mode")
        last = not node.params["differentiable"]
        if any(step.op is GRADIENT for step in path):
            raise _StandAside(_ONE_PASS if last else "it differentiates a result of reverse mode")
        if not self._without_partials([x]):
            # Such an input, as the strain in a stored energy, can't be under a partial derivative.
            self.reversed[node] = "its input is made from derivatives"
            return self._partials.tidy(request._replace(inputs=[x]).in_reverse())[0]
        seeds = [*map(p.conj, request.seeds)]
        ends = peel(request.outputs, seeds, x, path)
        between = Path(dependents(ends, [x]))
        rows, mixed = row_axes(x, between.nodes)
        if not rows:
            # The sums are then taken once, and not for each column.
            ends, between = weights_of(request.outputs, seeds, set(path)), Path(path)
        order = between.order() + 1
        mixing = ""
        if 0 in mixed:
            name = self._names.get(mixed[0], mixed[0].op.name)
            mixing = self._mixing[node] = f"{name} mixes the rows of its input ({x.type})"
        repeats = x.params["tag"] in between.tags()
        if last and not repeats and not rows and (x.type.size > 1 or order > 1):
            raise _StandAside(_ONE_PASS)
        # A Laplacian asks again for each direction, and reads one column of each answer.
        most = max(_MOST_WITHOUT_ROWS, self._asked[x.params["tag"]] if order == 1 else 0)
        widest = MOST_DIRECTIONS if rows or most > _MOST_WITHOUT_ROWS else self._widest_without_rows
        positions = self._positions_read(result, set(rows), 1 if last and not repeats else widest)
        if last and not repeats and (positions is None or len(positions) > 1):
            raise _StandAside(_ONE_PASS)
        if (
            positions is None
            or (not rows and len(positions) > most)
            or len(positions) * max(1, between.terms()) > _MOST_PARTIALS
        ):
            raise _StandAside(mixing or "Taylor mode would take too many directions")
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
            # No derivative passes a cut, so what lies behind one doesn't count.
            behind = node.op.differentiable and any(self._derived[arg] for arg in node.args)
            self._derived[node] = node.op is PARTIAL or behind
        return {node for node in nodes if not self._derived[node]}

    def _positions_read(
        self, gradient: Node, rows: set[int], widest: int
    ) -> list[tuple[int, ...]] | None:
        """Return the columns of a gradient that the program goes on to use, if it has few."""
        columns = math.prod(n for axis, n in enumerate(gradient.shape) if axis not in rows)
        if columns > MOST_DIRECTIONS:
            return None
        copies = [gradient, *[n for n in self._readers[gradient] if n.op is p.stop_gradient]]
        readers = [n for copy in copies for n in self._readers[copy] if n not in copies]
        windows = [n.params["window"] for n in readers if n.op is p.slice_]
        if len(windows) < len(readers) or not self._results.isdisjoint(copies):
            windows = [p.whole(gradient.shape)]
        positions: set[tuple[int, ...]] = set()
        for window in windows:
            # Counting first leaves a symbolic size free.
            if math.prod(span[1] for axis, span in enumerate(window) if axis not in rows) > widest:
                return None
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
            reverse = sum(2 ** (self._orders[request] - 1) for request in family.requests)
            operators = map(polynomial_of, family.partials)
            basis = Basis(operators, most=reverse if family.requests else math.inf)
            if basis.too_large:
                # What has no rows, such as a parameter, may be all that makes the rest costly.
                costly = [r for r in family.requests if r in self._mixing] or family.requests
                reason = f"it takes {reverse + 1} passes, and Taylor mode would take more"
                self._refusals.update({r: self._mixing.get(r, reason) for r in costly})
                settled = False
            elif family.can_stack(basis):
                self.stacked.add(basis)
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
                    first.partials += other.partials
                    families.update(dict.fromkeys(other.tags, first))
            return first

        for request in self._orders:
            unite(x.params["tag"] for x in Request.of(request).inputs).requests.append(request)
        for node in toposort(self.outputs):
            if node.op is PARTIAL:
                unite({d.tag for term in polynomial_of(node) for d in term}).partials.append(node)
        return list({id(family): family for family in families.values()}.values())

    def report(self, bases: dict[int, Basis]) -> list[str]:
        lines: dict[str, int] = defaultdict(int)
        reasons = self.reversed | self._refusals
        for node in sorted({*self._orders, *reasons}, key=lambda node: node.serial):
            if node in reasons:
                mode = f"reverse mode, because {reasons[node]}"
            else:
                basis = bases[Request.of(node).inputs[0].params["tag"]]
                carried = len(basis.components())
                mode = f"Taylor mode, order {self._orders[node]}, {carried} derivatives carried"
                if basis in self.stacked:
                    mode += f", with {len(directions_of(basis))} directions as an axis"
            lines[f"grad at {node.params['origin']}: {mode}"] += 1
        return [line + (f" ({count} calls)" if count > 1 else "") for line, count in lines.items()]


def _per_row(term: Node, rows: list[int], like: Node) -> Node:
    """Sum `term` within each row, and lay the result out like one column of the gradient."""
    others = tuple(axis for axis in range(term.ndim) if axis not in rows)
    summed = p.reduce_sum(p.real(term), axes=others)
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
