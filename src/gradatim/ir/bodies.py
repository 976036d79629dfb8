"""Closed graphs that are parameters of a primitive, as the step of a loop is."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from gradatim.ir.fingerprints import graph_key
from gradatim.ir.graph import Function, Graph, toposort
from gradatim.ir.locks import Lock, cached_property
from gradatim.ir.node import Node
from gradatim.ir.size_guards import free_symbols
from gradatim.ir.sizes import Symbol


class Body(Graph):
    """A graph that reads only its own inputs. `body_of` interns them, so equal ones are one."""

    @cached_property
    def nodes(self) -> list[Node]:
        return toposort(self.outputs)

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The symbolic sizes that it needs values for."""
        sizes = [(node.shape, *node.params.values()) for node in (*self.inputs, *self.nodes)]
        return sorted(free_symbols(tuple(sizes)))

    def __repr__(self) -> str:
        names = dict.fromkeys(node.op.name for node in self.nodes if node.args)
        return f"{{{', '.join(names)}}}"


_bodies: WeakValueDictionary[Hashable, Body] = WeakValueDictionary()
_interning = Lock()


def body_of(inputs: Iterable[Node], outputs: Iterable[Node]) -> Body:
    """Return the one body with this structure. Its nodes may be those of an earlier graph."""
    body = Body(tuple(inputs), tuple(outputs))
    key = graph_key(body)
    with _interning.held:
        return _bodies.setdefault(key, body)


def bodies_in(params: Mapping[str, Any]) -> tuple[Body, ...]:
    """Return the bodies among a node's params: its `body`, or its `branches`."""
    return (params["body"],) if "body" in params else params.get("branches", ())


def with_nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield `nodes`, and those of their bodies at any depth."""
    pending, seen = [nodes], set()
    while pending:
        for node in pending.pop():
            yield node
            for body in bodies_in(node.params):
                if body not in seen:
                    seen.add(body)
                    pending.append(body.nodes)


def with_operator_bodies(outputs: Iterable[Node]) -> list[Node]:
    """Return the nodes behind `outputs`, and then those inside the operators that they call."""
    nodes = toposort(outputs)
    functions = dict.fromkeys(node.op for node in nodes if isinstance(node.op, Function))
    return nodes + toposort(y for function in functions for y in function.graph.outputs)
