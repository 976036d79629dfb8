"""What a backend makes of a graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.backends.numpy import PythonCode, Runner, to_python
from gradatim.ir import Array, Graph, Program
from gradatim.ir.size_guards import Values


class Resident(NamedTuple):
    """How to run on an engine with a device, and leave the values there."""

    #: Gives a value that never changes as one on the device.
    hold: Callable[[Any], Any]
    #: Like `run`, but it doesn't wait, and its results stay on the device. Both take held values.
    start: Callable[..., Sequence[Any]]


class Compiled(NamedTuple):
    #: Its results share no memory with its arguments, which may be the user's own arrays.
    run: Runner
    #: Lines that say how it runs.
    report: Sequence[str]
    resident: Resident | None = None


class NumpyProgram:
    """A graph on NumPy, whose results are arrays of their own."""

    def __init__(self, graph: Graph, *report: str, compile: p.BodyCompiler = to_python) -> None:
        self.graph, self.compile = graph, compile
        self.report = report
        self._code = PythonCode(graph, compile)

    def bind(self, values: Values) -> Runner:
        run = self._code.bind(values)

        def run_and_copy(*arrays: Array) -> list[Array]:
            given, results = set(map(id, arrays)), run(*arrays)
            return [np.array(x) if x.base is not None or id(x) in given else x for x in results]

        return run_and_copy

    def __str__(self) -> str:
        return str(Program(self.graph))


def on_numpy(graph: Graph, compile: p.BodyCompiler = to_python) -> Runner:
    """Return a runner on NumPy whose results are arrays of their own."""
    return NumpyProgram(graph, compile=compile).bind({})
