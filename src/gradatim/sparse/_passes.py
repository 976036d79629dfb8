"""From a linear graph to its matrix: find the pattern, colour it, and compile the passes.

    y = linear(t, *values)

becomes, for many colours c at once,

    linear(colour of each column == c, *values)      transpose(colour of each row == c, *values)

and each entry of the matrix is read from its place in one of those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gradatim import primitives as p
from gradatim.autodiff.batching import batched
from gradatim.autodiff.custom import without_markers
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.support import Supports
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.backends.choice import compiler_for
from gradatim.backends.numpy import Runner
from gradatim.ir import (
    Array,
    Graph,
    Node,
    array_type,
    constant,
    dependents,
    placeholder,
    rebuild,
    toposort,
)
from gradatim.ir.bodies import with_nested
from gradatim.sparse import _colouring as colouring
from gradatim.sparse._known import Known
from gradatim.sparse._patterns import pattern_of

#: Colours are batched until an array has this many entries.
_BATCH_ENTRIES = 2**23
_COLOUR = array_type((), np.dtype(np.int32))


class _Batch(NamedTuple):
    """Some colours of one mode, which run together."""

    reverse: bool
    colours: Array
    #: The entries of the matrix that it gives, and where each lies in its result.
    entries: Array | slice
    places: Array


class _AlwaysMasked(Supports):
    def is_singular(self, node: Node) -> bool:
        return True


class CompressedPasses:
    """Gives the matrix of `linear`, a graph from a tangent and other values to a vector.

    The pattern may rest on the values that are `given`, by position among those others.
    """

    def __init__(self, linear: Graph, given: Mapping[int, Array], symmetric: bool) -> None:
        self._tangent, *self._inputs = linear.inputs
        known = Known({self._inputs[index]: value for index, value in given.items()})
        with np.errstate(all="ignore"):
            pattern = pattern_of(linear.outputs[0], self._tangent, known)
        self._pinned = [(self._inputs.index(x), value) for x, value in known.pinned.items()]
        constants = {x: constant(value) for x, value in known.pinned.items()}
        (self._output,) = rebuild(linear.outputs, known=constants)
        self._runners: dict[tuple[bool, bool], Runner] = {}

        plain = without_markers([self._output])
        nodes = with_nested(toposort(plain))
        forward = all(getattr(node.op, "has_forward_mode", True) for node in nodes)
        if symmetric := symmetric and forward:
            pattern = pattern + pattern.T.tocsr()
            self._colours = colouring.symmetric(pattern)
        else:
            # A reverse pass gives the gradient of a real quantity.
            self._colours = colouring.general(pattern, forward, self._output.dtype.kind == "f")
        self._pattern = pattern
        path = with_nested(dependents(plain, [self._tangent]))
        largest = max([1, *[node.type.size for node in path]])
        self._batches = self._batched_colours(symmetric, max(_BATCH_ENTRIES // largest, 1))
        forward_count = colouring.count(self._colours.columns)
        reverse_count = 0 if symmetric else colouring.count(self._colours.rows)
        self.summary = (
            f"{pattern.shape[0]} × {pattern.shape[1]} with {pattern.nnz} entries, from "
            f"{forward_count} forward and {reverse_count} reverse passes"
        )

    def _batched_colours(self, symmetric: bool, most: int) -> list[_Batch]:
        rows, columns = colouring.rows_of_entries(self._pattern), self._pattern.indices
        of_columns, of_rows, by_column = self._colours
        colours = np.where(by_column, of_columns[columns], of_rows[rows])
        offsets = np.where(by_column, rows, columns)
        batches = []
        for reverse in (False, True):
            entries = np.flatnonzero((by_column | symmetric) != reverse)
            if not (count := colouring.count(colours[entries])):
                continue
            size = math.ceil(count / math.ceil(count / most))
            numbers = colours[entries] // size
            ends = np.cumsum(np.bincount(numbers))[:-1]
            for number, own in enumerate(np.split(entries[numbers.argsort(stable=True)], ends)):
                lines = colours[own].astype(np.intp) % size
                places = lines * self._pattern.shape[reverse] + offsets[own]
                seeded = np.arange(number * size, (number + 1) * size, dtype=_COLOUR.dtype)
                whole = len(own) == len(colours)
                batches.append(_Batch(reverse, seeded, slice(None) if whole else own, places))
        return batches

    def serves(self, values: Sequence[Array]) -> bool:
        return all(np.array_equal(values[index], value) for index, value in self._pinned)

    def matrix(self, values: Sequence[Array]) -> Any:
        data = self._entries(values, masked=False)
        if np.isnan(data).any():
            # An infinite slope times a seed of zero spoils the other entries of its row.
            data = self._entries(values, masked=True)
        parts = data, self._pattern.indices.copy(), self._pattern.indptr.copy()
        matrix = scipy.sparse.csr_array(parts, shape=self._pattern.shape)
        matrix.has_canonical_format = True
        return matrix

    def _entries(self, values: Sequence[Array], masked: bool) -> Array:
        data = np.empty(self._pattern.nnz, np.result_type(self._output.dtype, self._tangent.dtype))
        for reverse, colours, entries, places in self._batches:
            if (reverse, masked) not in self._runners:
                graph = self._pass(reverse, masked, len(colours))
                self._runners[reverse, masked] = compiler_for("native", None, strict=False)(
                    graph
                ).run
            (compressed,) = self._runners[reverse, masked](colours, *values)
            data[entries] = compressed.take(places, mode="clip")
        return data

    def _pass(self, reverse: bool, masked: bool, size: int) -> Graph:
        """Return the graph for `size` colours. If `masked`, the zeros of a seed are symbolic."""
        colour, tangent, output = placeholder(_COLOUR), self._tangent, self._output
        like, result_like = (output, tangent) if reverse else (tangent, output)
        colours = constant(self._colours.rows if reverse else self._colours.columns)
        mask = p.equal(colours, p.broadcast(colour, shape=like.shape))
        seed = Cotangent(p.full(like.type, 1), mask)
        if reverse:
            (found,) = transpose([output], [seed if masked else Cotangent(seed.dense())], [tangent])
            result = found.dense() if found else None
        elif masked:
            (result,) = linearize([output], {tangent: seed.dense()}, jvp=_AlwaysMasked().jvp)
        else:
            result = output
        given = p.full(tangent.type, 0) if reverse or masked else seed.dense()
        results = rebuild([result or p.full(result_like.type, 0)], known={tangent: given})
        seeded = placeholder(array_type((size,), _COLOUR.dtype))
        (stacked,) = batched(results, {colour: seeded}, size)
        whole = p.broadcast(stacked, shape=(size, *result_like.shape))
        return Graph((seeded, *self._inputs), tuple(without_markers([whole])))
