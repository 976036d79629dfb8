"""Steps that loop over whole arrays, with threads sharing one of their axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradatim.compiler.codegen.calls import KernelStep
from gradatim.compiler.codegen.kernels.array_loops import array_loop
from gradatim.compiler.codegen.kernels.expressions import IDENTITY, Expression, Source
from gradatim.compiler.codegen.kernels.gathering import WRITES, Access, lookup_call
from gradatim.compiler.codegen.layout import Place, collapse
from gradatim.compiler.schedule.cost import loop_chunks
from gradatim.ir import Array, Shape

# Threads that share a sum over the lines of a matrix each take at least this much of every line.
_SHORTEST_STRIP = 256


def array_step(
    expression: Expression,
    shape: Shape,
    inputs: Sequence[Source],
    outputs: Sequence[Place],
    vector_bytes: int,
) -> KernelStep:
    """Return the step that evaluates `expression` over whole arrays, in parallel if large."""
    sizes, strides = collapse(
        shape, [x.strides for x in (*inputs, *outputs) if isinstance(x, Place)]
    )
    merged = iter(strides)
    sources = [x.with_strides(next(merged) or [0]) if isinstance(x, Place) else x for x in inputs]
    targets = [x.with_strides(next(merged) or [0]) for x in outputs]
    return box_step(expression, sizes or [1], sources, targets, vector_bytes)


def reduction_step(
    expression: Expression,
    start: Array,
    sizes: Sequence[int],
    sources: Sequence[Source],
    target: Place,
    vector_bytes: int,
) -> KernelStep:
    """Return the step that combines values, from `start`, along the axes that `target` lacks."""
    step = box_step(expression, sizes, sources, [target], vector_bytes)
    kept = [size if stride else 1 for size, stride in zip(sizes, target.strides, strict=True)]
    fill = array_loop(IDENTITY, kept, [start], [target], vector_bytes, _kept_axis(target))
    step.body.insert(0, fill)
    return step


def _kept_axis(target: Place) -> int | None:
    return next((axis for axis, stride in enumerate(target.strides) if stride), None)


def box_step(
    expression: Expression,
    sizes: Sequence[int],
    sources: Sequence[Source],
    targets: Sequence[Place],
    vector_bytes: int,
) -> KernelStep:
    """Return the step that runs a nest of loops, with threads sharing an axis that isn't summed."""
    split = _kept_axis(targets[0])
    if split is None:
        return KernelStep(1, 1, 1, [array_loop(expression, sizes, sources, targets, vector_bytes)])
    work = math.prod(sizes) * (4 if expression.is_costly() else 1)
    innermost = split == len(sizes) - 1
    multiple = (_SHORTEST_STRIP if split else vector_bytes) if innermost else 1
    call = array_loop(expression, sizes, sources, targets, vector_bytes, split)
    return KernelStep(sizes[split], *loop_chunks(work, sizes[split], multiple), [call])


def lookup_step(work: Access, vector_bytes: int) -> KernelStep:
    """Return the step that does `work` on whole arrays, in parallel where no two writes meet."""
    places = work.table, work.keys, work.entries
    sizes, strides = collapse(work.shape, [x.strides for x in places])
    sizes, strides = sizes or [1], [own or [0] for own in strides]
    apart = work.op not in WRITES or bool(strides[0][0])
    call = lookup_call(work, sizes, strides, vector_bytes, split=True)
    return KernelStep(sizes[0], *loop_chunks(math.prod(sizes) if apart else 0, sizes[0]), [call])
