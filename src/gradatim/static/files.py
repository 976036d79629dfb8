"""Save and load programs. A file describes graphs of primitives, and holds no code."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM, without_markers
from gradatim.autodiff.spectral import SPECTRAL
from gradatim.control.failures import FAIL_IF
from gradatim.control.loops import LOOP, MAPPED_LOOP
from gradatim.control.switches import SWITCH
from gradatim.core import dtypes
from gradatim.core.context import eagerly
from gradatim.core.conversion import to_tensor
from gradatim.core.tensor import Tensor
from gradatim.ir import (
    CONSTANT,
    Array,
    DType,
    Function,
    Graph,
    Node,
    Type,
    array_type,
    constant,
    pick,
    placeholder,
    toposort,
)
from gradatim.ir.bodies import Body, body_of
from gradatim.ir.graph import BUNDLE, PICK, result_types
from gradatim.ir.limits import ArrayTooLarge, TooManyOperations, check_operations
from gradatim.ir.node import NO_PARAMS
from gradatim.ir.sizes import Size, Symbol, new_symbol, polynomial
from gradatim.primitives.linalg.roots import ROOTS
from gradatim.static import container
from gradatim.static.history import HistoryEntry, history_of, restore
from gradatim.static.program import Program, contents_of, program_guard
from gradatim.static.signatures import checked_params
from gradatim.static.spelling import is_bundle

_PRIMITIVES = p.BY_NAME | {
    op.name: op for op in (LOOP, MAPPED_LOOP, SWITCH, FAIL_IF, SPECTRAL, *ROOTS)
}
_DTYPES = {dtype.name: dtype for dtype in dtypes.SUPPORTED}


def save(program: Program, path: str | os.PathLike[str], fetch_list: Sequence[Tensor]) -> None:
    """Write `program`, its parameters' present values and `fetch_list` to one file."""
    contents = contents_of("save", program)
    recording = contents.recording
    fetches = recording.fetched("save", fetch_list)
    if recording.suppliers:
        raise ValueError("save: the program draws random numbers, which a file can't. Feed them.")
    graph, forms, writer = contents.graph(), contents.spelled().forms, _Writer()
    parameters = recording.parameters()
    nodes, at = writer.nodes(graph)
    listed = [fetch_list] if isinstance(fetch_list, Tensor) else list(fetch_list or ())
    history, unsaved = history_of(recording, listed)
    past, at_past = writer.nodes(Graph(graph.inputs, tuple(entry.node for entry in history)))
    description = {
        "feeds": [{"name": name, **writer.type(n.type)} for name, n in recording.feeds.items()],
        "parameters": [
            {"requires_grad": tensor._step is not None, **writer.array(tensor._value)}
            for tensor in parameters.values()
        ],
        "operators": writer.operators,
        "nodes": nodes,
        "updates": [[at[old], at[new]] for old, new in contents.updates()],
        "fetches": [at[forms[node]] for node in fetches],
        "history": {
            "nodes": past,
            "variables": [[e.variable, at_past[e.node], e.parents] for e in history],
            "unsaved": list(unsaved.items()),
        },
    }
    container.write(Path(path), description, bytes(writer.arrays))


def load(path: str | os.PathLike[str]) -> tuple[Program, list[Tensor]]:
    """Return the program in a file, with parameters of its own, and its fetch list."""
    version, text, arrays = container.read(Path(path))
    try:
        return _Reader(arrays, version).program(json.loads(text))
    except (ArrayTooLarge, TooManyOperations) as error:
        raise ValueError(f"load: the program in {path} is too large: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        raise ValueError(f"load: {path} doesn't describe a valid program: {e}") from None


class _Writer:
    def __init__(self) -> None:
        self.arrays = bytearray()
        self.operators: list[Any] = []
        self._numbers: dict[Function, int] = {}

    def array(self, array: Array) -> dict[str, Any]:
        offset = len(self.arrays)
        self.arrays += array.astype(array.dtype.newbyteorder("<")).tobytes()
        return {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}

    def type(self, type: Type) -> dict[str, Any]:
        return {"dtype": type.dtype.name, "shape": self.value(type.shape)}

    def value(self, value: Any) -> Any:
        if isinstance(value, Size):
            return {"terms": [[w, [s.name for s in monomial]] for monomial, w in value.terms]}
        if isinstance(value, tuple):
            return [self.value(item) for item in value]
        if isinstance(value, Body):
            return self._graph(value)
        if isinstance(value, np.dtype):
            return value.name
        return value.item() if isinstance(value, np.generic) else value

    def nodes(self, graph: Graph) -> tuple[list[Any], dict[Node, int]]:
        """Return the entries of a graph, and each node's number. The inputs come first."""
        nodes = toposort(graph.outputs, set(graph.inputs))
        at = {node: index for index, node in enumerate([*graph.inputs, *nodes])}
        return [self._node(node, [at[arg] for arg in node.args]) for node in nodes], at

    def _node(self, node: Node, args: list[int]) -> dict[str, Any]:
        if node.op is CONSTANT:
            return {"constant": self.array(node.params["value"])}
        if node.op is PICK:
            return {"result": node.params["index"], "args": args}
        if isinstance(node.op, Function):
            return {"operator": self._operator(node.op), "args": args}
        if node.op.name not in _PRIMITIVES:
            raise ValueError(f"save: a file can't hold {node.op.name}. Write it with operators.")
        params = {key: self.value(value) for key, value in node.params.items() if key != "sizes"}
        return {"primitive": node.op.name, "args": args, "params": params}

    def _operator(self, function: Function) -> int:
        if function not in self._numbers:
            results = without_markers(function.graph.outputs, [CUSTOM])
            graph = self._graph(Graph(function.graph.inputs, tuple(results)))
            self._numbers[function] = len(self.operators)
            self.operators.append({"name": function.name, **graph})
        return self._numbers[function]

    def _graph(self, graph: Graph) -> dict[str, Any]:
        nodes, at = self.nodes(graph)
        inputs = [self.type(node.type) for node in graph.inputs]
        return {"inputs": inputs, "nodes": nodes, "outputs": [at[node] for node in graph.outputs]}


def _entry(items: Sequence[Any], index: Any) -> Any:
    if type(index) is not int or not 0 <= index < len(items):
        raise ValueError(f"it refers to entry {index!r} of {len(items)}.")
    return items[index]


def _values(nodes: Sequence[Node], indices: Sequence[Any]) -> tuple[Node, ...]:
    found = tuple(_entry(nodes, index) for index in indices)
    if any(map(is_bundle, found)):
        raise ValueError("it takes several results for one value.")
    return found


def _named(table: Mapping[str, Any], name: Any, kind: str) -> Any:
    if name not in table:
        raise ValueError(f"there is no {kind} {name!r}.")
    return table[name]


class _Reader:
    """Builds each node through its type rule, so that what it returns is well typed."""

    def __init__(self, arrays: bytes, version: int) -> None:
        self._arrays = arrays
        self._version = version
        self._symbols: dict[str, Symbol] = {}
        self._operations = 0

    def program(self, description: Any) -> tuple[Program, list[Tensor]]:
        program = Program()
        contents = contents_of("load", program)
        recording = contents.recording
        for feed in description["feeds"]:
            if not isinstance(feed["name"], str) or feed["name"] in recording.feeds:
                raise ValueError(f"{feed['name']!r} can't name a feed.")
            recording.feeds[feed["name"]] = placeholder(self._feed_type(feed))
        with eagerly():
            tensors = [
                to_tensor(self._array(entry), stop_gradient=not entry["requires_grad"])
                for entry in description["parameters"]
            ]
        with program_guard(program):
            locals_ = [recording.local(tensor) for tensor in tensors]
        inputs = [*recording.feeds.values(), *recording.parameters()]
        operators = [self._operator(entry) for entry in description["operators"]]
        nodes = self._nodes(inputs, description["nodes"], operators)
        recording.values.update(dict.fromkeys(node for node in nodes if not is_bundle(node)))
        fetches = [recording.adopt(node) for node in _values(nodes, description["fetches"])]
        if "history" in description:
            past = self._nodes(inputs, description["history"]["nodes"], operators)
            numbers = range(len(locals_) + len(fetches))
            entries = [
                HistoryEntry(
                    _entry(numbers, i),
                    _values(past, [node])[0],
                    [_entry(numbers, k) for k in parents],
                )
                for i, node, parents in description["history"]["variables"]
            ]
            unsaved = {
                _entry(numbers, i): [_entry(numbers, k) for k in parents]
                for i, parents in description["history"].get("unsaved", ())
            }
            restore(contents, locals_, fetches, entries, unsaved)
        for old, new in description["updates"]:
            local, (value,) = _entry(locals_, old - len(recording.feeds)), _values(nodes, [new])
            if value.type is not local._type:
                raise ValueError(f"it writes {value.type} to a parameter of {local._type}.")
            local._value, local._step = value, None
        return program, fetches

    def _feed_type(self, feed: Any) -> Type:
        for size in feed["shape"]:
            match size:
                case {"terms": [[1, [str(name)]]]} if name not in self._symbols:
                    self._symbols[name] = new_symbol(name)
        return self._type(feed)

    def _type(self, entry: Any) -> Type:
        dtype: DType = _named(_DTYPES, entry["dtype"], "dtype")
        shape = checked_params(p.reshape, 1, {"shape": self._value(entry["shape"])})["shape"]
        return array_type(shape, dtype)

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))
        if isinstance(value, dict) and "nodes" in value:
            graph = self._graph(value)
            return body_of(graph.inputs, graph.outputs)
        if isinstance(value, dict):
            if any(type(weight) is not int for weight, _ in value["terms"]):
                raise ValueError(f"{value} is not a size.")
            return polynomial(
                (tuple(_named(self._symbols, name, "symbol") for name in names), weight)
                for weight, names in value["terms"]
            )
        return value

    def _array(self, entry: Any) -> Array:
        type = self._type(entry)
        stored = np.frombuffer(
            self._arrays, type.dtype.newbyteorder("<"), type.size, entry["offset"]
        )
        if type.dtype.kind == "b":
            stored = stored.view(np.uint8)
        return stored.astype(type.dtype).reshape(type.shape)

    def _operator(self, entry: Any) -> Function:
        graph = self._graph(entry)
        if not isinstance(entry["name"], str) or not graph.outputs:
            raise ValueError("an operator has no name or no results.")
        return Function(entry["name"], graph)

    def _graph(self, entry: Any) -> Graph:
        inputs = tuple(placeholder(self._type(type)) for type in entry["inputs"])
        return Graph(inputs, _values(self._nodes(inputs, entry["nodes"], ()), entry["outputs"]))

    def _nodes(
        self, inputs: Sequence[Node], entries: Sequence[Any], operators: Sequence[Function]
    ) -> list[Node]:
        self._operations += len(entries)
        check_operations("the file", self._operations)
        nodes = list(inputs)
        for entry in entries:
            nodes.append(self._node(entry, nodes, operators))
        return nodes

    def _node(self, entry: Any, nodes: Sequence[Node], operators: Sequence[Function]) -> Node:
        if "constant" in entry:
            return constant(self._array(entry["constant"]))
        if "result" in entry:
            (call,) = [_entry(nodes, index) for index in entry["args"]]
            if not is_bundle(call):
                raise ValueError(f"{call.op.name} doesn't have several results.")
            return pick(call, entry["result"], _entry(result_types(call), entry["result"]))
        args = _values(nodes, entry["args"])
        if "operator" in entry:
            function: Function = _entry(operators, entry["operator"])
            type = function.types[0] if len(function.types) == 1 else BUNDLE
            node = Node(function, args, NO_PARAMS, type)
            function.check(node)
            return node
        primitive: p.Primitive = _named(_PRIMITIVES, entry["primitive"], "primitive")
        params = {key: self._value(value) for key, value in entry["params"].items()}
        if "dtype" in params:
            params["dtype"] = _named(_DTYPES, params["dtype"], "dtype")
        if isinstance(primitive, p.HigherOrder):
            params["sizes"] = ()
        if primitive is SWITCH and args:
            # Native code trusts the index.
            last = p.full(args[0].type, len(params["branches"]) - 1)
            args = (p.maximum(p.minimum(args[0], last), p.full(last.type, 0)), *args[1:])
        node = primitive(*args, **checked_params(primitive, len(args), params))
        return _packed(primitive, node) if self._version == 1 and is_bundle(node) else node


def _packed(primitive: p.Primitive, call: Node) -> Node:
    """Return the one array in which version 1 held the two results of a factorisation."""
    first, second = p.results(call)
    if primitive is not p.slogdet:
        return p.concat(first, second, axis=first.ndim - 2)
    parts = [p.convert(x, dtype=first.dtype) for x in (first, second)]
    return p.concat(*[p.reshape(x, shape=(*x.shape, 1)) for x in parts], axis=first.ndim)
