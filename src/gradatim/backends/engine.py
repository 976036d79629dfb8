"""Run a graph on another array library, through each primitive's spelling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.backends.chaining import chained
from gradatim.backends.compiled import Compiled, Resident, on_numpy
from gradatim.backends.corrections import complex_pow, correction_for, on_finite_matrices
from gradatim.backends.hosted import SINGLE, on_the_host, with_packed_inputs
from gradatim.backends.small_matrices import unrolled
from gradatim.compiler.rewrite.indices import IndexChecks, harmless_indices
from gradatim.compiler.schedule.segments import Segment, cut_in_segments
from gradatim.control.passes import optimise
from gradatim.ir import CONSTANT, Array, Graph, Node, TupleType, toposort
from gradatim.ir.graph import PICK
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
    """An immutable value for an engine. It is copied at most once, to the side that lacks it."""

    __slots__ = ("_array", "_host", "engine")

    def __init__(self, engine: Engine, array: Any = None, host: Array | None = None) -> None:
        self.engine = engine
        self._array = array
        self._host = host

    @property
    def array(self) -> Any:
        if self._array is None:
            self._array = self.engine.put(self.fetch())
        return self._array

    def fetch(self) -> Array:
        if self._host is None:
            self._host = self.engine.get(self._array)
        return self._host


def _fetched(value: Array | DeviceArray) -> Array:
    return value.fetch() if isinstance(value, DeviceArray) else value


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
        """Return an immutable value as one that goes to this device when it is needed there."""
        if isinstance(value, DeviceArray) and value.engine is self:
            return value
        return DeviceArray(self, host=_fetched(value))

    def lowers(self, node: Node) -> bool:
        """Whether `apply` takes this loop or branch. Otherwise the host runs its bodies in turn."""
        return False

    def apply(self, node: Node, args: Sequence[Any]) -> Any:
        """Compute one node."""
        xp = self.xp
        if node.op is PICK:
            return args[0][node.params["index"]]
        if node.type.size == 0:
            # Some of PyTorch's kernels refuse an empty array.
            return xp.zeros(node.shape, dtype=node.dtype)
        if node.dtype.kind == "c" and node.op in (p.pow_, p.power_term):
            xp = Namespace(xp, pow=partial(complex_pow, xp))
        spelling = correction_for(node) or p.primitive_of(node).spelled
        rule = self.rules.get(node.op.name) or partial(spelling, xp)
        if isinstance(node.op, OnMatrices):
            rule = partial(on_finite_matrices, xp, rule)
        try:
            result = rule(*args, **node.params)
            if isinstance(node.type, TupleType):
                return [xp.astype(x, t.dtype) for x, t in zip(result, node.type.parts, strict=True)]
            return xp.astype(result, node.dtype)
        except (Lacking, NotImplementedError) as missing:
            remedy = "Compile this function with backend='native'."
            raise lacks(f"The {self.name} backend", {node: missing}, remedy) from None

    def compile(self, graph: Graph) -> Compiled:
        """Compile `graph`. What runs on the host, as an exchange does, cuts it in parts."""
        graph = Graph(graph.inputs, tuple(unrolled(optimise(graph).outputs)))
        nodes = toposort(graph.outputs)
        hosted = on_the_host(nodes, self.lowers)
        report = [f"{self.name}: {sum(bool(n.args) for n in nodes)} operations on {self.device}"]
        start: Callable[..., Any]
        if hosted:
            parts = [
                (self._on_host(x.graph) if x.on_host else self._fed(x, hosted), x.reads, x.makes)
                for x in cut_in_segments(graph, nodes, hosted)
            ]
            start = chained(graph, parts)
            report += [
                f"{n} {what} run on the host" for what, n in Counter(hosted.values()).items()
            ]
        else:
            start = self._on_device(graph)

        def run(*values: Array | DeviceArray) -> list[Array]:
            return list(map(_fetched, start(*values)))

        return Compiled(run, report, Resident(self.hold, start))

    def _on_host(self, graph: Graph) -> Callable[..., Any]:
        run = on_numpy(graph, lambda body: self.compile(body).run)
        return lambda *values: list(map(self.hold, run(*map(_fetched, values))))

    def _fed(self, part: Segment, hosted: Container[Node]) -> Callable[..., Any]:
        """Compile a part so that the host's scalars, two for each parameter, cross in one copy."""
        scalars = [n in hosted and n.type.size == 1 and n.dtype == SINGLE for n in part.reads]
        packed = [position for position, is_scalar in enumerate(scalars) if is_scalar]
        if len(packed) < 2:
            return self._on_device(part.graph)
        start = self._on_device(with_packed_inputs(part.graph, packed))
        return lambda *values: start(
            *[value for value, is_scalar in zip(values, scalars, strict=True) if not is_scalar],
            np.array([values[position].fetch().item() for position in packed], SINGLE),
        )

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
