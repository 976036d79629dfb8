"""Choose how one eager operator runs.

The choice depends on its shapes alone, never on what ran before, so results are reproducible.
"""

from collections.abc import Callable

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.custom import MARKERS
from gradatim.backends.numpy import Bindable, PythonCode, Runner
from gradatim.ir import Array, Graph, Node, Type, rebuild, toposort
from gradatim.ir.size_guards import SizeGuards, Values

# Below this, generating a kernel would rarely pay.
_FEWEST_ENTRIES = 8192
_FEWEST_STEPS = 1000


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
    return Graph(graph.inputs, tuple(rebuild(graph.outputs, _for_values_alone)))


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
    if all(node.type.size < _FEWEST_ENTRIES for node in nodes):
        return PythonCode(graph)
    # The compiler is slow to import, and small programs never need it.
    from gradatim.compiler.lowerings import obstacle
    from gradatim.compiler.program import NativeProgram
    from gradatim.compiler.run.permission import may_run_generated_code
    from gradatim.compiler.views import VIEWS

    work = [node for node in nodes if node.args and node.op not in VIEWS]
    large = any(x.type.size >= _FEWEST_ENTRIES for node in work for x in (node, *node.args))
    # A view or a mask that is passed on must not be copied: it is free, and known by its identity.
    results = [node.args[0] if node.op is p.reshape else node for node in graph.outputs]
    computes_all = set(work).issuperset(results)
    suits = large and computes_all and not any(map(obstacle, work))
    return NativeProgram(graph) if suits and may_run_generated_code() else PythonCode(graph)
