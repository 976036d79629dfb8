"""The user's line that each node came from: a side table, kept only while a profile is made.

Nodes don't hold lines, since equal ones are shared. A pass says which node it is working on, and
what it makes meanwhile takes that node's line.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from gradatim.ir.node import Node, next_serial

R = TypeVar("R")

#: By a node's serial.
lines: ContextVar[dict[int, str] | None] = ContextVar("lines", default=None)


def at_line(line: str | None, work: Callable[..., R], *args: Any) -> R:
    """Return `work(*args)`. The nodes that it makes come from `line`, unless they have one."""
    first = next_serial()
    try:
        return work(*args)
    finally:
        _note(first, line)


def on_behalf_of(node: Node, work: Callable[..., R], *args: Any) -> R:
    """Return `work(*args)`. The nodes that it makes come from the line of `node`."""
    table = lines.get()
    return work(*args) if table is None else at_line(table.get(node.serial), work, *args)


def attributed(nodes: Iterable[Node]) -> Iterable[Node]:
    """Return `nodes`, for a loop whose body works on behalf of each in turn."""
    table = lines.get()
    return nodes if table is None else _attributing(nodes, table)


def _attributing(nodes: Iterable[Node], table: dict[int, str]) -> Iterator[Node]:
    for node in nodes:
        first = next_serial()
        yield node
        _note(first, table.get(node.serial))


def _note(first: int, line: str | None) -> None:
    table = lines.get()
    if line and table is not None:
        for serial in range(first, next_serial()):
            table.setdefault(serial, line)
