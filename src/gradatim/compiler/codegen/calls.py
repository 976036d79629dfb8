"""A compiled program as data: steps, each a few lists of kernel calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gradatim.compiler.codegen.builder import Builder
from gradatim.compiler.codegen.layout import Buffer, Place
from gradatim.ir import Node


class Kernel(Protocol):
    """A hashable description of a function. Equal ones share their machine code."""

    def __hash__(self) -> int: ...

    def emit(self, f: Builder) -> None: ...


class Call(NamedTuple):
    kernel: Kernel
    #: Numbers, the addresses at which places start, and steps for it to run.
    args: Sequence[int | Place | Block]
    #: The nodes whose work it does, to which a profile charges its time.
    nodes: Sequence[Node] = ()

    def buffers(self) -> Iterator[Buffer]:
        return (arg.buffer for arg in self.args if isinstance(arg, Place))

    def blocks(self) -> list[Block]:
        return [arg for arg in self.args if isinstance(arg, Block)]


@dataclass
class KernelStep:
    """Work on `rows` rows, in tiles, grouped in `chunks` that threads take one at a time.

    The chunks depend on the sizes alone, so the bits of a sum don't depend on the threads. Any
    number here may be a formula.
    """

    rows: int
    tile: int
    chunks: int
    body: list[Call] = field(default_factory=list)
    #: Runs in place of `body` for a last tile that isn't full.
    ragged: list[Call] | None = None
    #: Run before and after each chunk. They get its index as their `first` row.
    begin: list[Call] = field(default_factory=list)
    end: list[Call] = field(default_factory=list)

    def calls(self) -> list[Call]:
        return [*self.begin, *(self.ragged or self.body), *self.end]


@dataclass
class Block:
    """The body of a loop or of a branch. Its places are in arrays of its own."""

    #: Runs once, before the first run of `steps`, and what it writes stays.
    prologue: list[KernelStep]
    steps: list[KernelStep]
    #: In the arena of its surroundings. Its size is set when the block's buffers are allocated.
    arena: Buffer
