"""Order nodes in levels, fusing the elementwise ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, is_costly
from gradatim.compiler.codegen.kernels.tile_loops import BARE_FUNCTION
from gradatim.compiler.disjoint_sets import Classes
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.tree import Fused, Level
from gradatim.ir import Node, toposort

# A longer chain is split, since code generation takes more than linear time.
_LONGEST_CHAIN, _COSTLY_LENGTH = 120, 12
# A product waits at most this many levels for its fellows, since its operands take room meanwhile.
_MOST_DELAY = 4


def levels_of(reads: Mapping[Node, Sequence[Node | None]], needed: Container[Node]) -> list[Level]:
    """Return the levels for the keys of `reads`, which are in topological order.

    `reads` gives, for each argument of a node, the node here that holds its data, if one does.
    Only the nodes in `needed`, and those that a kernel must read from memory, are stored. A later
    level recomputes the rest.
    """
    placement = _Placement(reads, needed)
    level, stored = placement.level, placement.stored
    by_level: dict[int, list[Node]] = defaultdict(list)
    for node in reads:
        if node in stored:
            by_level[level[node]].append(node)
    result = []
    inlined = {node for node in reads if node not in stored}
    for index in sorted(by_level):
        roots = [node for node in by_level[index] if node.op in INSTRUCTIONS]
        others = [node for node in by_level[index] if node.op not in INSTRUCTIONS]
        result.append(Level(_kernels(roots, inlined, reads), others))
    return result


def functions_first(fused: Fused) -> list[Fused]:
    """Give the functions of an activation a kernel of their own, ahead of its derivatives.

    y, s, dy = add, tanh, sech2, mul of z, b, dz  →  y, s = add, tanh, sech2 of z, b
                                                     dy = mul of s, dz

    A function is a long chain of dependent operations, so a kernel should run many side by side.
    """
    inputs, members, outputs = fused
    head = toposort([node for node in members if is_costly(node)], set(inputs))
    first = set(head)
    tail = [node for node in members if node not in first]
    if not head or not len(head) <= BARE_FUNCTION <= len(tail):
        return [fused]
    read = {*outputs, *[arg for node in tail for arg in node.args]}
    # In a fixed order, so that all layers share the kernel.
    head = toposort(sorted(head, key=lambda node: node.op.name), set(inputs))
    return [_fused(head, read), _fused(tail, set(outputs))]


def _fused(members: list[Node], stored: Container[Node]) -> Fused:
    inside = set(members)
    inputs = dict.fromkeys(arg for node in members for arg in node.args if arg not in inside)
    return Fused(list(inputs), members, [node for node in members if node in stored])


class _Placement:
    """The level of each node, and the nodes that are stored."""

    def __init__(
        self, reads: Mapping[Node, Sequence[Node | None]], needed: Container[Node]
    ) -> None:
        self.level: dict[Node, int] = {}
        self.stored = {node for node in reads if node in needed or node.op not in INSTRUCTIONS}
        #: For each node in order, the arguments that its kernel can compute as well.
        self._fusable: dict[Node, list[Node]] = {}
        #: The cost of the longest run of operations that ends at each node, within one kernel.
        self._chain: dict[Node, int] = {}
        for others, products in _by_depth(reads):
            for node in (*others, *products):
                self._place(node, reads[node])
            # A layer's products share their calls, and what follows its kernel, only at one level.
            found = {self.level[node] for node in products}
            for node in products:
                own = self.level[node]
                self.level[node] = max(found.intersection(range(own, own + _MOST_DELAY + 1)))
        self._store_what_is_expensive()

    def _place(self, node: Node, sources: Sequence[Node | None]) -> None:
        """Put `node` at the first level that has all that it reads."""
        level, pairs = self.level, list(zip(sources, node.args, strict=True))
        direct = [arg for source, arg in pairs if source is arg and arg.op in INSTRUCTIONS]
        fusable = self._fusable[node] = direct if node.op in INSTRUCTIONS else []
        loaded = [source for source, arg in pairs if source and arg not in fusable]
        self.stored.update(loaded)
        level[node] = max([0, *[level[s] for s in fusable], *[level[s] + 1 for s in loaded]])
        links = [s for s in fusable if level[s] == level[node] or s not in self.stored]
        length = _COSTLY_LENGTH if is_costly(node) else 1
        self._chain[node] = length + max([0, *[self._chain[s] for s in links]])
        if self._chain[node] > _LONGEST_CHAIN:
            level[node], self._chain[node] = level[node] + 1, length
            self.stored.update(links)

    def _store_what_is_expensive(self) -> None:
        """Store each expensive node that kernels at several levels would compute."""
        level, stored = self.level, self.stored
        inlined = {node: fusable for node, fusable in self._fusable.items() if node not in stored}
        expensive = set(cost.expensive(inlined, cost.IN_SCRATCH, is_costly))
        # Functions of one argument, such as tanh and sech², share most of their work.
        twins: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
        for node in filter(is_costly, self._fusable):
            twins[node.args].append(node)
        wanted_at: dict[Node, set[int]] = defaultdict(set)
        for node, fusable in reversed(self._fusable.items()):
            if node in expensive:
                beside = {level[twin] for twin in twins.get(node.args, ()) if twin in stored}
                levels = wanted_at[node] | {at for at in beside if at >= level[node]}
                if len(levels) > 1:
                    stored.add(node)
                    level[node] = min(levels)
            for source in fusable:
                wanted_at[source] |= {level[node]} if node in stored else wanted_at[node]


def _by_depth(
    reads: Mapping[Node, Sequence[Node | None]],
) -> Iterable[tuple[list[Node], list[Node]]]:
    """Return the other nodes and the products that follow no product, then one, and so on."""
    after: dict[Node, int] = {}
    groups: dict[int, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for node, sources in reads.items():
        depth = max([0, *[after[source] for source in sources if source]])
        groups[depth][node.op is p.contract].append(node)
        after[node] = depth + (node.op is p.contract)
    return groups.values()


class _Outside:
    def __init__(self, *inside: Container[Node]) -> None:
        self._inside = inside

    def __contains__(self, node: object) -> bool:
        return not any(node in group for group in self._inside)


def _kernels(
    roots: Sequence[Node], inlined: Container[Node], computed: Container[Node]
) -> list[Fused]:
    """Make one kernel of each set of roots that share work, or read the same stored value."""
    stored = set(roots)
    members = toposort(roots, _Outside(stored, inlined))
    inside = set(members)
    classes = Classes[Node]()
    for node in members:
        for arg in node.args:
            if arg in inside or arg in computed:
                classes.join(node, arg)
    groups: dict[Node, list[Node]] = defaultdict(list)
    for node in members:
        groups[classes.find(node)].append(node)
    return [_fused(group, stored) for group in groups.values()]
