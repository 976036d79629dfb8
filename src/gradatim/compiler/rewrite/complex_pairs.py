"""Write complex values as pairs of real ones, for which there is native code.

Each connected piece of complex work is rewritten whole, or left to NumPy if splitting what it
reads and joining what it makes would cost more than is saved, as between two FFTs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.disjoint_sets import Classes
from gradatim.compiler.lowerings import LOOKUPS, obstacle
from gradatim.compiler.rewrite.complex_formulas import FORMULAS, FUNCTIONS, Pair, Real, product
from gradatim.compiler.rewrite.constants import COMPUTED, is_constant
from gradatim.compiler.views import VIEWS, source_of
from gradatim.ir import (
    CONSTANT,
    Array,
    Graph,
    Node,
    Type,
    array_type,
    constant,
    consumers,
    placeholder,
    toposort,
)
from gradatim.ir.graph import reapply
from gradatim.ir.origins import attributed
from gradatim.primitives.complex_parts import real_dtype

#: These act on the real parts and on the imaginary parts alike.
_PART_BY_PART = {
    *(p.add, p.sub, p.neg, p.where, p.round_, p.reduce_sum, p.concat, p.pad),
    *(p.gather, p.scatter_add, *VIEWS),
}

# Costs, in units of what NumPy takes for one entry of a complex sum.
_NUMPY_CALL, _NATIVE_CALL = 500, 5000
_FUNCTION_ENTRY, _SPLIT_ENTRY = 20, 2


class Paired(NamedTuple):
    """A graph that has two real inputs or outputs in place of some complex ones."""

    graph: Graph
    #: The positions of the inputs whose parts follow all the original inputs.
    split: list[int]
    #: The positions of the outputs that hold a real part. The imaginary parts come last.
    joined: list[int]

    def around(self, run: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
        """Return a runner for the original graph, given one for `graph`."""
        split, joined, join = self.split, self.joined, p.complex_.function
        count = len(self.graph.outputs) - len(joined)

        def run_on_parts(*arrays: Array) -> list[Array]:
            parts = [part for i in split for part in (arrays[i].real, arrays[i].imag)]
            results = list(run(*arrays, *parts))
            for index, imag in zip(joined, results[count:], strict=True):
                results[index] = join(results[index], imag)
            return results[:count]

        return run_on_parts if split or joined else run


def in_pairs(graph: Graph, everywhere: bool) -> Paired:
    """Rewrite the complex work of `graph` where that is quicker, or else `everywhere` it can be."""
    nodes = toposort(graph.outputs)
    if not any(map(is_complex, nodes)):
        return Paired(graph, [], [])
    chosen = {node for node in nodes if has_real_form(node) and not _is_constant(node)}
    if not everywhere:
        chosen = _worth_rewriting(nodes, chosen, set(graph.outputs))
    forms = _Forms()
    for node in attributed(nodes):
        forms.add(node, node in chosen)
    split = [index for index, node in enumerate(graph.inputs) if node in forms.pairs]
    joined = [
        index
        for index, node in enumerate(graph.outputs)
        if is_complex(node) and (node in chosen or (node.args and _is_constant(node)))
    ]
    outputs = [forms.whole(node) for node in graph.outputs]
    for index in joined:
        real, imag = forms.pair(graph.outputs[index])
        outputs[index] = real.node
        outputs.append(imag.node)
    parts = [part.node for index in split for part in forms.pairs[graph.inputs[index]]]
    return Paired(Graph((*graph.inputs, *parts), tuple(outputs)), split, joined)


def has_real_form(node: Node) -> bool:
    """Whether `node` is complex work that native code can do on pairs."""
    if not any(map(is_complex, (node, *node.args))):
        return False
    if node.op in (p.contract, *LOOKUPS):
        args = tuple(placeholder(part_type(arg)) for arg in node.args)
        if obstacle(Node(node.op, args, node.params, part_type(node))):
            return False
    return node.op in FORMULAS or node.op in _PART_BY_PART or node.op in (p.contract, p.convert)


def is_complex(node: Node) -> bool:
    return node.dtype.kind == "c"


def _is_constant(node: Node) -> bool:
    return is_constant(source_of(node))


def part_type(node: Node) -> Type:
    return array_type(node.shape, real_dtype(node.dtype)) if is_complex(node) else node.type


def _worth_rewriting(nodes: Sequence[Node], able: set[Node], outputs: set[Node]) -> set[Node]:
    classes, readers = Classes[Node](), consumers(nodes)
    for node in able:
        for arg in node.args:
            if arg in able and is_complex(arg):
                classes.join(node, arg)
    pieces: dict[Hashable, set[Node]] = defaultdict(set)
    for node in able:
        pieces[classes.find(node)].add(node)
    chosen: set[Node] = set()
    has_native_work = any(node.args and not obstacle(node) for node in nodes)
    for piece in pieces.values():
        read = {arg for node in piece for arg in node.args} - piece
        split = [arg for arg in read if is_complex(arg) and not _is_constant(arg)]
        made = list(filter(is_complex, piece))
        handed_on = [node for node in made if not piece.issuperset(readers[node])]
        crossing = {*split, *handed_on, *outputs.intersection(made)}
        beside_numpy = handed_on or any(arg.args for arg in split)
        cost = _SPLIT_ENTRY * sum(node.type.size for node in crossing)
        if beside_numpy or not has_native_work:
            cost += _NATIVE_CALL + _NUMPY_CALL * _SPLIT_ENTRY * len(crossing)
        if not crossing or sum(map(_saving, piece)) >= cost:
            chosen |= piece
    return chosen


def _saving(node: Node) -> float:
    """Return what NumPy's passes over memory cost. BLAS does a product's arithmetic as well."""
    if node.op in VIEWS:
        return 0
    entries = max(node.type.size, node.args[0].type.size * (node.op is p.reduce_sum))
    weight = _FUNCTION_ENTRY if node.op in FUNCTIONS else 1
    return _NUMPY_CALL + entries * (_SPLIT_ENTRY if node.op is p.complex_ else weight)


class _Forms:
    """The new form of each node: whole, as a pair, or both once both have been asked for."""

    def __init__(self) -> None:
        self._wholes: dict[Node, Node] = {}
        self.pairs: dict[Node, Pair] = {}

    def add(self, node: Node, rewrite: bool) -> None:
        if not rewrite:
            self._wholes[node] = reapply(node, [self.whole(arg) for arg in node.args])
            return
        args = [self.pair(a) if is_complex(a) else Real(self.whole(a)) for a in node.args]
        result = _real_form(node, args)
        if isinstance(result, Pair):
            self.pairs[node] = result
        else:
            self._wholes[node] = result.node

    def whole(self, node: Node) -> Node:
        return self._wholes.get(node) or p.complex_(*[part.node for part in self.pairs[node]])

    def pair(self, node: Node) -> Pair:
        if node not in self.pairs:
            self.pairs[node] = self._split(node)
        return self.pairs[node]

    def _split(self, node: Node) -> Pair:
        if node.op is CONSTANT:
            value = node.params["value"]
            return Pair(Real(constant(value.real)), Real(constant(value.imag)))
        if node.op is COMPUTED:
            whole, params = (
                node.params["function"],
                {**node.params, "dtype": real_dtype(node.dtype)},
            )
            real = COMPUTED(**params | {"function": lambda *sizes: whole(*sizes).real})
            imag = COMPUTED(**params | {"function": lambda *sizes: whole(*sizes).imag})
            return Pair(Real(real), Real(imag))
        if not node.args:
            return Pair(*[Real(placeholder(part_type(node))) for _ in Pair._fields])
        if _is_constant(node):
            return _part_by_part(node, [self.pair(node.args[0])])
        return Pair(Real(p.real(self._wholes[node])), Real(p.imag(self._wholes[node])))


def _part_by_part(node: Node, args: Sequence[Pair | Real]) -> Pair:
    sides = zip(*[arg if isinstance(arg, Pair) else (arg, arg) for arg in args], strict=True)
    return Pair(*[Real(reapply(node, [part.node for part in side])) for side in sides])


def _real_form(node: Node, args: Sequence[Pair | Real]) -> Pair | Real:
    if node.op in FORMULAS:
        return FORMULAS[node.op](*args)
    if node.op is p.contract:
        z, w = args
        assert isinstance(z, Pair) and isinstance(w, Pair)
        return product(z, w, lambda a, b: Real(reapply(node, [a.node, b.node])))
    if node.op is p.convert:
        (x,), dtype = args, part_type(node).dtype
        parts = x if isinstance(x, Pair) else (x, x.like(0))
        real, imag = (Real(p.convert(part.node, dtype=dtype)) for part in parts)
        return Pair(real, imag) if is_complex(node) else real | imag
    return _part_by_part(node, args)
