"""Keep a loop in native code, where NumPy would otherwise take a part of each step.

    loop(z ↦ ifft(e * fft(z)); z)  →  complex(loop((a, b) ↦ products of a and b; real(z), imag(z)))

Complex values cross into a body as pairs of real ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradatim import primitives as p
from gradatim.autodiff.custom import without_markers
from gradatim.compiler.lowerings import obstacle
from gradatim.compiler.rewrite.complex_pairs import in_pairs, is_complex, part_type
from gradatim.compiler.rewrite.constants import SharedConstants
from gradatim.compiler.rewrite.fourier import TRANSFORMS, as_products
from gradatim.control.base import Structured, with_bodies
from gradatim.control.loops import LOOP, LOOPS
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Graph, Node, array_type, placeholder, rebuild, toposort
from gradatim.ir.bodies import Body, bodies_in, body_of, with_nested
from gradatim.primitives.accumulators import accumulator


def with_native_bodies(graph: Graph) -> Graph:
    """Rewrite each loop that then has no host call left."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op not in LOOPS or not _needs_host([node]):
            return None
        call = rewriter.on_real_values(node, args)
        return None if _needs_host(_in_bodies(call)) else _joined(call, node)

    if not _needs_host(node for node in toposort(graph.outputs) if node.op in LOOPS):
        return graph
    rewriter = _Rewriter()
    return Graph(graph.inputs, tuple(rebuild(without_markers(graph.outputs), replace)))


def _in_bodies(call: Node) -> list[Node]:
    return [node for body in bodies_in(call.params) for node in body.nodes]


def _needs_host(nodes: Iterable[Node]) -> bool:
    return any(obstacle(node) for node in with_nested(nodes) if not isinstance(node.op, Structured))


def _parts(values: Iterable[Node]) -> list[Node]:
    return [part for z in values for part in ((p.real(z), p.imag(z)) if is_complex(z) else (z,))]


def _joined(call: Node, original: Node) -> Node:
    parts = iter(p.results(call))
    return p.pack(
        [
            p.complex_(next(parts), next(parts)) if is_complex(result) else next(parts)
            for result in p.results(original)
        ]
    )


class _Rewriter:
    def __init__(self) -> None:
        # Loops that repeat one another are fused only if their constants are the same nodes.
        self._shared = SharedConstants()

    def on_real_values(self, node: Node, args: Sequence[Node]) -> Node:
        """Return the loop or branch that takes and gives two parts for each complex value."""
        params = with_bodies(node.params, self._body)
        if node.op in LOOPS:
            carries = zip(node.params["reverse"], node.params["body"].outputs, strict=False)
            params["reverse"] = tuple(flag for flag, y in carries for _ in range(1 + is_complex(y)))
            params["consts"] = len(_parts(args[: params["consts"]]))
        return p.primitive_of(node)(*_parts(args), **params)

    def _body(self, body: Body) -> Body:
        pairs = {
            z: [placeholder(part_type(z)) for _ in range(2)] for z in body.inputs if is_complex(z)
        }
        known = {z: p.complex_(*pair) for z, pair in pairs.items()}
        inputs = tuple(part for x in body.inputs for part in pairs.get(x, [x]))
        outputs = tuple(_parts(rebuild(body.outputs, self._replacement, known)))
        real = in_pairs(Graph(inputs, outputs), everywhere=True).graph
        return body_of(inputs, self._shared(real.outputs))

    def _replacement(self, node: Node, args: list[Node]) -> Node | None:
        if isinstance(node.op, Structured):
            return _joined(self.on_real_values(node, args), node)
        if node.op is p.cumulative_sum and obstacle(node):
            sums = [_running_sum(part, **node.params) for part in _parts(args)]
            return p.complex_(*sums) if is_complex(node) else sums[0]
        return as_products(node, *args) if node.op in TRANSFORMS else None


def _running_sum(x: Node, axis: int) -> Node:
    """Return `cumulative_sum` as a scan."""
    order, length = (axis, *range(axis), *range(axis + 1, x.ndim)), x.shape[axis]
    lines = p.permute(x, axes=order)
    line = placeholder(array_type(lines.shape[1:], x.dtype))
    before = placeholder(array_type(line.shape, accumulator(x.dtype, length)))
    after = p.add(before, p.convert(line, dtype=before.dtype))
    carry, y = Carry(before, p.full(before.type, 0), after, False), p.convert(after, dtype=x.dtype)
    _, stacks = Loop(LOOP, length, carries=[carry], xs={line: lines}).build([], [y])
    return p.permute(stacks[y], axes=tuple(map(order.index, range(x.ndim))))
