"""Emit a fused kernel that reads the pieces of its joins in place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.calls import Call, KernelStep
from gradatim.compiler.codegen.kernels.expressions import Expression, bits_of, lanes_for
from gradatim.compiler.codegen.kernels.stencils import Operand, Piece, StencilLoop
from gradatim.compiler.codegen.layout import Place, collapse
from gradatim.compiler.emit.arrays import Arrays
from gradatim.compiler.schedule.cost import loop_chunks
from gradatim.compiler.schedule.pieces import boxes, pieces_of
from gradatim.compiler.schedule.tree import Piecewise, nodes_of
from gradatim.ir import Node, constant


def emit_piecewise(statement: Piecewise, arrays: Arrays) -> None:
    """Add a step for each box of lines."""
    (inputs, members, outputs), joins = statement
    expression, length = Expression.of(members, inputs, outputs), outputs[0].shape[-1]
    for node in outputs:
        arrays.create(node)
    values = [*inputs, *outputs]
    sources = {x: arrays.source(x) for x in values if x not in joins}
    for box in boxes(joins):
        parts = {x: list(_lines_of(x, box, arrays)) for x in joins}
        parts |= {
            x: [(Piece(0, length, whole.strides[-1]), whole.window((*box, (0, length, 1))))]
            for x, whole in sources.items()
            if isinstance(whole, Place)
        }
        places = [place for x in values for _, place in parts.get(x, ())]
        sizes, merged = collapse(p.counts(box), [place.strides[:-1] for place in places])
        args: list[int | Place] = [*sizes[1:]]
        operands, strides = [], iter(merged)
        for x in values:
            operands.append(Operand(x.dtype, tuple(a for a, _ in parts[x]) if x in parts else None))
            for _, place in parts.get(x, ()):
                args += [place, *next(strides)]
            if not isinstance(source := sources.get(x), Place | None):
                args.append(bits_of(source))
        lanes = _lanes(expression, operands, length, arrays.target.vector_bytes)
        call = Call(StencilLoop(expression, len(sizes), length, tuple(operands), lanes), args)
        rows = sizes[0] if sizes else 1
        work = math.prod(sizes) * length * len(places) * (2 if expression.is_costly() else 1) // 2
        arrays.add(KernelStep(rows, *loop_chunks(work, rows), [call]), nodes_of(statement))


def _lines_of(join: Node, box: p.Window, arrays: Arrays) -> Iterator[tuple[Piece, Place]]:
    """Yield the pieces of `join` that the lines of `box` pass through."""
    for piece, (*window, (start, count, _)) in pieces_of(join):
        axes = list(zip(box, window, strict=True))
        if all(low <= first < low + size for (first, _, _), (low, size, _) in axes):
            inner = [(first - low, size, 1) for (first, size, _), (low, _, _) in axes]
            place = arrays.place(piece).window((*inner, (0, count, 1)))
        elif join.op is p.pad:
            # A line of zeros, and not nothing, lets this box share the kernel of the interior.
            zeros = constant(np.zeros(count, join.dtype))
            place = arrays.place(p.broadcast(zeros, shape=(*p.counts(box), count)))
        else:
            continue
        yield Piece(start, start + count, place.strides[-1] if count > 1 else 0), place


def _lanes(expression: Expression, operands: Sequence[Operand], length: int, vector: int) -> int:
    if any(a.stride not in (0, x.dtype.itemsize) for x in operands for a in x.pieces or ()):
        return 1
    widest = max(x.dtype.itemsize for x in operands)
    lanes = vector if widest == 1 else lanes_for([x.dtype for x in operands], vector)
    return min(lanes * (2 if expression.interleaves() else 1), 1 << (length.bit_length() - 1))
