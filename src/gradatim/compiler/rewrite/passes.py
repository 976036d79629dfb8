"""The rewrites that prepare a graph for scheduling, in their order."""

from collections.abc import Callable, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import COPY, MINUS_PRODUCT, PRODUCT_MINUS, PRODUCT_PLUS
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.compiler.lowerings import expand
from gradatim.compiler.rewrite.control import hoisted, in_bodies
from gradatim.compiler.rewrite.deferred_products import defer_products
from gradatim.compiler.rewrite.merging import merge_row_axes
from gradatim.compiler.rewrite.sparse_products import fuse_sparse_products
from gradatim.compiler.rewrite.sums import join_pads, keep_digits_of_long_sums
from gradatim.compiler.rewrite.updates import update_in_place
from gradatim.compiler.views import VIEWS
from gradatim.control.base import has_control_flow
from gradatim.ir import Graph, Node, consumers, rebuild, toposort
from gradatim.ir.bodies import with_nested


def copy_before_reshapes(outputs: Sequence[Node]) -> list[Node]:
    """Make every reshape plain addressing: one that merges or splits axes reads a dense array.

    reshape(permute(x))  →  reshape(copy(permute(x)))
    """

    def replace(node: Node, args: list[Node]) -> Node | None:
        regroups = node.op is p.reshape and p.squeezed(node.shape) != p.squeezed(args[0].shape)
        return (
            p.reshape(COPY(args[0]), shape=node.shape) if regroups and args[0].op in VIEWS else None
        )

    return rebuild(outputs, replace)


def fuse_products(outputs: Sequence[Node]) -> list[Node]:
    """Join each product with the sum or difference that alone reads it.

    add(mul(a, b), c)  →  product_plus(a, b, c)

    It is settled here, once, so that a value has the same bits in every kernel that computes it.
    """
    readers, results = consumers(toposort(outputs)), set(outputs)

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op not in (p.add, p.sub) or node.dtype.kind != "f":
            return None
        # Equal products must cancel exactly, as in a cross product or a discriminant.
        if node.op is p.sub and all(arg.op is p.mul for arg in node.args):
            return None
        for side, (old, new) in enumerate(zip(node.args, args, strict=True)):
            if new.op is p.mul and len(readers[old]) == 1 and old not in results:
                op = PRODUCT_PLUS if node.op is p.add else (PRODUCT_MINUS, MINUS_PRODUCT)[side]
                return op(*new.args, args[1 - side])
        return None

    return rebuild(outputs, replace)


_PASSES: list[Callable[[Sequence[Node]], Sequence[Node]]] = [
    join_pads,
    merge_row_axes,
    keep_digits_of_long_sums,
    copy_before_reshapes,
    fuse_products,
]


def rewritten(graph: Graph) -> Graph:
    """Return `graph` as the scheduler takes it. Every node must be free of obstacles."""
    graph = Graph(graph.inputs, tuple(expand(fuse_sparse_products(graph.outputs))))
    if any(isinstance(node.op, Routine) for node in with_nested(toposort(graph.outputs))):
        # A solve now shows its factorisation, which may be the same at every step of a loop.
        graph = hoisted(graph)
    return Graph(graph.inputs, tuple(_rewritten(update_in_place(defer_products(graph.outputs)))))


def _rewritten(outputs: Sequence[Node]) -> Sequence[Node]:
    for rewrite in _PASSES:
        outputs = rewrite(outputs)
    return in_bodies(outputs, _rewritten) if has_control_flow(outputs) else outputs
