"""The whole arrays of a program: where each one lies, and the steps emitted so far."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradatim.compiler.codegen.calls import KernelStep
from gradatim.compiler.codegen.kernels.expressions import (
    IDENTITY,
    Expression,
    SizedScalar,
    Source,
    bits_of,
)
from gradatim.compiler.codegen.layout import ARENA, Buffer, Place, dense_strides
from gradatim.compiler.emit.loops import array_step
from gradatim.compiler.rewrite.constants import COMPUTED, is_constant, value_of
from gradatim.compiler.target import Target
from gradatim.compiler.views import source_of
from gradatim.ir import CONSTANT, Array, DType, Graph, Node, Shape
from gradatim.ir.sizes import derived


class Arrays:
    """A call's arrays are the arena, then the inputs, then the outputs, then the constants.

    If `graph` is the body of a loop, its first inputs are `invariants`, the same at every step.
    """

    def __init__(self, graph: Graph, target: Target, invariants: int = 0) -> None:
        self.target = target
        self.steps: list[KernelStep] = []
        #: The steps that a loop needs only once.
        self.prologue: list[KernelStep] = []
        self.constants: list[Node] = []
        positions = enumerate((*graph.inputs, *graph.outputs), ARENA + 1)
        given = [
            _dense(Buffer(0, position), node.shape, node.dtype) for position, node in positions
        ]
        self._invariant = {place.buffer for place in given[:invariants]}
        self._scalars: dict[Node, SizedScalar] = {}
        self._copies: dict[tuple[Place, Shape], Place] = {}
        self._first_constant = ARENA + 1 + len(given)
        self.results = given[len(graph.inputs) :]
        self._reserved = dict(zip(graph.outputs, self.results, strict=True))
        self.places = dict(zip(graph.inputs, given, strict=False))
        #: What only a later pass over the same rows reads, which stays in the order of the tiles.
        self.spills: dict[Node, Place] = {}

    def temporary(self, shape: Shape, dtype: DType) -> Place:
        return _dense(Buffer(math.prod(shape) * dtype.itemsize, ARENA), shape, dtype)

    def room(self, entries: int, dtype: DType) -> Place:
        """Return the start of temporary memory that a kernel lays out for itself."""
        return Place(Buffer(entries * dtype.itemsize, ARENA), dtype, 0, ())

    def create(self, node: Node) -> Place:
        """Return the place in which to compute `node`."""
        self.places[node] = self._reserved.get(node) or self.temporary(node.shape, node.dtype)
        return self.places[node]

    def place(self, node: Node) -> Place:
        data = source_of(node)
        if is_constant(data) and data not in self.places:
            position = self._first_constant + len(self.constants)
            self.constants.append(data)
            self.places[data] = _dense(Buffer(0, position), data.shape, data.dtype)
        return self.places[data].through(node)

    def source(self, node: Node) -> Source:
        data = source_of(node)
        if data.op is CONSTANT and data.type.size == 1:
            value: Array = data.params["value"]
            return value
        if data.op is COMPUTED and data.type.size == 1:
            return self._scalars.get(data) or self._scalars.setdefault(data, _sized_scalar(data))
        return self.place(node)

    def add(self, step: KernelStep, nodes: Sequence[Node]) -> None:
        """Add a step that does work for `nodes`."""
        step.body = [call._replace(nodes=nodes) for call in step.body]
        self.steps.append(step)

    def prepare(self, step: KernelStep, source: Place, copy: Place, nodes: Sequence[Node]) -> None:
        """Add a step that makes a `copy`. A loop does it once, if the `source` never changes."""
        self.add(step, nodes)
        if source.buffer in self._invariant:
            self.prologue.append(self.steps.pop())
            self._invariant.add(copy.buffer)

    def dense_copy(self, source: Place, shape: Shape, nodes: Sequence[Node]) -> Place:
        """Return a dense and aligned copy of some weights, which all their readers share."""
        if (source, shape) not in self._copies:
            copy = self._copies[source, shape] = self.temporary(shape, source.dtype)
            step = array_step(IDENTITY, shape, [source], [copy], self.target.vector_bytes)
            self.prepare(step, source, copy, nodes)
        return self._copies[source, shape]

    def loop(
        self,
        expression: Expression,
        shape: Shape,
        inputs: Sequence[Source],
        outputs: Sequence[Place],
        nodes: Sequence[Node],
    ) -> None:
        self.add(array_step(expression, shape, inputs, outputs, self.target.vector_bytes), nodes)


def _sized_scalar(node: Node) -> SizedScalar:
    """Pass a computed scalar as a constant is passed, so that it needs the same kernels."""
    function, dtype = node.params["function"], node.dtype

    def bits(*sizes: int) -> int:
        return bits_of(value_of(function, dtype, sizes, ()))

    return SizedScalar(dtype, derived(bits, *node.params["sizes"]))


def _dense(buffer: Buffer, shape: Shape, dtype: DType) -> Place:
    return Place(buffer, dtype, 0, dense_strides(shape, dtype.itemsize))
