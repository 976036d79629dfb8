"""Plan the many passes over a list of edges: what each computes again, and what it reads back.

Each layer of message passing is crossed four times in training on forces, with work on the atoms
between. Costs are for one row, so the plan and its kernels suit any number of rows that
the cache can hold, and another plan any larger number.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, is_costly
from gradatim.compiler.lowerings import COMBINERS
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.partition import Partition
from gradatim.ir import DType, Node, Op


class _Memory(NamedTuple):
    """The price of one entry of a spill, in the unit of `cost.py`."""

    read: int
    write: int


# Beyond this many bytes, spills leave the cache, and take new pages from the system at each call.
_MOST_BYTES = 128 * 2**20
_NEAR, _FAR = _Memory(14, 32), _Memory(40, 200)
# With features in the lanes, the price of an entry of a table or the scratch, and of a division.
_AT_HAND, _DIVISION = 4, 8


class PassPlan(NamedTuple):
    phases: dict[Node, int]
    spilled: set[Node]
    #: Of all that is computed more than once, written or read.
    price: int


def plan_passes(partition: Partition) -> PassPlan:
    """Return each node's phase, and the spills of the groups of rows that are edges."""
    plan = _plan(partition, _NEAR)
    size = sum(node.type.nbytes for node in plan.spilled)
    return plan if size <= _MOST_BYTES else _plan(partition, _FAR)


def _plan(partition: Partition, memory: _Memory) -> PassPlan:
    passes = _Passes(partition, partition.phases(), memory)
    plan = passes.cheapest()
    # What is stored anyway may as well be computed beside the values that it needs.
    if sooner := passes.sooner(plan.spilled):
        other = _Passes(partition, partition.phases(sooner), memory).cheapest()
        return other if other.price < plan.price else plan
    return plan


class _Visit(NamedTuple):
    """The values of earlier passes that one pass meets, and the cost of getting them."""

    met: set[Node]
    #: Those of them that it reads from memory.
    read: set[Node]
    price: int


class _Passes:
    def __init__(self, partition: Partition, phases: dict[Node, int], memory: _Memory) -> None:
        rows, groups = partition.rows, partition.edge_groups
        self._partition, self._phases, self._memory = partition, phases, memory
        #: For each node, in topological order, those that it reads within its tile.
        self._args = {
            node: {edge.source for edge in edges if partition.stays_in_tile(node, edge)}
            for node, edges in partition.edges.items()
            if node in rows and rows[node].group in groups
        }
        values = [node for node in self._args if rows[node].label >= 0]
        self._entries = {node: node.type.size // rows[node].size for node in values}
        self._work = {
            node: _work(node, node in partition.row_major) // rows[node].size for node in values
        }
        #: For each pass, the values of earlier ones that its own nodes read.
        self._wanted: dict[tuple[int, int], set[Node]] = defaultdict(set)
        for node, args in self._args.items():
            earlier = {arg for arg in args if phases[arg] < phases[node]}
            self._wanted[rows[node].group, phases[node]] |= earlier

    def _visit(self, wanted: set[Node], kept: set[Node]) -> _Visit:
        met, pending, price = set(wanted), list(wanted), 0
        while pending:
            node = pending.pop()
            if node in kept:
                price += self._memory.read * self._entries[node]
            else:
                price += self._work[node]
                pending += self._args[node] - met
                met |= self._args[node]
        return _Visit(met, met & kept, price)

    def cheapest(self) -> PassPlan:
        """Keep what products and sums make. Then change one choice at a time, while that pays."""
        fixed = self._partition.materialised.intersection(self._entries)
        kept = fixed | {node for node in self._entries if node.op in COMBINERS}
        visits = {key: self._visit(wanted, kept) for key, wanted in self._wanted.items()}

        def spilled(visits: Mapping[tuple[int, int], _Visit]) -> set[Node]:
            return set().union(*[visit.read for visit in visits.values()]) - fixed

        def price(visits: Mapping[tuple[int, int], _Visit]) -> int:
            writing = self._memory.write * sum(self._entries[node] for node in spilled(visits))
            return writing + sum(visit.price for visit in visits.values())

        best, improved = price(visits), True
        while improved:
            improved = False
            for node in reversed(self._entries):
                meeting = [key for key, visit in visits.items() if node in visit.met]
                if node in fixed or not meeting:
                    continue
                kept ^= {node}
                trial = visits | {key: self._visit(self._wanted[key], kept) for key in meeting}
                if (found := price(trial)) < best:
                    best, visits, improved = found, trial, True
                else:
                    kept ^= {node}
        return PassPlan(self._phases, spilled(visits), best)

    def sooner(self, spilled: set[Node]) -> dict[Node, int]:
        """Return an earlier phase for each spill that is made from a spill at least as large."""
        phases, entries, found = self._phases, self._entries, {}
        stored = spilled | self._partition.materialised
        for node in spilled:
            earlier = {x for x in stored if phases.get(x, 0) < phases[node]}
            read = self._visit(self._args[node], earlier).read
            if any(entries[x] >= entries[node] for x in read & spilled):
                found[node] = max(self._partition.earliest[node], *[phases[x] for x in read])
        return {node: phase for node, phase in found.items() if phase < phases[node]}


def _work(node: Node, row_major: bool) -> int:
    if not row_major:
        return cost.cost_of(node)
    if node.op is p.gather:
        return _AT_HAND * node.type.size
    if is_costly(node):
        dtypes = tuple(arg.dtype for arg in node.args)
        return max(_DIVISION, _length(node.op, dtypes, tuple(node.params.items()))) * node.type.size
    return cost.cost_of(node) + _AT_HAND * node.type.size * (node.op is p.contract)


@functools.cache
def _length(op: Op, dtypes: tuple[DType, ...], params: tuple[tuple[str, Any], ...]) -> int:
    """Count the instructions of a function. Each takes about as long as a multiply-add."""
    f = Builder(0)
    args = [Value(f, f"%x{i}", element_type(dtype)) for i, dtype in enumerate(dtypes)]
    INSTRUCTIONS[op].emit(*args, **dict(params))
    return len(f.lines)
