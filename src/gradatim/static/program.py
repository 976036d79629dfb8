"""Programs, and how operations come to be in one."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gradatim import ir
from gradatim.core import dtypes
from gradatim.core.context import Setting, recorder
from gradatim.core.tensor import Tensor
from gradatim.ir import Graph, Node, array_type, placeholder
from gradatim.ir.sizes import Size, new_symbol, size_of, symbols
from gradatim.static.contents import Contents

_guarded: ContextVar[Contents | None] = ContextVar("guarded", default=None)


class Program(ir.Program):
    """Operations that are recorded under `program_guard`, and run by an `Executor`."""

    def __init__(self) -> None:
        self._contents = Contents()

    def parameters(self) -> list[Tensor]:
        """Return the eager tensors that the program reads or updates, as it first met them."""
        return list(self._contents.recording.parameters().values())

    def clone(self) -> Program:
        """Return a copy that is extended and transformed apart from this one.

        The variables made so far are valid in both, and the parameters are shared.
        """
        other = Program()
        other._contents = Contents(self._contents.recording.clone(), self._contents.spelling)
        return other

    def _graph(self) -> Graph:
        return self._contents.graph()

    def _input_names(self) -> Mapping[Node, str]:
        return self._contents.input_names()

    def _closing_lines(self, names: Mapping[Node, str]) -> list[str]:
        return [f"{names[old]} <- {names[new]}" for old, new in self._contents.updates()]


def contents_of(caller: str, program: Any) -> Contents:
    """Return what `program`, an argument of `caller`, holds. This is the library's one way in."""
    if not isinstance(program, Program):
        raise TypeError(f"{caller}: expected a gd.static.Program, got {type(program).__name__}.")
    return program._contents


@contextmanager
def program_guard(program: Program) -> Iterator[Program]:
    """Return a context in which operators are appended to `program`, and not run."""
    contents = contents_of("program_guard", program)
    with Setting(_guarded, contents), Setting(recorder, contents.recording):
        yield program


def guarded(caller: str) -> Contents:
    """Return the contents of the program that is being recorded."""
    contents = _guarded.get()
    if contents is None or recorder.get() is not contents.recording:
        raise RuntimeError(
            f"{caller}: no program is being recorded. Call it inside "
            "`with gd.static.program_guard(program):`."
        )
    return contents


def data(name: str, shape: Sequence[int | None], dtype: Any = None) -> Tensor:
    """Declare an input that each run feeds by `name`. A size of `None` is taken from the feed."""
    contents = guarded("data")
    recording = contents.recording
    if not isinstance(name, str) or not name:
        raise TypeError(f"data: the name must be a string that isn't empty, got {name!r}.")
    if name in recording.feeds:
        raise ValueError(f"data: the program has a feed named {name!r} already.")
    known = {symbol for node in recording.feeds.values() for symbol in symbols(node.shape)}
    sizes = []
    for size in shape:
        if size is None:
            symbol = new_symbol(f"n{len(known)}")
            known.add(symbol)
            sizes.append(size_of(symbol))
        elif isinstance(size, Size) and known.issuperset(symbols(size)):
            sizes.append(size)
        elif hasattr(size, "__index__") and not isinstance(size, Size) and size >= 0:
            sizes.append(operator.index(size))
        else:
            raise ValueError(
                f"data: each size of {name!r} must be None, an integer that is at least 0, or a "
                f"size of an earlier feed, got {size!r}."
            )
    node = placeholder(array_type(tuple(sizes), dtypes.float_or_default(dtype)))
    recording.feeds[name] = node
    contents.declared[node] = recording.adopt(node)
    return contents.declared[node]
