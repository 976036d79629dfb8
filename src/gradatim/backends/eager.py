"""Choose how one eager operator runs.

The choice depends on the shapes and strides of its operands alone, never on what ran before, so
results are reproducible.
"""

from collections.abc import Callable
from itertools import compress

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.custom import MARKERS, without_markers
from gradatim.backends.numpy import Bindable, PythonCode, Runner
from gradatim.ir import Array, Graph, Node, Type, placeholder, rebuild, toposort
from gradatim.ir.size_guards import SizeGuards, Values

# Below this, generating a kernel would rarely pay.
_FEWEST_ENTRIES = 8192
_FEWEST_IN_A_PASS, _FEWEST_IN_ALL = 512, 16384
_FEWEST_STEPS = 1000
# A function such as cosh, for which NumPy often has no vector code, counts as this many passes.
_FUNCTION = 12
_ARITHMETIC = frozenset((p.add, p.sub, p.mul, p.div, p.neg, p.abs_, p.where, p.convert))


class _Sort(p.Primitive):
    """The entries in order along the last axis, which NumPy finds far sooner than their indices."""

    def result_type(self, x: Type) -> Type:
        return x

    def evaluator(self, x: Type) -> Callable[..., Array]:
        # Only the two zeros are equal and yet differ, so only they need the slower, stable sort.
        return lambda x: np.sort(x, stable=bool(x.dtype.kind == "f" and (x == 0).any()))


_sort = _Sort("sort")


def _for_values_alone(node: Node, args: list[Node]) -> Node | None:
    """Return a cheaper node with the same value, where nothing will be differentiated."""
    if node.op in MARKERS:
        return args[0]
    if node.op is p.gather and node.params["axis"] == node.ndim - 1:
        x, index = args
        return _sort(x) if index.op is p.argsort and index.args[0] is x else None
    return None


def eager_runner(graph: Graph) -> Runner:
    """Return NumPy's calls for small work, and native code for large."""
    return _program(_without_markers(graph)).bind({})


def eager_schedules(graph: Graph) -> Callable[[Values], Runner]:
    """Return what gives the `eager_runner` of a graph with symbolic sizes, for their values."""
    from gradatim.backends.binding import Schedules

    return Schedules(_program, _without_markers(graph)).bind


def with_numbers(graph: Graph, values: Values) -> Graph:
    """Return a graph with symbolic sizes as it is for these values."""
    from gradatim.backends.specialising import specialised

    return SizeGuards(values).run(specialised, graph, values)


def _without_markers(graph: Graph) -> Graph:
    outputs = rebuild(graph.outputs, _for_values_alone)
    nests = any(isinstance(node.op, p.HigherOrder | p.Composite) for node in toposort(outputs))
    return Graph(graph.inputs, tuple(without_markers(outputs) if nests else outputs))


def _with_bodies(graph: Graph, nodes: list[Node]) -> Bindable:
    from gradatim.backends.native import native_program
    from gradatim.control.passes import optimise

    lengths = [n.params["length"] for n in nodes if n.params.get("conditional") is False]
    if any(length >= _FEWEST_STEPS for length in lengths):
        return native_program(graph)
    return PythonCode(optimise(graph), eager_runner)


def _program(graph: Graph) -> Bindable:
    nodes = toposort(graph.outputs)
    if any(isinstance(node.op, p.HigherOrder) for node in nodes):
        return _with_bodies(graph, nodes)
    if not _suits_native_code(nodes):
        return PythonCode(graph)
    from gradatim.backends.strides import FEWEST_LEFT_IN_PLACE, ByStrides

    large = any(node.type.size >= FEWEST_LEFT_IN_PLACE for node in graph.inputs)
    return ByStrides(_for_one_order, graph) if large else _NativeWork(graph)


def _for_one_order(graph: Graph) -> Bindable:
    # Little may be left to do, once the inputs that repeat are known.
    return _NativeWork(graph) if _suits_native_code(toposort(graph.outputs)) else PythonCode(graph)


def _suits_native_code(nodes: list[Node]) -> bool:
    if not _repays_a_kernel([node for node in nodes if node.args]):
        return False
    # The compiler is slow to import, and small programs never need it.
    from gradatim.compiler.lowerings import obstacle
    from gradatim.compiler.run.permission import may_run_generated_code
    from gradatim.compiler.views import VIEWS

    work = [node for node in nodes if node.args and node.op not in VIEWS]
    return _repays_a_kernel(work) and not any(map(obstacle, work)) and may_run_generated_code()


def _repays_a_kernel(work: list[Node]) -> bool:
    """Whether some array is large, or there is much to do on arrays of a middling size."""
    if any(x.type.size >= _FEWEST_ENTRIES for node in work for x in (node, *node.args)):
        return True
    middling = [node for node in work if _entries(node) >= _FEWEST_IN_A_PASS]
    # A function alone has nothing to be fused with.
    weight = _FUNCTION if len(work) > 1 else 1
    passes = (_entries(node) * (weight if _is_function(node) else 1) for node in middling)
    return sum(passes) >= _FEWEST_IN_ALL


def _entries(node: Node) -> int:
    # So a product is native before it would start BLAS's threads, which then hinder ours.
    return p.contract.multiply_adds(node) // 16 if node.op is p.contract else node.type.size


def _is_function(node: Node) -> bool:
    return isinstance(node.op, p.Elementwise) and node.type.inexact and node.op not in _ARITHMETIC


class _NativeWork:
    """Native code for what a graph computes. Results that are views of that are taken by NumPy.

    A view or a mask that is passed on must not be copied: it is free, and known by its identity.
    """

    def __init__(self, graph: Graph) -> None:
        from gradatim.compiler.program import NativeProgram
        from gradatim.compiler.views import source_of

        held = [
            x if x.op is p.reshape and source_of(x) is x.args[0] else source_of(x)
            for x in graph.outputs
        ]
        computed = tuple(dict.fromkeys(node for node in held if source_of(node).args))
        read = set(toposort(computed))
        self._reads = [node in read for node in graph.inputs]
        self._native = NativeProgram(Graph(tuple(compress(graph.inputs, self._reads)), computed))
        self._views = None
        if computed != graph.outputs or not all(self._reads):
            given = {node: placeholder(node.type) for node in computed}
            views = rebuild(graph.outputs, known=dict(given))
            self._views = PythonCode(Graph((*graph.inputs, *given.values()), tuple(views)))

    def bind(self, values: Values) -> Runner:
        compute, reads = self._native.bind(values), self._reads
        if self._views is None:
            return compute
        take_views = self._views.bind(values)
        return lambda *arrays: take_views(*arrays, *compute(*compress(arrays, reads)))
