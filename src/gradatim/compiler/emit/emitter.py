"""Walk a schedule, and emit its steps. The work on whole arrays is here, and tiles in `region`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Block, Call, KernelStep
from gradatim.compiler.codegen.instructions import neutral
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, PRODUCT, Expression
from gradatim.compiler.codegen.kernels.routines import Routine, matrix_call, stack_of
from gradatim.compiler.codegen.kernels.sparse_products import SparseProductLoop
from gradatim.compiler.codegen.layout import Place
from gradatim.compiler.emit import moves
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.emit.control import emit_branch, emit_loop
from gradatim.compiler.emit.loops import lookup_step, reduction_step
from gradatim.compiler.emit.row_major import RowMajorRegion
from gradatim.compiler.emit.stencils import emit_piecewise
from gradatim.compiler.emit.strips import StripMinedRegion
from gradatim.compiler.lowerings import COMBINERS, LOOKUPS
from gradatim.compiler.rewrite.sparse_products import SPARSE_PRODUCT
from gradatim.compiler.schedule import cost
from gradatim.compiler.schedule.axes import sizes_by_label
from gradatim.compiler.schedule.tree import (
    Branch,
    Fused,
    Iterate,
    Piecewise,
    Schedule,
    Single,
    Tiles,
    nodes_of,
)
from gradatim.compiler.target import Target
from gradatim.ir import Node

# This many equal terms, added in turn, lose 1e-5 of their sum. A million lose 1%.
_MOST_IN_SINGLE_PRECISION = 1024
#: A sparse product sums this many columns at once.
_MOST_LANES = 32


class Emitted(NamedTuple):
    steps: list[KernelStep]
    #: The nodes whose values follow the outputs among the arrays of a call.
    constants: list[Node]


def emit(schedule: Schedule, target: Target) -> Emitted:
    arrays = Arrays(schedule.graph, target)
    _statements(schedule, arrays)
    return Emitted(arrays.steps, arrays.constants)


def _statements(schedule: Schedule, arrays: Arrays) -> None:
    for statement in schedule.body:
        if isinstance(statement, Tiles):
            (RowMajorRegion if statement.row_major else StripMinedRegion)(statement, arrays).emit()
        elif isinstance(statement, Iterate):
            emit_loop(statement, arrays, _statements)
        elif isinstance(statement, Branch):
            emit_branch(statement, arrays, _statements)
        elif isinstance(statement, Piecewise):
            emit_piecewise(statement, arrays)
        elif isinstance(statement, Fused):
            _fused(statement, arrays)
        elif statement.node.op in COMBINERS:
            _combine(statement, arrays)
        elif statement.node.op in LOOKUPS:
            _look_up(statement.node, arrays)
        elif statement.node.op is SPARSE_PRODUCT:
            _sparse_product(statement.node, arrays)
        elif isinstance(statement.node.op, Routine):
            _on_matrices(statement.node, arrays)
        else:
            _join(statement.node, arrays)
    for node, result in zip(schedule.graph.outputs, arrays.results, strict=True):
        if arrays.places.get(node) is not result:
            arrays.loop(IDENTITY, node.shape, [arrays.source(node)], [result], [node])


def _fused(fused: Fused, arrays: Arrays) -> None:
    inputs, members, outputs = fused
    sources, places = list(map(arrays.source, inputs)), list(map(arrays.create, outputs))
    arrays.loop(Expression.of(members, inputs, outputs), outputs[0].shape, sources, places, members)


def _combine(statement: Single, arrays: Arrays) -> None:
    """Emit a reduction, or a product that reads each entry of its larger operand once."""
    node, producer = statement
    labels, args = p.primitive_of(node).labels(node), list(node.args)
    expression = PRODUCT if node.op is p.contract else IDENTITY
    if producer:
        args, labels = producer.inputs, labels * len(producer.inputs)
        expression = Expression.of(producer.members, producer.inputs, producer.outputs)
    operands = list(zip(map(arrays.place, args), labels, strict=True))
    sizes = sizes_by_label(node)
    # The axes stay apart, so that no running sum grows long, and follow the order in memory.
    widest, own = max(operands, key=lambda operand: sum(map(bool, operand[0].strides)))
    stride = dict(zip(own, map(abs, widest.strides), strict=True))
    order = sorted(sizes, key=lambda label: (sizes[label] > 1, -stride.get(label, 0)))
    sources = [place.spread(own, order) for place, own in operands]
    target = arrays.create(node).spread(tuple(range(node.ndim)), order)
    shape, combine = [sizes[label] for label in order], COMBINERS[node.op].op
    expression, start = expression._replace(combine=combine), neutral(combine, node.dtype)
    step = reduction_step(expression, start, shape, sources, target, arrays.target.vector_bytes)
    arrays.add(step, nodes_of(statement))


def _look_up(node: Node, arrays: Arrays) -> None:
    result = table = arrays.create(node)
    if _is_long_sum(node):
        table = arrays.temporary(node.shape, np.dtype(np.float64))
    if (start := moves.filling(node)) is not None:
        arrays.loop(IDENTITY, node.shape, [start.astype(table.dtype)], [table], [node])
    work = moves.access(node, table, list(map(arrays.place, node.args)), arrays.place)
    arrays.add(lookup_step(work, arrays.target.vector_bytes), [node])
    if table is not result:
        narrow = Expression(((p.convert, (0,), (("dtype", node.dtype),)),), (1,))
        arrays.loop(narrow, node.shape, [table], [result], [node])


def _is_long_sum(node: Node) -> bool:
    """Whether so many float32 terms may go into one place that they need a wider accumulator."""
    if node.op is not p.scatter_add or node.dtype != np.float32:
        return False
    terms: int = node.args[0].shape[node.params["axis"]]
    return terms > _MOST_IN_SINGLE_PRECISION


def _sparse_product(node: Node, arrays: Arrays) -> None:
    (x, values, *indices), result = node.args, arrays.create(node)
    arrays.loop(IDENTITY, node.shape, [np.zeros(())], [result], [node])
    args: list[int | Place] = [values.shape[0], node.shape[0], x.shape[0]]
    for place in (result, *map(arrays.place, node.args)):
        args += [place, place.strides[0]]
    blocks, rest = divmod(int(x.shape[1]) if x.ndim > 1 else 1, _MOST_LANES)
    for first, count, lanes in ((0, blocks, _MOST_LANES), (blocks * _MOST_LANES, 1, rest)):
        if count and lanes:
            kernel = SparseProductLoop(x.dtype, tuple(index.dtype for index in indices), lanes)
            arrays.add(KernelStep(count, 1, count, [Call(kernel, [first, *args])]), [node])


def _on_matrices(node: Node, arrays: Arrays) -> None:
    places = [arrays.create(node), *map(arrays.place, node.args)]
    call = matrix_call(node, stack_of(node), places, lanes=None)
    rows = call.args[0]
    assert not isinstance(rows, Place | Block)
    arrays.add(KernelStep(rows, *cost.loop_chunks(cost.cost_of(node), rows), [call]), [node])


def _join(node: Node, arrays: Arrays) -> None:
    sources = list(map(arrays.source, node.args))
    for shape, source, place in moves.copies(node, arrays.create(node), sources):
        arrays.loop(IDENTITY, shape, [source], [place], [node])
