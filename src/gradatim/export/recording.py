"""Record a function as a graph of primitives, for any number of rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim.autodiff.custom import without_markers
from gradatim.autodiff.planner import lower
from gradatim.autodiff.sizing import Sizing
from gradatim.core.conversion import as_tensor, make_leaf
from gradatim.core.floats import TracedFloat
from gradatim.core.tensor import Tensor
from gradatim.guards.entry import enter
from gradatim.guards.watcher import Watcher
from gradatim.ir import INPUT, Node, constant, rebuild, toposort
from gradatim.ir.sizes import Symbol, UnknownEquality, UnknownSize, symbols
from gradatim.static.program import Program, contents_of, data, program_guard
from gradatim.static.recording import ProgramTrace
from gradatim.static.tangents import expand, without_tangents
from gradatim.tracing.trees import flatten

_NUMBERS = (Tensor, np.ndarray, np.floating, float)


class NamedGraph(NamedTuple):
    """A graph's inputs and outputs, by name. All else that it reads is constant."""

    inputs: dict[str, Node]
    outputs: dict[str, Node]
    #: The outputs as they were recorded, before any simplification.
    written: list[Node]


def record(fn: Callable[..., Any], args: Sequence[Any], fixed: Collection[int]) -> NamedGraph:
    """Record `fn`. Axis 0 of each array has any size, but in the arguments at `fixed`."""
    try:
        return _record(fn, args, fixed, tied=False)
    except (ValueError, AssertionError, UnknownEquality):
        # It may insist that arguments have the same rows, as the examples do.
        return _record(fn, args, fixed, tied=True)


def _record(
    fn: Callable[..., Any], args: Sequence[Any], fixed: Collection[int], tied: bool
) -> NamedGraph:
    """If `tied`, examples with as many rows share a size, and a lone row among more broadcasts."""
    leaves, structure = flatten(tuple(args))
    paths = structure.paths()
    program, watcher = Program(), Watcher()
    watcher.reads.locate_call(fn, leaves, range(len(leaves)))
    names = _parameter_names(fn, len(args))
    recording = contents_of("to_onnx", program).recording
    feeds = recording.feeds
    examples = {i: as_tensor(x) for i, x in enumerate(leaves) if isinstance(x, _NUMBERS)}
    wanted = {i for i, example in examples.items() if example.requires_grad}
    sizes: dict[Symbol, int] = {}
    shared = {1: 1} if tied and any(x.ndim and len(x) > 1 for x in examples.values()) else {}
    with program_guard(program):
        for index, example in examples.items():
            position, *inner = paths[index]
            shape: list[int | None] = list(example.shape)
            free = example.ndim > 0 and position not in fixed
            if free:
                shape[0] = shared.get(len(example))
            variable = data(_new_name([names[position], *inner], feeds), shape, example.dtype)
            if free and tied:
                shared[len(example)] = variable.shape[0]
            sizes.update((symbol, len(example)) for symbol in symbols(variable.shape))
            if index in wanted:
                make_leaf(variable)
            if not isinstance(leaves[index], Tensor | np.ndarray | np.floating):
                variable.__class__ = TracedFloat
            leaves[index] = variable
        call: Any = structure.unflatten(leaves)
        results = _named_results(watcher.run(lambda: enter(fn, call, {})), feeds)
    if watcher.draws:
        raise _draws()
    # The sizes were symbols, so nothing has yet checked that the examples fit together.
    Sizing(sizes)(list(results.values()))
    written = list(results.values())
    return NamedGraph(feeds, dict(zip(results, _closed(recording, written), strict=True)), written)


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
    except (TypeError, ValueError):
        return [f"input_{position}" for position in range(count)]
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names + [f"input_{position}" for position in range(len(names), count)]


def _new_name(parts: Sequence[Any], taken: Container[str]) -> str:
    name = "_".join(map(str, parts)).encode(errors="replace").decode().replace("\0", "?")
    while not name or name in taken:
        name += "_"
    return name


def _named_results(returned: Any, inputs: Collection[str]) -> dict[str, Node]:
    leaves, structure = flatten(returned)
    if not leaves:
        raise ValueError("to_onnx: the function returns nothing. Return what the model computes.")
    results: dict[str, Node] = {}
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        parts = path if path and isinstance(path[0], str) else ("output", *path)
        name = _new_name(parts, {*inputs, *results})
        if not isinstance(leaf, (*_NUMBERS, int, np.generic)):
            raise TypeError(f"to_onnx: the result {name} is no tensor, but {type(leaf).__name__}.")
        results[name] = as_tensor(leaf)._local()._value
    return results


def _closed(recording: ProgramTrace, outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` in primitives, with the present values of the tensors that they reach."""
    if recording.updates():
        raise ValueError(
            "to_onnx: the function writes to a tensor from outside, and a model has no state. "
            "Export it without its optimiser's step, and call eval() on its modules."
        )
    try:
        lowered, _ = lower(without_tangents(outputs))
    except UnknownSize:
        # The planner had to know a size. Reverse mode never does.
        lowered = without_markers(expand(outputs))
    if any(node.op is INPUT and node in recording.suppliers for node in toposort(lowered)):
        raise _draws()
    values = {node: constant(tensor._value) for node, tensor in recording.parameters().items()}
    return rebuild(lowered, known=values)


def _draws() -> ValueError:
    return ValueError(
        "to_onnx: the function draws random numbers, which a model can't repeat. Pass them as "
        "arguments, and call eval() on its modules."
    )
