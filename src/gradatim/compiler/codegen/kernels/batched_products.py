"""The kernel for a product of two matrices that both differ from row to row, as in attention."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.kernels.expressions import offset_of
from gradatim.compiler.codegen.layout import Place, collapse, round_up
from gradatim.compiler.target import Target
from gradatim.ir import DType, Shape
from gradatim.ir.sizes import symbolic

# A shorter side leaves too little to keep in registers.
_SHORTEST_SIDE = 4


@dataclass(frozen=True)
class BatchedProduct:
    """out[m, n] += Σ a[m] · b[n], in blocks of `height` by `width` sums that stay in registers.

    Arguments: the sizes of the `outer` axes, of m and n, and of the `summed` axes; then a, b and
    out, each with its strides along all those.
    """

    dtype: DType
    lanes: int
    height: int
    width: int
    outer: int
    summed: int

    def emit(self, f: Builder) -> None:
        element, m, n = element_type(self.dtype), self.outer, self.outer + 1
        sizes = [f.word() for _ in range(n + 1 + self.summed)]
        places = [(f.pointer(in_scratch=True), [f.word() for _ in sizes]) for _ in range(3)]
        with ExitStack() as loops:
            lane = loops.enter_context(f.loop(f.count, self.lanes)).index * self.dtype.itemsize
            indices = [loops.enter_context(f.loop(size)).index for size in sizes[:m]]
            a, b, out = (x.at(lane).at(offset_of(indices, strides)) for x, strides in places)
            of_a, of_b, of_out = (strides for _, strides in places)
            # A block that passes the edge repeats the last line, and so stores equal sums twice.
            top = loops.enter_context(f.loop(sizes[m], self.height)).index
            down = [(top + i).intrinsic("smin", sizes[m] - 1) for i in range(self.height)]
            side = loops.enter_context(f.loop(sizes[n], self.width)).index
            across = [(side + j).intrinsic("smin", sizes[n] - 1) for j in range(self.width)]
            lefts, rights = [a.at(i * of_a[m]) for i in down], [b.at(j * of_b[n]) for j in across]
            homes = [out.at(i * of_out[m]).at(j * of_out[n]) for i in down for j in across]
            sums = [f.load(home, element, self.lanes) for home in homes]

            def with_terms(sums: list[Value], indices: list[Value]) -> list[Value]:
                if len(indices) < self.summed:
                    with f.loop(sizes[n + 1 + len(indices)], carried=sums) as loop:
                        loop.values = with_terms(loop.values, [*indices, loop.index])
                    return loop.values
                xs, ys = (
                    [
                        f.load(x.at(offset_of(indices, own[n + 1 :])), element, self.lanes)
                        for x in lines
                    ]
                    for lines, own in ((lefts, of_a), (rights, of_b))
                )
                return [s + xs[i // self.width] * ys[i % self.width] for i, s in enumerate(sums)]

            for total, home in zip(with_terms(sums, []), homes, strict=True):
                f.store(total, home)


def batched_product(shape: Shape, places: Sequence[Place], target: Target) -> Call | None:
    """Return the call that adds products into the last of `places`, if they make matrices."""
    if symbolic(shape) or not all(place.in_scratch for place in places):
        return None
    sizes, (a, b, out) = collapse(shape, [place.strides for place in places])
    kept = [axis for axis, stride in enumerate(out) if stride]
    summed = [axis for axis in range(len(sizes)) if axis not in kept]
    sides = [
        max([i for i in kept if own[i] and not other[i]], key=sizes.__getitem__, default=None)
        for own, other in ((a, b), (b, a))
    ]
    m, n = sides
    if m is None or n is None or not summed or min(sizes[m], sizes[n]) < _SHORTEST_SIDE:
        return None
    order = [*[axis for axis in kept if axis not in sides], m, n, *summed]
    args: list[int | Place] = [sizes[axis] for axis in order]
    for place, strides in zip(places, (a, b, out), strict=True):
        args += [place, *[strides[axis] for axis in order]]
    blocks = [(3, 3)] if target.registers == 16 else [(4, 4), (5, 4), (4, 5)]
    height, width = min(blocks, key=lambda x: round_up(sizes[m], x[0]) * round_up(sizes[n], x[1]))
    dtype = places[0].dtype
    lanes = target.vector_bytes // dtype.itemsize
    return Call(BatchedProduct(dtype, lanes, height, width, len(kept) - 2, len(summed)), args)
