"""A graph as a native program, which checks its arguments and makes its results."""

from __future__ import annotations

from operator import attrgetter

import numpy as np

from gradatim.compiler.lowering import lower
from gradatim.compiler.rewrite.indices import IndexChecks
from gradatim.compiler.run.tables import Tables
from gradatim.compiler.target import Target, host
from gradatim.ir import Array, Graph

_LAYOUT = attrgetter("__class__", "shape", "dtype", "flags.c_contiguous")


class NativeProgram:
    """A graph as machine code. Call it with an array for each input."""

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        target = target or host()
        self._checks = IndexChecks(graph)
        graph = self._checks.graph
        filled = tuple(node for node in graph.outputs if node.type.size)
        steps, self._constants, self.report, self.row_counts = lower(
            Graph(graph.inputs, filled), target
        )
        self._types = [node.type for node in graph.inputs]
        self._layouts = [(np.ndarray, node.shape, node.dtype, True) for node in graph.inputs]
        self._output_shapes = [node.shape for node in graph.outputs]
        self._output_dtypes = [node.dtype for node in graph.outputs]
        self._all_filled = len(filled) == len(graph.outputs)
        self._tables = Tables(steps, target)

    def __call__(self, *arrays: Array) -> list[Array]:
        # Native code trusts its tables, so nothing reaches it unchecked.
        if list(map(_LAYOUT, arrays)) != self._layouts:
            arrays = tuple(np.asarray(array, order="C") for array in arrays)
            if list(map(_LAYOUT, arrays)) != self._layouts:
                given = [(array.shape, array.dtype) for array in arrays]
                raise TypeError(f"A compiled program for {self._types} was given {given}.")
        results = list(map(np.empty, self._output_shapes, self._output_dtypes))
        filled = results if self._all_filled else [result for result in results if result.size]
        self._tables.run([*arrays, *filled, *self._constants])
        return self._checks.passed(arrays, results) if self._checks.any else results
