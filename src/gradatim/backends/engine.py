"""Run a graph on another array library, through each primitive's spelling."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from gradatim import primitives as p
from gradatim.backends.compiled import Compiled, Resident, on_numpy
from gradatim.backends.turns import cut_in_turns, in_turn
from gradatim.compiler.rewrite.indices import IndexChecks, harmless_indices
from gradatim.ir import CONSTANT, Array, Graph, Node, toposort
from gradatim.primitives.linalg.base import OnMatrices

#: From the engine's arrays to the engine's arrays.
OnDevice: TypeAlias = Callable[..., Sequence[Any]]


class Lacking(AttributeError):
    """An engine has no such function. The argument says what is missing."""


class Namespace:
    """The `xp` of a spelling: `functions`, then whatever `module` has, if there is one."""

    def __init__(self, module: Any = None, /, **functions: Any) -> None:
        self._module = module
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name, None)
        if found is None:
            raise Lacking(name)
        vars(self)[name] = found
        return found


def lacks(engine: str, gaps: Mapping[Node, object], remedy: str) -> NotImplementedError:
    """Return the error for the nodes that `engine` can't compute, each with what is missing."""
    parts: dict[str, str] = {}
    for node, missing in gaps.items():
        name = node.op.name.removesuffix("_p")
        detail = "" if str(missing) == name else f" ({missing})"
        parts.setdefault(name, f"the operator {name} for {(node.args or [node])[0].type}{detail}")
    return NotImplementedError(f"{engine} lacks {', and '.join(parts.values())}. {remedy}")


def ascending(window: p.Window) -> tuple[p.Window, list[int]]:
    """Return the same entries as a window with positive steps, and the axes to flip after it."""
    spans = tuple((a + (n - 1) * s if s < 0 else a, n, abs(s)) for a, n, s in window)
    return spans, [axis for axis, (_, _, step) in enumerate(window) if step < 0]


class DeviceArray:
    """An immutable value on an engine's device. It is copied to the host once, when first read."""

    __slots__ = ("_host", "array", "engine")

    def __init__(self, engine: Engine, array: Any, host: Array | None = None) -> None:
        self.engine = engine
        self.array = array
        self._host = host

    def fetch(self) -> Array:
        if self._host is None:
            self._host = self.engine.get(self.array)
        return self._host


def _fetched(value: Array | DeviceArray) -> Array:
    return value.fetch() if isinstance(value, DeviceArray) else value


def _on_finite_matrices(xp: Any, rule: Callable[..., Any], a: Any, *others: Any) -> Any:
    """Give NaN for a matrix that isn't finite, on which a solver may raise or never end."""
    spoiled = xp.sum(~xp.isfinite(a), axis=(-2, -1)) > 0
    result = rule(xp.where(spoiled[..., None, None], 0, a), *others)
    return xp.where(spoiled[(..., *[None] * (result.ndim - spoiled.ndim))], math.nan, result)


class Engine:
    """An array library on one of its devices."""

    name: str
    device: Any
    xp: Namespace
    #: By a primitive's name, what takes the place of its spelling here.
    rules: Mapping[str, Callable[..., Any]]

    def put(self, array: Array) -> Any:
        """Return a copy of `array` on the device."""
        raise NotImplementedError

    def get(self, array: Any) -> Array:
        """Return the value of one of the engine's arrays, which nothing will write to."""
        raise NotImplementedError

    def prepared(self, evaluate: OnDevice, graph: Graph) -> OnDevice:
        """Return `evaluate` as it should run here. Later calls must leave its results alone."""
        raise NotImplementedError

    def hold(self, value: Array | DeviceArray) -> DeviceArray:
        """Return an immutable value as one that lies on this device."""
        if isinstance(value, DeviceArray) and value.engine is self:
            return value
        array = _fetched(value)
        return DeviceArray(self, self.put(array), array)

    def apply(self, node: Node, args: Sequence[Any]) -> Any:
        """Compute one node."""
        xp = self.xp
        if node.type.size == 0:
            # Some of PyTorch's kernels refuse an empty array.
            return xp.zeros(node.shape, dtype=node.dtype)
        rule = self.rules.get(node.op.name) or partial(p.primitive_of(node).spelled, xp)
        if isinstance(node.op, OnMatrices):
            rule = partial(_on_finite_matrices, xp, rule)
        try:
            return xp.astype(rule(*args, **node.params), node.dtype)
        except (Lacking, NotImplementedError) as missing:
            remedy = "Compile this function with backend='native'."
            raise lacks(f"The {self.name} backend", {node: missing}, remedy) from None

    def compile(self, graph: Graph) -> Compiled:
        """Compile `graph`. What calls back into Python, as an exchange does, cuts it in parts."""
        nodes = toposort(graph.outputs)
        calls = {node for node in nodes if any(map(callable, node.params.values()))}
        report = [f"{self.name}: {sum(bool(n.args) for n in nodes)} operations on {self.device}"]
        start: Callable[..., Any]
        if calls:
            parts = [
                (self._on_host(part) if on_host else self._on_device(part), reads, makes)
                for on_host, reads, makes, part in cut_in_turns(graph, nodes, calls)
            ]
            start = in_turn(graph, parts)
            report.append(f"{len(calls)} calls of Python run on the host")
        else:
            start = self._on_device(graph)

        def run(*values: Array | DeviceArray) -> list[Array]:
            return list(map(_fetched, start(*values)))

        return Compiled(run, report, Resident(self.hold, start))

    def _on_host(self, graph: Graph) -> Callable[..., Any]:
        run = on_numpy(graph)
        return lambda *values: list(map(self.hold, run(*map(_fetched, values))))

    def _on_device(self, graph: Graph) -> Callable[..., Any]:
        checks = IndexChecks(graph)
        graph = Graph(graph.inputs, tuple(harmless_indices(checks.graph.outputs)))
        function = self.prepared(self._evaluator(graph), graph)

        def start(*values: Any) -> list[DeviceArray]:
            arrays = function(
                *[self.hold(x).array if type(x) is DeviceArray else self.put(x) for x in values]
            )
            results = [DeviceArray(self, array) for array in arrays]
            return checks.passed(values, results, _fetched) if checks.any else results

        return start

    def _evaluator(self, graph: Graph) -> OnDevice:
        nodes = toposort(graph.outputs, set(graph.inputs))
        constants = {n: self.put(n.params["value"]) for n in nodes if n.op is CONSTANT}
        work = [node for node in nodes if node.op is not CONSTANT]
        last_readers = {arg: node for node in work for arg in node.args}
        finished: dict[Node, list[Node]] = {node: [] for node in work}
        for value in last_readers.keys() - graph.outputs:
            finished[last_readers[value]].append(value)

        def evaluate(*arrays: Any) -> list[Any]:
            values = constants | dict(zip(graph.inputs, arrays, strict=True))
            for node, dead in finished.items():
                values[node] = self.apply(node, [values[arg] for arg in node.args])
                for value in dead:
                    del values[value]
            return [values[node] for node in graph.outputs]

        return evaluate
