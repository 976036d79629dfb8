"""Which sizes of a function have varied, and the symbols that stand for them in one trace."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import Any

from gradatim.core.context import recorder
from gradatim.core.tensor import Tensor
from gradatim.guards.kinds import LIBRARY, USER, role_of
from gradatim.ir import Shape, Type, array_type
from gradatim.ir.size_equations import Equations
from gradatim.ir.size_guards import Coincidence, NeedsNumbers, SizeGuards
from gradatim.ir.sizes import Size, Symbol, asking_frame, guards_in_force, size_of, symbolic

#: The smallest sizes are special to broadcasting, or equal to some other size by chance.
_SIZES = range(4, 2**31)
_MOST_PLACES = 2**14
#: After this many traces with symbols that served no other size, they are tried ever less often.
_PATIENCE = 4
_MOST_RESTARTS = 6


class Variation:
    """The shapes that one function has met. It only decides what is tried, never a result."""

    def __init__(self) -> None:
        #: By the name of a place, its first shape, with `None` for each size that has varied.
        self._shapes: dict[Hashable, tuple[int | None, ...]] = {}
        self._wasted = self._waited = 0
        self._has_served = False

    def varying(self, place: Hashable, shape: Shape) -> list[bool]:
        """Note the shape at a place, and say which of its sizes have varied."""
        if len(self._shapes) > _MOST_PLACES:
            self._shapes.clear()
        known = self._shapes.setdefault(place, shape)
        if known != shape:
            pairs = zip(known, shape, strict=True)
            known = self._shapes[place] = tuple(old if old == new else None for old, new in pairs)
        return [size is None for size in known]

    def may_try(self) -> bool:
        """Count a trace, and say whether it should have symbols."""
        self._waited += 1
        return self._wasted < _PATIENCE or self._waited > 2 ** (self._wasted - _PATIENCE + 1)

    def tried(self) -> None:
        self._wasted, self._waited = self._wasted + 1, 0

    def served(self) -> None:
        """Note that a trace has served other sizes than its own."""
        self._wasted, self._has_served = 0, True

    @property
    def pays(self) -> bool:
        """Whether most new sizes need no trace."""
        return self._has_served and self._wasted < _PATIENCE


class Symbols(SizeGuards):
    """The symbols of one traced call, over all its attempts. Equal sizes share one."""

    def __init__(self, variation: Variation, enabled: bool) -> None:
        super().__init__()
        self.variation, self.enabled = variation, enabled and variation.may_try()
        self.equations = Equations(self)
        self.by_example: dict[int, Symbol] = {}
        #: Whether any size has varied, and how many calls such as `print` have been made.
        self.varied, self.outputs = False, 0
        self._restarts = 0
        self._begin()

    def _begin(self) -> None:
        self._places: Counter[Hashable] = Counter()
        #: Why this attempt must be thrown away. A handler in the function may have caught that.
        self.failure: BaseException | None = None
        #: Whether this attempt has given out a symbol.
        self.in_use = False
        #: By id, the tensors from outside that have symbolic types meanwhile.
        self.tensors: dict[int, tuple[Tensor, Type]] = {}

    def restart(self, error: BaseException) -> None:
        """Prepare for another attempt: with one symbol fewer, or else with none."""
        cause, self._restarts = self.failure or error, self._restarts + 1
        if isinstance(cause, Coincidence) and self._restarts < _MOST_RESTARTS:
            self.equations.solve(cause)
        else:
            self.enabled = False
        self._begin()

    def fail(self) -> NeedsNumbers:
        self.failure = self.failure or NeedsNumbers()
        return NeedsNumbers()

    def shape_at(self, label: str, shape: Shape) -> Shape:
        """Return the shape of the next array with this label, with symbols where it has varied."""
        kind = label, len(shape)
        self._places[kind] += 1
        varying = self.variation.varying((kind, self._places[kind]), shape)
        if True not in varying:
            return shape
        self.varied = True
        return tuple([self._size(n) if flag else n for n, flag in zip(shape, varying, strict=True)])

    def _size(self, number: int) -> Any:
        if not self.enabled or number not in _SIZES:
            return number
        if number not in self.by_example:
            if not self.by_example:
                self.variation.tried()
            symbol = self.equations.declare(f"n{len(self.by_example)}", number)
            self.by_example[number] = symbol
            # Each comparison records a guard, so the symbol stays between these bounds.
            self.at_least(size_of(symbol), 2)
            self.at_least(size_of(symbol), _SIZES.stop)
        size = self.equations.known[self.by_example[number]]
        self.in_use |= symbolic(size)
        return size

    def equal(self, size: Any, other: Any) -> bool:
        try:
            return super().equal(size, other)
        except Coincidence as coincidence:
            # Only the library's code relies on equal sizes having equal formulas.
            if _role(asking_frame()) is not LIBRARY:
                return True
            self.failure = self.failure or coincidence
            raise

    def text(self, size: Size) -> str | None:
        return str(self.pin(size)) if _role(sys._getframe(2)) is USER else None

    def disguise(self, tensor: Tensor, shape: Shape) -> None:
        """Give a tensor from outside a symbolic shape, which only this trace sees."""
        self.tensors[id(tensor)] = tensor, array_type(shape, tensor.dtype)
        kind: type = type(tensor)
        tensor.__class__ = _disguised(kind)

    def restore(self) -> None:
        for tensor, _ in self.tensors.values():
            if is_disguised(tensor):
                tensor.__class__ = type(tensor).__bases__[0]
            else:
                # Another thread has written to it.
                self.fail()
        self.tensors = {}


def _role(frame: FrameType) -> str:
    return role_of(frame.f_globals.get("__name__"))


_TYPE = vars(Tensor)["_type"]


def _type_here(tensor: Tensor) -> Any:
    symbols = guards_in_force.get()
    if isinstance(symbols, Symbols) and recorder.get() and id(tensor) in symbols.tensors:
        return symbols.tensors[id(tensor)][1]
    return _TYPE.__get__(tensor)


_TYPE_HERE = property(_type_here, _TYPE.__set__)


@functools.cache
def _disguised(kind: type) -> type:
    members = {"__slots__": (), "__module__": kind.__module__, "_type": _TYPE_HERE}
    return type(kind.__name__, (kind,), members)


def is_disguised(x: Any) -> bool:
    return vars(type(x)).get("_type") is _TYPE_HERE
