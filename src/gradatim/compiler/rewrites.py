"""Changes to a graph that only matter to native code."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from gradatim import primitives as p
from gradatim.compiler.instructions import COPY, GATHER, VIEWS
from gradatim.compiler.partition import Partition
from gradatim.ir import Node, consumers, rebuild, toposort


def copy_before_reshapes(outputs: Sequence[Node]) -> list[Node]:
    """Make every reshape plain addressing: one that merges or splits axes reads a dense array."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        regroups = node.op is p.reshape and p.squeezed(node.shape) != p.squeezed(args[0].shape)
        return (
            p.reshape(COPY(args[0]), shape=node.shape) if regroups and args[0].op in VIEWS else None
        )

    return rebuild(outputs, replace)


def share_accumulators(outputs: Sequence[Node], partition: Partition) -> list[Node]:
    """Gather the terms of each sum that add up the same rows, as a weight's gradient has many."""
    readers, results = consumers(toposort(outputs)), set(outputs)

    def is_inner(node: Node) -> bool:
        return node not in results and [reader.op for reader in readers[node]] == [p.add]

    known: dict[Node, Node] = {}

    def replace(node: Node, args: list[Node]) -> Node | None:
        if (
            node.op is not p.add
            or node in partition.rows
            or is_inner(node)
            or not node.type.inexact
        ):
            return None
        groups: dict[Hashable, list[Node]] = defaultdict(list)
        pending, terms = list(reversed(node.args)), 0
        while pending:
            term = pending.pop()
            if term.op is p.add and is_inner(term):
                pending += reversed(term.args)
                continue
            terms += 1
            rows = partition.summed_rows(term) if is_inner(term) else None
            groups[terms if rows is None else (rows, partition.earliest[term])].append(known[term])
        if len(groups) == terms:
            return None
        return p.total(GATHER(*group) if len(group) > 1 else group[0] for group in groups.values())

    return rebuild(outputs, replace, known)
