"""Run programs: compile what the fetches and updates need, for any sizes of the feeds."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gradatim.autodiff.sizing import Sizing
from gradatim.backends.choice import compiler_for
from gradatim.core.context import recorder
from gradatim.core.dispatch import remember
from gradatim.core.interrupts import completely
from gradatim.core.subclasses import check_plain
from gradatim.core.tensor import Tensor
from gradatim.core.views import set_value
from gradatim.ir import INPUT, Array, Node, toposort
from gradatim.ir.sizes import Size, Symbol, substitute, symbols
from gradatim.static.contents import Contents
from gradatim.static.program import Program, contents_of
from gradatim.static.recording import ProgramTrace
from gradatim.static.sizing import settled
from gradatim.static.tangents import without_tangents
from gradatim.tracing.plans import Plan
from gradatim.tracing.sized_plans import Versions


class _Record(NamedTuple):
    """What some fetches and updates need of a program."""

    outputs: Sequence[Node]
    runnable: Sequence[Node]
    inputs: Sequence[Node]
    #: The transformed program that it was made from, if any.
    transformed: object
    versions: Versions


class Executor:
    """Runs programs on one of the backends of `gd.jit`, and keeps what it has compiled."""

    def __init__(self, backend: str = "native") -> None:
        self._compile = compiler_for(backend, None, False)
        self._binds_sizes = backend in ("native", "numpy")
        self._records: WeakKeyDictionary[Contents, dict[Any, _Record]] = WeakKeyDictionary()

    def run(
        self,
        program: Program,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Tensor] | Tensor | None = None,
    ) -> list[Array]:
        """Return the values of `fetch_list`, and apply the program's updates to its parameters."""
        contents = contents_of("run", program)
        recording = contents.recording
        traced = not isinstance(recorder.get(), ProgramTrace | None)
        if traced and (recording.captures or recording.suppliers):
            raise RuntimeError(
                "run: inside a compiled or transformed function, a program's results would be "
                "taken for constants. Run it outside, and pass them as arguments."
            )
        fetches = recording.fetched("run", fetch_list)
        values, sizes = _read_feeds(recording.feeds, {} if feed is None else feed)
        updates = recording.updates()
        outputs = (*fetches, *[new for _, _, new in updates])
        records = self._records.setdefault(contents, {})
        key = (outputs, *sizes)
        record = records.get(key)
        if record is None or record.transformed is not contents.spelling.transformed:
            record = remember(records, key, _record(contents, outputs))
        # The first sizes are planned as numbers, since they may well be the only ones.
        general = self._binds_sizes and bool(record.versions)
        planner = functools.partial(self._plan, record, recording.feeds, values)
        plan, carriers = record.versions.find(sizes, planner, general)

        values.update((node, tensor._value) for node, tensor in recording.parameters().items())
        used = set(plan.used([*record.inputs, *[None] * len(carriers)]))
        for name, node in recording.feeds.items():
            if node not in values and node in used:
                raise _missing(name, node)
        values.update(
            (node, supply(substitute(node.shape, sizes)))
            for node, supply in recording.suppliers.items()
            if node in used
        )
        results = plan.compiled.run(*plan.used([*map(values.get, record.inputs), *carriers]))
        completely(_write, [parameter for parameter, _, _ in updates], results[len(fetches) :])
        return [np.array(value) for value in results[: len(fetches)]]

    def _plan(
        self,
        record: _Record,
        feeds: Mapping[str, Node],
        fed: Mapping[Node, Array],
        known: Mapping[Symbol, Any],
        carriers: Sequence[Node],
    ) -> Plan:
        sizes, unknown = settled([*record.outputs, *record.runnable], known)
        for name, node in feeds.items():
            if not unknown.isdisjoint(symbols(node.shape)):
                raise _missing(name, node)
        if unknown:
            raise ValueError("run: the program uses a size of another program's feed.")
        sizing = Sizing(sizes)
        try:
            inputs = sizing.inputs(record.inputs)
            # The recorded operators are checked even where a transform has simplified them away.
            sizing(record.outputs)
            sized = sizing(record.runnable)
        except ValueError as error:
            shapes = ", ".join(f"{name} {fed[n].shape}" for name, n in feeds.items() if n in fed)
            raise ValueError(
                f"run: the shapes of the feeds, {shapes}, don't fit the program: {error}"
            ) from None
        return Plan(without_tangents(sized), inputs, self._compile, carriers=carriers)


def _record(contents: Contents, outputs: Sequence[Node]) -> _Record:
    spelling = contents.spelled() if contents.spelling.transformed else contents.spelling
    runnable = spelling.runnable(outputs)
    inputs = [node for node in toposort(runnable) if node.op is INPUT]
    return _Record(outputs, runnable, inputs, spelling.transformed, Versions())


def _write(parameters: Sequence[Tensor], values: Sequence[Array]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        set_value(parameter, value)


def _missing(name: str, node: Node) -> ValueError:
    return ValueError(f"run: the feed {name!r} ({node.type}) is missing, and this run needs it.")


def _read_feeds(
    feeds: Mapping[str, Node], given: Mapping[str, Any]
) -> tuple[dict[Node, Array], dict[Symbol, int]]:
    """Return the array for each input that is fed, and the sizes that the arrays settle."""
    if not isinstance(given, Mapping):
        raise TypeError(f"run: feed must map names to arrays, got {type(given).__name__}.")
    for name in given:
        if name not in feeds:
            raise ValueError(f"run: the program has no feed {name!r}. It has {list(feeds)}.")
    values = {
        node: _as_array(name, given[name], node) for name, node in feeds.items() if name in given
    }
    sizes: dict[Symbol, int] = {}
    for name, node in feeds.items():
        if node not in values:
            continue
        shape = values[node].shape
        for declared, size in zip(node.shape, shape, strict=False):
            if isinstance(declared, Size) and (symbol := declared.lone_symbol()):
                sizes.setdefault(symbol, size)
        unknown = set(symbols(node.shape)) - sizes.keys()
        if unknown and len(shape) == node.ndim:
            raise _missing(*next((k, n) for k, n in feeds.items() if unknown & {*symbols(n.shape)}))
        if len(shape) != node.ndim or substitute(node.shape, sizes) != shape:
            known = "".join(f", with {s.name} = {n}" for s, n in sizes.items() if len(values) > 1)
            raise ValueError(
                f"run: the feed {name!r} has the shape {shape}, but is declared {node.type}{known}."
            )
    return values, sizes


def _as_array(name: str, value: Any, node: Node) -> Array:
    if isinstance(value, Tensor) and value._home is not None:
        raise TypeError(f"run: the feed {name!r} is traced, and has no value. Feed an array.")
    check_plain(value)
    try:
        array = np.asarray(value._value if isinstance(value, Tensor) else value)
    except ValueError as error:
        raise ValueError(f"run: the feed {name!r} is not an array: {error}") from None
    if array.dtype == node.dtype:
        return array
    if not np.can_cast(array.dtype, node.dtype, "same_kind"):
        raise TypeError(f"run: the feed {name!r} is {array.dtype}, but is declared {node.type}.")
    converted = array.astype(node.dtype)
    if not node.type.inexact and not np.array_equal(converted, array):
        raise ValueError(f"run: the feed {name!r} has values that don't fit in {node.dtype}.")
    return converted
