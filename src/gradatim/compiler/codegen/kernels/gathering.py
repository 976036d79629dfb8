"""Kernels that read or write along an axis at places that are only known when they run.

In a tile, an index that all rows share moves a whole line of the scratch at a time.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Builder, Value, element_type
from gradatim.compiler.codegen.calls import Call
from gradatim.compiler.codegen.instructions import INSTRUCTIONS
from gradatim.compiler.codegen.kernels.expressions import lanes_for
from gradatim.compiler.codegen.layout import Place, collapse, without
from gradatim.ir import DType, Op, Shape

#: The lookups that combine their first argument with a table, and the operation that does it.
SCATTERS = {p.scatter_add: p.add, p.scatter_max: p.maximum}
WRITES = (*SCATTERS, p.last_write)


class Access(NamedTuple):
    """For each entry of `shape`, a key picks one of `size` entries of `table`, `pitch` apart."""

    op: Op
    shape: Shape
    table: Place
    keys: Place
    #: What is read from the table, or written to it.
    entries: Place
    size: int
    pitch: int


def tile_call(work: Access, row: int, tile: int, vector_bytes: int) -> Call:
    """Return the call that does `work` for one tile, whose rows are axis `row`."""
    places = work.table, work.keys, work.entries
    sizes, strides = collapse(without(work.shape, row), [x.strides for x in places])
    for x, own in zip(places, strides, strict=True):
        own.append(x.dtype.itemsize if x.in_scratch else 0)
    return lookup_call(work, [*sizes, tile], strides, vector_bytes, split=False)


def lookup_call(
    work: Access, sizes: list[int], strides: list[list[int]], vector_bytes: int, split: bool
) -> Call:
    places, dtype = (work.table, work.keys, work.entries), work.table.dtype
    runs = [own[-1] for own in strides] == [dtype.itemsize, 0, work.entries.dtype.itemsize]
    lanes = lanes_for([dtype], vector_bytes) if runs and work.op in (p.gather, *WRITES) else 1
    args: list[int | Place] = [work.size, work.pitch, *sizes]
    for x, own in zip(places, strides, strict=True):
        args += [x, *own]
    in_scratch = tuple(x.in_scratch for x in places)
    kernel = LookupLoop(work.op, dtype, work.entries.dtype, len(sizes), in_scratch, lanes, split)
    return Call(kernel, args)


@dataclass(frozen=True)
class LookupLoop:
    """A nest of loops over an `Access`.

    Arguments: the table's size and pitch; the sizes of the loops; the table, the keys and the
    entries, each with its strides.
    """

    op: Op
    #: Of the table, and of the entries. A sum may go into a table that is wider than its terms.
    dtype: DType
    entry_dtype: DType
    depth: int
    in_scratch: tuple[bool, ...]
    #: More than one if one key serves the whole innermost loop, whose entries are adjacent.
    lanes: int
    #: Whether the outermost loop runs over the step's rows.
    split: bool

    def emit(self, f: Builder) -> None:
        size, pitch = f.word(), f.word()
        sizes = [f.word() for _ in range(self.depth)]
        starts, strides = [], []
        for in_scratch in self.in_scratch:
            starts.append(f.pointer(in_scratch))
            strides.append([f.word() for _ in range(self.depth)])

        def moved(starts: list[Value], axis: int, index: Value) -> list[Value]:
            return [x.at(index * own[axis]) for x, own in zip(starts, strides, strict=True)]

        def picked(table: Value, key: Value) -> Value:
            return table.at(in_range(f.load(key), size) * pitch)

        if self.split:
            starts, sizes[0] = moved(starts, 0, f.first), f.count
        with ExitStack() as loops:
            for axis, count in enumerate(sizes[:-1]):
                starts = moved(starts, axis, loops.enter_context(f.loop(count)).index)
            if self.lanes > 1:
                self._move_run(f, picked(starts[0], starts[1]), starts[2], sizes[-1])
                return
            with f.loop(sizes[-1]) as loop:
                table, key, entry = moved(starts, -1, loop.index)
                if self.op in (p.search_left, p.search_right):
                    f.store(self._search(f, table, key, size, pitch), entry)
                else:
                    self._move(f, picked(table, key), entry, 1)

    def _move(self, f: Builder, place: Value, entry: Value, lanes: int) -> None:
        source, target = (place, entry) if self.op is p.gather else (entry, place)
        value = f.load(source, element_type(self.entry_dtype), lanes)
        if self.op in SCATTERS:
            if self.dtype != self.entry_dtype:
                value = INSTRUCTIONS[p.convert].emit(value, dtype=self.dtype)
            value = INSTRUCTIONS[SCATTERS[self.op]].emit(
                f.load(target, value.element, lanes), value
            )
        f.store(value, target)

    def _move_run(self, f: Builder, place: Value, entry: Value, count: Value) -> None:
        whole = count & -self.lanes
        for first, length, lanes in ((f.constant(0), whole, self.lanes), (whole, count - whole, 1)):
            with f.when(length > 0), f.loop(length, lanes) as loop:
                index = first + loop.index
                in_table = place.at(index * self.dtype.itemsize)
                self._move(f, in_table, entry.at(index * self.entry_dtype.itemsize), lanes)

    def _search(self, f: Builder, table: Value, key: Value, size: Value, pitch: Value) -> Value:
        """Count the entries that come before the key, by halving, with no branch on the data."""
        value = f.load(key, element_type(self.dtype))

        def passes(index: Value) -> Value:
            entry = f.load(table.at(index * pitch), value.element)
            return (
                sorts_before(entry, value)
                if self.op is p.search_left
                else ~sorts_before(value, entry)
            )

        # A float's exponent is the number of halvings, or one more, which does no harm.
        halvings = (size.cast("sitofp", "double").as_integer() >> 52) - 1022
        with f.loop(halvings, carried=[f.constant(0), size]) as loop:
            low, left = loop.values
            half = left >> 1
            loop.values = [passes(low + half).select(low + half, low), left - half]
        low = loop.values[0]
        return low + passes(low).cast("zext", "i64")


def in_range(index: Value, size: Value) -> Value:
    """Return `index` counted from the front, or the last one if it is out of range."""
    # The program checks every index and raises. This keeps a bad one, and whatever lies in the
    # lanes past the last row, from reaching other memory before it does.
    return (index < 0).select(index + size, index).intrinsic("umin", size - 1)


def sorts_before(a: Value, b: Value) -> Value:
    """Whether `a` sorts before `b`. NaN comes last."""
    return (a < b) | (b.compare("uno", b) & a.compare("ord", a)) if a.is_float else a < b
