"""Run a graph on NumPy, as one straight-line Python function."""

import contextvars
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, Protocol, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.ir import (
    CONSTANT,
    Array,
    Graph,
    Node,
    Shape,
    TupleType,
    Type,
    array_type,
    consumers,
    placeholder,
    toposort,
)
from gradatim.ir.size_guards import Values, evaluator
from gradatim.ir.sizes import symbolic

Runner: TypeAlias = Callable[..., Sequence[Array]]

# NumPy keeps its error state in a context variable. Calling in a copy of a context that ignores
# errors costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
_MOVERS = (p.broadcast, p.reshape, p.permute, p.slice_, p.pad, p.concat)


class Bindable(Protocol):
    """A compiled graph, whose sizes may still be symbols."""

    def bind(self, values: Values) -> Runner: ...


def to_python(graph: Graph) -> Runner:
    """Return a function from the graph's inputs to a tuple of its outputs.

    Infinities and NaN are values like any other, so it doesn't warn of them.
    """
    return PythonCode(graph).bind({})


class PythonCode:
    """The code of `to_python`, which serves for any values of the graph's symbolic sizes."""

    def __init__(self, graph: Graph, compile: p.BodyCompiler = to_python) -> None:
        """`compile` makes the bodies of loops and branches."""
        self._compile = compile
        self._scope: dict[str, Any] = {
            "__name__": __name__,
            "asarray": np.asarray,
            "quiet": _QUIET.copy,
        }
        #: The functions that depend on sizes, by their primitive, types and params.
        self._late: dict[tuple[Any, ...], tuple[str, Node]] = {}
        exec(self._source(graph), self._scope)
        self._run: FunctionType = self._scope.pop("run")
        self._sizes = evaluator([_sizes_of(node) for _, node in self._late.values()])

    def _source(self, graph: Graph) -> str:
        names = {node: f"x{index}" for index, node in enumerate(graph.inputs)}
        parameters = ", ".join(names.values())
        nodes = toposort(graph.outputs, set(names))
        readers = consumers(nodes)
        results = set(graph.outputs)
        implicit = {n for n in nodes if n not in results and repeats_implicitly(n, readers[n])}
        lines: list[list[str]] = []
        last_use: dict[str, int] = {}
        for index, node in enumerate(nodes):
            if node.op is CONSTANT:
                names[node] = f"c{index}"
                self._scope[names[node]] = node.params["value"]
            elif node in implicit:
                names[node] = names[node.args[0]]
            else:
                names[node] = f"v{index}"
                function = self._function(node, f"f{index}")
                args = ", ".join(names[arg] for arg in node.args)
                computes = node.op not in _MOVERS
                call = f"quiet().run({function}, {args})" if computes else f"{function}({args})"
                last_use.update({names[arg]: len(lines) for arg in node.args})
                # NumPy gives a scalar, not an array, where there are no axes.
                lines.append([f"v{index} = {f'asarray({call})' if _is_scalar(node) else call}"])
        returned = [names[node] for node in graph.outputs]
        for name in last_use.keys() - returned:
            if name.startswith("v"):
                lines[last_use[name]].append(f"del {name}")
        body = [line for group in lines for line in group]
        body.append(f"return ({''.join(name + ', ' for name in returned)})")
        return "\n    ".join([f"def run({parameters}):", *body])

    def _function(self, node: Node, name: str) -> str:
        """Return the name of the function that computes `node`."""
        types = [arg.type for arg in node.args]
        shapes, params = _sizes_of(node)
        if symbolic(params) or (not isinstance(node.op, p.Elementwise) and symbolic(shapes)):
            key = node.op, *types, *node.params.items()
            return self._late.setdefault(key, (name, node))[0]
        self._scope[name] = evaluator_of(node, types, node.params, self._compile)
        return name

    def bind(self, values: Values) -> Runner:
        """Return the function for these sizes."""
        if not self._late:
            return self._run
        scope = self._scope.copy()
        sizes = self._sizes(values)
        for (name, node), (shapes, params) in zip(self._late.values(), sizes, strict=True):
            types = map(Type, shapes, [arg.dtype for arg in node.args])
            named = dict(zip(node.params, params, strict=True))
            scope[name] = evaluator_of(node, types, named, self._compile)
        return FunctionType(self._run.__code__, scope)


def evaluator_of(
    node: Node, types: Iterable[Type], params: Mapping[str, Any], compile: p.BodyCompiler
) -> Callable[..., Any]:
    """Return the function that computes `node`, for these types of arguments and these params."""
    op = p.primitive_of(node)
    if op.expands:
        return _expanded(op, types, params, compile)
    if isinstance(op, p.HigherOrder):
        return op.runner(compile, **params)
    return op.evaluator(*types, **params)


def _expanded(
    op: p.Primitive, types: Iterable[Type], params: Mapping[str, Any], compile: p.BodyCompiler
) -> Callable[..., Any]:
    """Serve a graph that no pass has prepared, such as one whose value a traced function reads."""
    from gradatim.autodiff.custom import without_markers
    from gradatim.control.passes import optimise

    inputs = tuple(placeholder(array_type(x.shape, x.dtype)) for x in types)
    call = op(*inputs, **params)
    several = isinstance(call.type, TupleType)
    outputs = without_markers(p.results(call) if several else [call])
    run = compile(optimise(Graph(inputs, tuple(outputs))))
    return run if several else lambda *arrays: run(*arrays)[0]


def _is_scalar(node: Node) -> bool:
    return not node.ndim and not isinstance(node.type, TupleType)


def _sizes_of(node: Node) -> tuple[tuple[Shape, ...], tuple[Any, ...]]:
    return tuple([arg.shape for arg in node.args]), tuple(node.params.values())


def repeats_implicitly(node: Node, readers: list[Node]) -> bool:
    """Whether `node` is a broadcast that NumPy's own broadcasting makes needless."""
    return node.op is p.broadcast and all(
        isinstance(reader.op, p.Elementwise) and any(a.op is not p.broadcast for a in reader.args)
        for reader in readers
    )
