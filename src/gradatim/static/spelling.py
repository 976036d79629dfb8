"""How a program's recorded values are spelled now: in operators, or in primitives.

The recorded nodes never change, so the user's variables stay valid and a later derivative
still finds the cuts and the variables that it needs. A transform gives a new spelling.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gradatim import primitives as p
from gradatim.autodiff.custom import MARKERS, without_markers
from gradatim.ir import Function, Node, Op, TupleType, rebuild, toposort
from gradatim.ir.graph import PICK, reapply, result_types
from gradatim.static.tangents import DERIVATIVES, expand

#: Gives the nodes for the results of an operation on new arguments, or `None` to keep it.
Rewrite = Callable[[Node, list[Node]], Sequence[Node] | None]


@dataclass(frozen=True)
class Spelling:
    #: The present form of each recorded node.
    forms: Mapping[Node, Node] = field(default_factory=dict)
    #: The recorded nodes that the last `prim2orig` covered. Their forms are what is compiled.
    transformed: frozenset[Node] = frozenset()

    def covering(self, values: Mapping[Node, None]) -> Spelling:
        """Return a spelling that has a form for each of `values`."""
        new = toposort(values, self.forms)
        if not new:
            return self
        forms = dict(self.forms)
        results = [n for n in new if n.op is PICK and n.args[0].op in DERIVATIVES]
        if results:
            # A derivative is made of primitives, and so turns all that it reads into them.
            read = [n for n in toposort(results) if n.op not in DERIVATIVES and not is_bundle(n)]
            primitives = dict(zip(read, without_markers(expand(read)), strict=True))
            replaced = {forms[n]: form for n, form in primitives.items() if n in forms}
            forms = dict(zip(forms, rebuild(list(forms.values()), known=replaced), strict=True))
            forms.update(primitives)
        rest = toposort(values, forms)
        _spell(rest, forms, values)
        return replace(self, forms=forms)

    def rewritten(self, rewrite: Rewrite) -> Spelling:
        """Return the spelling in which `rewrite` has had each operation."""
        bundles: dict[Node, Sequence[Node]] = {}

        def visit(node: Node, args: list[Node]) -> Node | None:
            if node.op is PICK:
                results = bundles.get(node.args[0])
                return results[node.params["index"]] if results else None
            results = rewrite(node, args)
            if results and is_bundle(node):
                bundles[node] = results
                return None
            return results[0] if results else None

        forms = without_markers(rebuild(list(self.forms.values()), visit))
        return replace(self, forms=dict(zip(self.forms, forms, strict=True)))

    def frozen(self) -> Spelling:
        """Return the spelling that runs as it is written, with no more planning of derivatives."""
        return replace(self, transformed=frozenset(self.forms))

    def runnable(self, outputs: Sequence[Node]) -> Sequence[Node]:
        """Return what to compile: the recorded nodes, whose derivatives the planner can still see.

        After `prim2orig` it is their forms, unless a derivative has been added since.
        """
        if not self.transformed:
            return outputs
        if any(node.op in DERIVATIVES for node in toposort(outputs, self.transformed)):
            return outputs
        return [self.forms[node] for node in outputs]


def is_bundle(node: Node) -> bool:
    """Whether `node` calls an operator or a primitive whose results are read through `pick`."""
    return isinstance(node.type, TupleType) or len(result_types(node)) != 1


def _spell(nodes: Sequence[Node], forms: dict[Node, Node], values: Mapping[Node, None]) -> None:
    """Give forms to `nodes`, which are operators and what stands between them."""
    calls: dict[tuple[Op, tuple[Node, ...]], Node] = {
        (form.op, form.args): form for form in toposort(forms.values())
    }
    for node in nodes:
        args = tuple(forms[arg] for arg in node.args)
        if node.op in MARKERS:
            forms[node] = args[0]
        elif not isinstance(node.op, Function):
            forms[node] = reapply(node, args)
        elif node.op.name in p.BY_NAME and not is_bundle(node):
            forms[node] = without_markers(node.op.graph.apply(args))[0]
        elif node not in values and (node.op, args) in calls:
            # A VJP reads a second copy of its operator's result, which is no second operation.
            forms[node] = calls[node.op, args]
        else:
            forms[node] = calls[node.op, args] = reapply(node, args)
