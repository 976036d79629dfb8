"""A recorded graph as a compiled function, found again by its structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import gradatim as gd
from gradatim.backends.choice import compiler_for
from gradatim.backends.engine import DeviceArray
from gradatim.core.tensor import Tensor
from gradatim.torch.calls import Gradient, Refusal
from gradatim.torch.graph import Node, Structure
from gradatim.torch.runs import current
from gradatim.torch.snapshots import CPU
from gradatim.torch.translation import as_type, gradients, new_input, tracing, translated
from gradatim.tracing.executable import Executable

_MOST_PROGRAMS = 256
#: After this many new structures in a row, only one that has been met `_PROOF` times is compiled.
_PATIENCE = 16
_PROOF = 3


class Program:
    """Computes `outputs`, and then the gradients that `request` asks of the nodes in `args`."""

    def __init__(
        self,
        structure: Structure,
        outputs: Sequence[Node],
        request: Gradient | None,
        args: Sequence[Node],
        backend: str | None,
    ) -> None:
        device = [*args, *outputs][0].type.device
        backend = backend or ("native" if device == CPU else "torch")
        compile = compiler_for(backend, str(device), strict=False)
        #: Whether the results are dense, and share no memory.
        self.owns_results = backend == "native"
        self._engine = None
        if backend == "torch":
            from gradatim.backends.torch import engine_on

            self._engine = engine_on(device)
        inputs = structure.inputs
        self._tensors = [place for place, node in enumerate(inputs) if node.type.device]
        self._numbers = [place for place, node in enumerate(inputs) if not node.type.device]
        with tracing() as trace:
            given = {}
            for place in self._tensors:
                node = inputs[place]
                given[node] = new_input(trace, node.type.shape, node.type.dtype)
            numbers = new_input(trace, [len(self._numbers)], float)
            placeholders = [x._value for x in (*given.values(), numbers)]
            given = {node: as_type(x, node.type) for node, x in given.items()}
            given |= {inputs[place]: numbers[index] for index, place in enumerate(self._numbers)}
            results = _traced(structure, given, outputs, request, args)
        self._executable = Executable(trace, placeholders, results, [], compile)
        modes = [note.partition(": ")[2] or note for note in self._executable.notes]
        self.report = [*dict.fromkeys(modes), *self._executable.compiled.report]

    def __call__(self, inputs: Sequence[Node]) -> list[Any]:
        values = [inputs[place].snapshot.content() for place in self._tensors]  # type: ignore[union-attr]
        values.append(np.array([inputs[place].value for place in self._numbers], float))
        if engine := self._engine:
            values = [x if type(x) is np.ndarray else DeviceArray(engine, x) for x in values]
            results = [result.array for result in self._executable.start(values)]
            finite = torch.cat([x.reshape(-1) for x in results]).isfinite().all()
        else:
            arrays = self._executable.run(values)
            finite = np.isfinite(np.concatenate(arrays, axis=None)).all()
            results = [torch.from_numpy(x if self.owns_results else np.array(x)) for x in arrays]
        if not finite:
            # Forward and reverse mode spread an infinity differently, and PyTorch's way counts.
            raise NotFinite("a result is not finite")
        return results


class NotFinite(Refusal):
    """Not a fault of the program's, so `strict` lets it pass."""


def _traced(
    structure: Structure,
    given: dict[Node, Tensor],
    outputs: Sequence[Node],
    request: Gradient | None,
    args: Sequence[Node],
) -> list[Tensor]:
    requests = [(n.call, n.args) for n in structure.nodes if type(n.call) is Gradient]
    if request:
        requests.append((request, args))
    variables = {node for call, operands in requests for node in call.split(operands)[2]}
    picks = {(n.args[0], n.call): n for n in structure.nodes if type(n.call) is int}

    def own(x: Tensor, node: Node) -> Tensor:
        # An operator may return its argument, which is not the same variable.
        return gd.positive(x) if node in variables else x

    def apply(node: Node, operands: list[Tensor]) -> Any:
        run = gradients if type(node.call) is Gradient else translated
        result = run(node.call, operands)
        if node.type:
            return own(result, node)  # type: ignore[arg-type]
        return [
            own(as_type(x, pick.type), pick) if (pick := picks.get((node, index))) else None
            for index, x in enumerate(result)
        ]

    values = structure.evaluate(given.__getitem__, apply)
    results = [values[node] for node in outputs]
    return results + gradients(request, [values[arg] for arg in args]) if request else results


_programs: dict[Any, Program | Refusal] = {}
_sightings: Counter[int] = Counter()


def program_for(
    structure: Structure,
    outputs: Sequence[Node],
    request: Gradient | None = None,
    args: Sequence[Node] = (),
) -> Program:
    run, places = current(), structure.places
    key = (structure.key, request, run.backend, *[places[node] for node in (*args, *outputs)])
    program = _programs.pop(key, None)
    if program is None:
        if run.misses >= _PATIENCE and not run.strict:
            if len(_sightings) > 2**14:
                _sightings.clear()
            _sightings[hash(key)] += 1
            if _sightings[hash(key)] < _PROOF:
                raise Refusal("the program keeps changing, so compiling it would not pay")
        run.misses += 1
        try:
            program = Program(structure, outputs, request, args, run.backend)
        except Exception as error:
            program = Refusal(f"compiling failed ({error})")
        if len(_programs) >= _MOST_PROGRAMS:
            del _programs[next(iter(_programs))]
    elif run.misses:
        run.misses -= 0.25
    _programs[key] = program
    if isinstance(program, Refusal):
        raise Refusal(*program.args)
    return program
