"""A recorded graph as a compiled function, found again by its structure."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import gradatim as gd
from gradatim.backends.choice import compiler_for
from gradatim.backends.engine import DeviceArray
from gradatim.backends.torch import engine_on
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.ir.size_guards import NeedsNumbers
from gradatim.torch.calls import Fallback, Gradient
from gradatim.torch.graph import Node, Structure, Type
from gradatim.torch.runs import current
from gradatim.torch.sizes import Sizes
from gradatim.torch.snapshots import CPU
from gradatim.torch.translation import as_type, gradients, new_input, tracing, translated
from gradatim.tracing.executable import Executable

#: After this many new programs in a row, only one that has been met `_PROOF` times is compiled.
_PATIENCE = 16
_PROOF = 3


class NotFinite(Fallback):
    """A result is not finite. That depends on the data, so `strict` lets it pass."""


class Task(NamedTuple):
    """To compute `outputs`, and then the gradients that `request` asks of the nodes in `args`."""

    structure: Structure
    outputs: Sequence[Node]
    request: Gradient | None = None
    args: Sequence[Node] = ()


class CompiledTask:
    def __init__(self, task: Task, backend: str, device: Any, sizes: Sizes) -> None:
        self.sizes = sizes
        self._copies = backend != "native"
        self._engine = engine_on(device) if backend == "torch" else None
        inputs = task.structure.inputs
        self._tensors = [place for place, node in enumerate(inputs) if node.type.device]
        self._numbers = [place for place, node in enumerate(inputs) if not node.type.device]
        trace, placeholders, results = sizes.trace(functools.partial(_traced, task))
        compile = compiler_for(backend, str(device), strict=False)
        self._executable = Executable(trace, placeholders, results, [], compile)
        modes = [note.partition(": ")[2] or note for note in self._executable.notes]
        lines = Counter([*modes, *self._executable.compiled.report])
        self.report = [line + f" ({n} times)" * (n > 1) for line, n in lines.items()]

    def run(self, inputs: Sequence[Any], carriers: Sequence[Array]) -> list[Any]:
        """Return the results, which are dense and share no memory."""
        values = [inputs[place].snapshot.content() for place in self._tensors]
        values += np.array([inputs[place].value for place in self._numbers], float), *carriers
        if engine := self._engine:
            values = [x if type(x) is np.ndarray else DeviceArray(engine, x) for x in values]
            found = [result.array for result in self._executable.start(values)]
            finite = torch.cat([x.reshape(-1) for x in found]).isfinite().all()
            results = [x.clone(memory_format=torch.contiguous_format) for x in found]
        else:
            arrays = self._executable.run(values)
            finite = np.isfinite(np.concatenate(arrays, axis=None)).all()
            arrays = [np.array(x, order="C") for x in arrays] if self._copies else arrays
            results = list(map(torch.from_numpy, arrays))
        if not finite:
            # Forward and reverse mode spread an infinity differently, so PyTorch must decide.
            raise NotFinite("a result is not finite")
        return results


def _traced(task: Task, sizes: list[Any], carriers: list[Any]) -> tuple[Any, ...]:
    """Return a trace of the task with these sizes, its inputs, and its results."""
    structure, outputs, request, args = task
    nodes, remaining = structure.nodes, iter(sizes)
    makers = [node for node in nodes if type(node.call) is not int]
    sizes_at = {node: list(itertools.islice(remaining, len(node.call.sizes))) for node in makers}
    requests = [(node.call, node.args) for node in nodes if type(node.call) is Gradient]
    requests += [(request, args)] if request else []
    variables = {node for call, operands in requests for node in call.split(operands)[2]}
    picks = {(node.args[0], node.call): node for node in nodes if type(node.call) is int}

    def shape_of(node: Node) -> list[Any]:
        symbols = iter(sizes_at[node])
        return [next(symbols) if n > 1 else n for n in node.type.shape]

    def own(x: Tensor, node: Node) -> Tensor:
        # An operator may return its argument, which is not the same variable.
        return gd.positive(x) if node in variables else x

    def apply(node: Node, operands: list[Tensor]) -> Any:
        if type(node.call) is Gradient:
            result: Any = gradients(node.call, operands)
        else:
            result = translated(node.call, operands, sizes_at[node])
        if node.type:
            return own(result, node)
        return [
            own(as_type(x, pick.type), pick) if (pick := picks.get((node, index))) else None
            for index, x in enumerate(result)
        ]

    with tracing() as trace:
        tensors = [node for node in structure.inputs if node.type.device]
        numbers = [node for node in structure.inputs if not node.type.device]
        inputs = [new_input(trace, shape_of(node), node.type.dtype) for node in tensors]
        vector = new_input(trace, [len(numbers)], float)
        placeholders = [x._value for x in (*inputs, vector)]
        given = {node: as_type(x, node.type) for node, x in zip(tensors, inputs, strict=True)}
        given |= {node: vector[index] for index, node in enumerate(numbers)}
        values = structure.evaluate(given.__getitem__, apply)
        results = [values[node] for node in outputs]
        results += gradients(request, [values[arg] for arg in args]) if request else []
    return trace, placeholders + carriers, results


class _Family:
    """The programs for structures that differ only in their sizes."""

    def __init__(self, *pattern: Any) -> None:
        self._programs: deque[CompiledTask] = deque(maxlen=32)
        self._history: deque[list[int]] = deque(maxlen=32)
        self._sightings: Counter[tuple[int, ...]] = Counter()
        self._failure = ""

    def find(self, task: Task, backend: str, device: Any) -> tuple[CompiledTask, Sequence[Array]]:
        sizes, ledger = task.structure.sizes(), current()
        for program in self._programs:
            if (carriers := program.sizes.carriers(sizes)) is not None:
                return program, carriers
        if self._failure:
            raise Fallback(self._failure)
        if ledger.misses >= _PATIENCE and not ledger.strict:
            if len(self._sightings) > 1024:
                self._sightings.clear()
            self._sightings[tuple(sizes)] += 1
            if self._sightings[tuple(sizes)] < _PROOF:
                raise Fallback("the program keeps changing, so compiling it would not pay")
        # `computed` takes a quarter off for each run, this one included.
        ledger.misses += 1.25
        self._history.append(sizes)
        # JAX and PyTorch's CUDA graphs are compiled for each size in any case.
        general = len(self._history) > 1 and backend in ("native", "numpy")
        for history in [list(self._history)] * general + [[sizes]]:
            try:
                program = CompiledTask(task, backend, device, Sizes(history))
            except (Exception, NeedsNumbers) as error:
                failure = f"compiling failed ({error})"
                continue
            self._programs.appendleft(program)
            return program, program.sizes.carriers(sizes) or ()
        self._failure = failure
        raise Fallback(failure)


_family = functools.lru_cache(maxsize=256)(_Family)


@functools.lru_cache(maxsize=256)
def _found(*key: Any) -> list[tuple[CompiledTask, Sequence[Array]]]:
    return []


def computed(task: Task, what: str) -> list[Any]:
    """Return the results of `task`, and count it in the report as `what`."""
    structure, ledger = task.structure, current()
    roots = (*task.args, *task.outputs)
    rest = (task.request, ledger.backend, *[structure.places[node] for node in roots])
    known = _found(structure.key, *rest)
    if not known:
        device = roots[0].type.device
        backend = ledger.backend or ("native" if device == CPU else "torch")
        known.append(_family(structure.pattern(), *rest).find(task, backend, device))
    ledger.misses = max(0, ledger.misses - 0.25)
    program, carriers = known[0]
    results = program.run(structure.inputs, carriers)
    ledger.count_compiled(what, program.report)
    return results


def in_layout(value: Any, type: Type) -> Any:
    """Return a result with the strides that PyTorch would have given it."""
    return value if value.stride() == type.stride else type.empty().copy_(value)
