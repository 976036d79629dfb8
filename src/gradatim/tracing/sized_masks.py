"""Fold the masks that depend on symbolic sizes alone, as the planner folds constant ones."""

from __future__ import annotations

import functools
import math

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.masks import Mask, without_repeats
from gradatim.backends.numpy import PythonCode
from gradatim.backends.specialising import sizes_in
from gradatim.compiler.rewrite.constants import COMPUTED
from gradatim.ir import BOOL, Array, Graph, Node, constant, toposort
from gradatim.ir.node import LARGEST_INTERNED_CONSTANT
from gradatim.ir.size_guards import SizeGuards, free_symbols
from gradatim.ir.sizes import derived, size_of, symbolic


class _Entries:
    """Works out a mask for each set of sizes, once for its guard and for its constant."""

    def __init__(self, mask: Node, guards: SizeGuards) -> None:
        self._code = PythonCode(Graph((), (mask,)))
        self._symbols = sorted(free_symbols(sizes_in(toposort([mask]))))
        self._last: tuple[tuple[int, ...], Array] | None = None
        self.sizes = tuple(map(size_of, self._symbols))
        self.example = self(*guards.value(self.sizes))
        #: Its axes that don't repeat.
        self.shape = tuple(
            1 if n == 1 else size for n, size in zip(self.example.shape, mask.shape, strict=True)
        )
        self._varies = symbolic(self.shape)

    def __call__(self, *sizes: int) -> Array:
        last = self._last
        if last is None or last[0] != sizes:
            (value,) = self._code.bind(dict(zip(self._symbols, sizes, strict=True)))()
            last = self._last = sizes, without_repeats(value)
        return last[1]

    def is_alike(self, *sizes: int) -> bool:
        """Whether it folds as it does for the example."""
        try:
            value = self(*sizes)
        except (ArithmeticError, IndexError, ValueError):
            return False
        if not self._varies:
            return np.array_equal(value, self.example)
        return [n == 1 for n in value.shape] == [n == 1 for n in self.example.shape]


class SizedMasks:
    def __init__(self, guards: SizeGuards) -> None:
        self._guards = guards
        self._known: dict[Node, _Entries] = {}

    def __call__(self, mask: Node) -> Mask:
        """Return what `masks.folded` does, for a mask that reads no input."""
        small = p.unbroadcast(mask)
        if (entries := self._known.get(small)) is None:
            entries = self._known[small] = _Entries(small, self._guards)
            self._guards.pin(derived(entries.is_alike, *entries.sizes))
        if not symbolic(entries.shape):
            value = entries.example
            return None if value.all() else p.broadcast(constant(value), shape=mask.shape)
        # Each large constant is a node of its own, and the planner's work depends on that.
        is_large = math.prod(entries.shape) > LARGEST_INTERNED_CONSTANT
        function = functools.partial(entries) if is_large else entries
        node = COMPUTED(function=function, sizes=entries.sizes, shape=entries.shape, dtype=BOOL)
        self._known[node] = entries
        return p.broadcast(node, shape=mask.shape)
