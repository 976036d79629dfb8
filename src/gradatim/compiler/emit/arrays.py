"""Lower the work on whole arrays, and keep track of where they all are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Step
from gradatim.compiler.codegen.instructions import COMBINERS, LOOKUPS
from gradatim.compiler.codegen.kernels import gathering
from gradatim.compiler.codegen.kernels.array_loops import array_step, reduction_step
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, PRODUCT, Expression, Source
from gradatim.compiler.codegen.layout import ARENA, Buffer, Place, dense_strides
from gradatim.compiler.schedule.fusion import Fused, schedule
from gradatim.compiler.schedule.partition import sizes_by_label
from gradatim.compiler.target import Target
from gradatim.compiler.views import source_of, views_of
from gradatim.ir import CONSTANT, Array, DType, Graph, Node, Shape


def pieces(
    node: Node, place: Place, source: Callable[[int], Source]
) -> Iterator[tuple[Shape, Source, Place]]:
    """Yield the copies that make a `concat` or a `pad`, each as its shape, source and target."""
    if node.op is p.pad:
        yield node.shape, np.zeros((), node.dtype), place
        yield node.args[0].shape, source(0), place.window(node.params["window"])
    else:
        for index, arg in enumerate(node.args):
            yield arg.shape, source(index), place.window(p.concat.window(node, index))


class Arrays:
    """A call's arrays are the arena, then the inputs, then the outputs, then the constants."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.constants: list[Array] = []
        self._graph = graph
        positions = enumerate((*graph.inputs, *graph.outputs), ARENA + 1)
        given = [
            _dense(Buffer(0, position), node.shape, node.dtype) for position, node in positions
        ]
        self._results = given[len(graph.inputs) :]
        self._reserved = dict(zip(graph.outputs, self._results, strict=True))
        self.places = dict(zip(graph.inputs, given, strict=False))
        #: What only a later pass over the same rows reads, which stays in the order of the tiles.
        self.stashes: dict[Node, Place] = {}

    def temporary(self, shape: Shape, dtype: DType) -> Place:
        return _dense(Buffer(int(np.prod(shape)) * dtype.itemsize, ARENA), shape, dtype)

    def create(self, node: Node) -> Place:
        """Return the place in which to compute `node`."""
        self.places[node] = self._reserved.get(node) or self.temporary(node.shape, node.dtype)
        return self.places[node]

    def place(self, node: Node) -> Place:
        data = source_of(node)
        if data.op is CONSTANT and data not in self.places:
            position = (
                ARENA + 1 + len(self._graph.inputs) + len(self._results) + len(self.constants)
            )
            self.constants.append(data.params["value"])
            self.places[data] = _dense(Buffer(0, position), data.shape, data.dtype)
        place = self.places[data]
        for view in views_of(node):
            place = place.view(view)
        return place

    def source(self, node: Node) -> Source:
        data = source_of(node)
        if data.op is CONSTANT and data.type.size == 1:
            value: Array = data.params["value"]
            return value
        return self.place(node)

    def loop(
        self,
        expression: Expression,
        shape: Shape,
        inputs: Sequence[Source],
        outputs: Sequence[Place],
    ) -> None:
        self.steps.append(array_step(expression, shape, inputs, outputs, self.target.vector_bytes))

    def lower(self, nodes: Sequence[Node], needed: Container[Node]) -> None:
        """Add the steps that compute `nodes`, storing at least the `needed` ones."""
        here = set(nodes)
        reads = {n: [s if s in here else None for s in map(source_of, n.args)] for n in nodes}
        uses = Counter(source for sources in reads.values() for source in sources)
        reduced = {node.args[0] for node in nodes if isinstance(node.op, p.Reduction)}
        # What only a reduction reads is computed inside its loop.
        inside: dict[Node, Fused] = {}
        for level in schedule(reads, needed):
            for inputs, members, outputs in level.fused:
                first = outputs[0]
                if (
                    [first] == outputs
                    and first in reduced
                    and uses[first] == 1
                    and first not in needed
                ):
                    inside[first] = Fused(inputs, members, outputs)
                    continue
                sources, places = list(map(self.source, inputs)), list(map(self.create, outputs))
                self.loop(
                    Expression.of(members, inputs, outputs), outputs[0].shape, sources, places
                )
            for node in level.others:
                if node.op in LOOKUPS:
                    self._look_up(node)
                    continue
                if node.op in COMBINERS:
                    self._combine(node, inside.get(node.args[0]))
                    continue
                sources = list(map(self.source, node.args))
                for shape, source, place in pieces(node, self.create(node), sources.__getitem__):
                    self.loop(IDENTITY, shape, [source], [place])

    def _combine(self, node: Node, fused: Fused | None) -> None:
        """Lower a reduction, or a product that reads each entry of its larger operand once."""
        labels, args = p.primitive_of(node).labels(node), list(node.args)
        expression = PRODUCT if node.op is p.contract else IDENTITY
        if fused:
            args, labels = fused.inputs, labels * len(fused.inputs)
            expression = Expression.of(fused.members, fused.inputs, fused.outputs)
        operands = list(zip(map(self.place, args), labels, strict=True))
        sizes = sizes_by_label(node)
        # The axes stay apart, so that no running sum grows long, and follow the order in memory.
        widest, own = max(operands, key=lambda operand: sum(map(bool, operand[0].strides)))
        stride = dict(zip(own, map(abs, widest.strides), strict=True))
        order = sorted(sizes, key=lambda label: (sizes[label] > 1, -stride.get(label, 0)))
        sources = [place.spread(own, order) for place, own in operands]
        target = self.create(node).spread(tuple(range(node.ndim)), order)
        shape = [sizes[label] for label in order]
        combiner = COMBINERS[node.op]
        expression, start = expression._replace(combine=combiner.op), combiner.start(node.dtype)
        self.steps.append(
            reduction_step(expression, start, shape, sources, target, self.target.vector_bytes)
        )

    def _look_up(self, node: Node) -> None:
        result = self.create(node)
        if (start := gathering.start_of(node)) is not None:
            self.loop(IDENTITY, node.shape, [start], [result])
        work = gathering.lookup(node, result, list(map(self.place, node.args)), self.place)
        self.steps.append(gathering.array_step(work, self.target.vector_bytes))

    def finish(self) -> None:
        """Copy each output that wasn't computed in its own array."""
        for node, result in zip(self._graph.outputs, self._results, strict=True):
            if self.places.get(node) is not result:
                self.loop(IDENTITY, node.shape, [self.source(node)], [result])


def _dense(buffer: Buffer, shape: Shape, dtype: DType) -> Place:
    return Place(buffer, dtype, 0, dense_strides(shape, dtype.itemsize))
