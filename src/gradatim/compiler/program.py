"""A graph as a native program: the four stages in turn, and the call that checks its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np

from gradatim.compiler.emit.emitter import emit
from gradatim.compiler.rewrite.constants import value_of
from gradatim.compiler.rewrite.control import with_checks_outside
from gradatim.compiler.rewrite.indices import IndexChecks
from gradatim.compiler.rewrite.passes import rewritten
from gradatim.compiler.run.allocator import in_c_order, maker_for
from gradatim.compiler.run.tables import Tables
from gradatim.compiler.schedule.scheduler import schedule
from gradatim.compiler.schedule.tree import Tiles
from gradatim.compiler.target import Target, host
from gradatim.ir import CONSTANT, Array, Graph
from gradatim.ir.size_guards import Values, evaluator

_LAYOUT = attrgetter("__class__", "shape", "dtype", "flags.c_contiguous")


class NativeProgram:
    """A graph as machine code, which `bind` makes callable.

    If its sizes are symbols, make it with `SizeGuards` in force, and bind only values that pass.
    """

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        self.target = target or host()
        outputs, in_bodies = with_checks_outside(graph.outputs)
        self._checks = IndexChecks(Graph(graph.inputs, tuple(outputs)), in_bodies)
        graph = self._checks.graph
        filled = tuple(node for node in graph.outputs if 0 not in node.shape)
        self.schedule = schedule(rewritten(Graph(graph.inputs, filled)), self.target)
        self.steps, self._constants = emit(self.schedule, self.target)
        self.tables = Tables(self.steps, self.target)
        self._all_filled = len(filled) == len(graph.outputs)
        self._input_dtypes = [node.dtype for node in graph.inputs]
        self._output_dtypes = [node.dtype for node in graph.outputs]
        computed = [node for node in self._constants if node.op is not CONSTANT]
        self._sizes = evaluator(
            [
                tuple(node.shape for node in graph.inputs),
                tuple(node.shape for node in graph.outputs),
                tuple(self._checks.sizes),
                *[(node.params["sizes"], node.shape) for node in computed],
            ]
        )

    def __str__(self) -> str:
        return str(self.schedule)

    @property
    def row_counts(self) -> set[int]:
        return {part.rows for part in self.schedule.body if isinstance(part, Tiles)}

    def bind(self, values: Values) -> Callable[..., list[Array]]:
        """Return the function from an array for each input to the results, at these sizes."""
        shapes, output_shapes, limits, *computed = self._sizes(values)
        dtypes, output_dtypes = self._input_dtypes, self._output_dtypes
        layouts = [(np.ndarray, *type, True) for type in zip(shapes, dtypes, strict=True)]
        sizes = iter(computed)
        constants = [
            node.params["value"]
            if node.op is CONSTANT
            else value_of(node.params["function"], node.dtype, *next(sizes))
            for node in self._constants
        ]
        run, checks, all_filled = self.tables.bind(values).run, self._checks, self._all_filled
        new_results = maker_for(output_shapes, output_dtypes)

        def call(*arrays: Array) -> list[Array]:
            # Native code trusts its tables, so nothing reaches it unchecked.
            if list(map(_LAYOUT, arrays)) != layouts:
                arrays = _laid_out(arrays, layouts)
            results = new_results()
            filled = results if all_filled else [result for result in results if result.size]
            run([*arrays, *filled, *constants])
            return checks.passed(arrays, results, sizes=limits) if checks.any else results

        return call


def _laid_out(arrays: Sequence[Array], layouts: Sequence[tuple[object, ...]]) -> tuple[Array, ...]:
    copies = tuple(in_c_order(np.asarray(array)) for array in arrays)
    if list(map(_LAYOUT, copies)) != layouts:
        expected = [layout[1:3] for layout in layouts]
        given = [(array.shape, array.dtype) for array in copies]
        raise TypeError(f"A compiled program for {expected} was given {given}.")
    return copies
