"""Eager reads and writes that cost as much as the entries that they touch, and so do their VJPs.

An operator makes a whole new array, and the VJP of a slice pads to the whole shape. A loop over
the rows of a tensor would then take quadratic time. Here a write goes into the tensor's own array
if nothing else refers to that, and cotangents are added into one array in the same way.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim.core.context import grad_enabled
from gradatim.core.cotangents import Masked, Padded
from gradatim.core.dispatch import Specialization
from gradatim.core.links import Path, follow, replaced
from gradatim.core.methods import table
from gradatim.core.operator import specialize
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.ir import BOOL, Array, Type, array_type

# Subclasses of `Tensor` may compute `_value`. This is what the tensor itself holds.
_held = vars(Tensor)["_value"].__get__


def _references(x: Tensor) -> int:
    return sys.getrefcount(_held(x))


_UNSHARED = _references(wrap(np.zeros(1), array_type((1,), np.dtype(float))))


def own_array(x: Tensor) -> Array:
    """Return the array of `x`, to write to. It is first copied if anything else can see it."""
    unshared = _references(x) == _UNSHARED and type(_held(x)) is np.ndarray
    if not (unshared and x._value.flags.owndata and x._value.flags.carray):
        x._value = np.array(x._value, order="C")
    array: Array = x._value
    return array


def entries(array: Array, path: Path, copy: bool | None = None) -> Array:
    for link in path:
        array = link.of_array(array, copy)
    return array


def put(array: Array, path: Path, values: Any) -> None:
    try:
        window = entries(array, path, copy=False)
    except ValueError:
        # A reshape may be a view only because of what lies further back than `array`.
        array.reshape(-1)[entries(np.arange(array.size).reshape(array.shape), path)] = values
    else:
        window[...] = values


def read(x: Tensor, path: Path, copy: bool = False) -> Tensor:
    """Return the entries of the eager tensor `x` at the end of `path`."""
    array = entries(x._value, path)
    return as_read(array.copy() if copy else array, x, path)


def as_read(array: Array, x: Tensor, path: Path) -> Tensor:
    """Do `read`, given those entries."""
    result = wrap(array, array_type(array.shape, array.dtype))
    if x._step and grad_enabled.get():
        result._step = Step(ReadRule(x._type, path), (x._step,), None, result._type)
    return result


def step_of_write(x: Tensor, path: Path, value: Tensor, adds: bool = False) -> Step | None:
    """Return the history of `x` once `value`, which has the window's type, is written or added."""
    if not (x._step or value._step):
        return None
    return Step(_Write(x._type, path, value._type, adds), (x._step, value._step), None, x._type)


class Scattered:
    """A sum of cotangents for windows of one tensor. Only one pass holds it, so it may change."""

    def __init__(self, type: Type, parts: list[tuple[Path, Tensor | Masked]]) -> None:
        self._type = type
        #: Not yet added to `_total`, and how many entries they have.
        self._parts = parts
        self._pending = sum(_values(part).size for _, part in parts)
        #: It has real zeros where `_mask` is false. No mask stands for one that is all true.
        self._total: Tensor | None = None
        self._mask: Tensor | None = None

    def plus(self, other: Scattered | Tensor | Masked) -> Scattered:
        if not isinstance(other, Scattered):
            other = Scattered(self._type, [((), other)])
        elif other._total is not None:
            if self._total is None:
                return other.plus(self)
            other = Scattered(self._type, [((), other.gathered())])
        self._parts += other._parts
        self._pending += other._pending
        if self._pending > self._type.size:
            self._settle()
        return self

    def gathered(self) -> Tensor | Masked:
        """Return it as an ordinary cotangent."""
        return _masked(self._settle(), self._mask)

    def within(self, type: Type, path: Path) -> Scattered:
        """Return it as a cotangent for the tensor from which `path` leads to this one's."""
        parts = self._parts if self._total is None else [((), self.gathered())]
        return Scattered(type, [(path + rest, part) for rest, part in parts])

    def window(self, path: Path) -> Tensor | Masked:
        values = read(self._settle(), path, copy=True)
        return _masked(values, None if self._mask is None else read(self._mask, path, copy=True))

    def clear(self, path: Path, type: Type) -> None:
        """Make a window, which has this type, a symbolic zero."""
        total = self._settle()
        if total._step and grad_enabled.get():
            total._step = step_of_write(total, path, wrap(None, type))
        put(own_array(total), path, 0)
        if self._mask is None:
            self._mask = _filled(self._type, True)
        put(own_array(self._mask), path, False)

    def _settle(self) -> Tensor:
        for path, part in self._parts:
            values, mask = part if isinstance(part, Masked) else (part, None)
            if mask is not None and type(part) is not Padded:
                values = table.where(mask, values, 0)
            if self._total is None and not path:
                self._total, self._mask = values._alias(), None if mask is None else mask._alias()
                continue
            if self._total is None:
                self._total = wrap(np.zeros(self._type.shape, self._type.dtype), self._type)
                self._mask = _filled(self._type, False)
            if grad_enabled.get():
                self._total._step = step_of_write(self._total, path, values, adds=True)
            _add(self._total, path, values._value)
            if self._mask is not None:
                _add(self._mask, path, True if mask is None else mask._value)
        self._parts, self._pending = [], 0
        assert self._total is not None
        return self._total


def _values(cotangent: Tensor | Masked) -> Tensor:
    return cotangent.value if isinstance(cotangent, Masked) else cotangent


def _masked(values: Tensor, mask: Tensor | None) -> Tensor | Masked:
    return values if mask is None or mask._value.all() else Padded(values, mask)


def _filled(like: Type, value: bool) -> Tensor:
    return wrap(np.full(like.shape, value), array_type(like.shape, BOOL))


@np.errstate(all="ignore")
def _add(x: Tensor, path: Path, values: Any) -> None:
    array = own_array(x)
    put(array, path, entries(array, path) + values)


class WindowRule(Rule):
    """A backward step that takes a `Scattered` cotangent as it is."""

    consumable = False

    def __init__(self, type: Type, path: Path) -> None:
        self._type, self._path = type, path

    def as_operator(self) -> Specialization:
        """Return the forward step as a graph."""
        raise NotImplementedError


def takes_scattered(step: Step) -> bool:
    """Whether nothing at `step` needs to see its whole cotangent."""
    return isinstance(step.rule, WindowRule) and not (step.notes and step.notes.hooks)


class ReadRule(WindowRule):
    name = "getitem"

    def of(self, x: Tensor) -> Tensor:
        """Return the same window of another tensor."""
        return read(x, self._path)

    def as_operator(self) -> Specialization:
        return specialize(self.name, lambda x: [follow(x, self._path)], [self._type])

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        if type(cotangent) is Scattered:
            return (cotangent.within(self._type, self._path),)
        return (Scattered(self._type, [(self._path, cotangent)]),)


class _Write(WindowRule):
    name = "setitem"

    def __init__(self, type: Type, path: Path, window: Type, adds: bool) -> None:
        super().__init__(type, path)
        self._window, self._adds = window, adds

    def as_operator(self) -> Specialization:
        def body(x: Tensor, value: Tensor) -> list[Tensor]:
            return [replaced(x, self._path, value + follow(x, self._path) if self._adds else value)]

        return specialize(self.name, body, [self._type, self._window])

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        if type(cotangent) is not Scattered:
            cotangent = Scattered(self._type, [((), cotangent)])
        for_value = cotangent.window(self._path) if wanted[1] else None
        if wanted[0] and not self._adds:
            cotangent.clear(self._path, self._window)
        return cotangent, for_value
