"""Declare an operator by its decomposition."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.context import Setting, enable_grad, grad_enabled, is_library_file, recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.dispatch import Specialization, apply, apply_to_one
from gradatim.core.floats import TracedFloat
from gradatim.core.foreign import check_keywords
from gradatim.core.recorder import Recorder
from gradatim.core.signatures import Signatures
from gradatim.core.tensor import Tensor, wrap
from gradatim.core.varying import VaryingSizes
from gradatim.ir import Array, Graph, Node, Type, array_type, constant, placeholder

P = ParamSpec("P")
R = TypeVar("R")


class _Decomposition(Recorder):
    """Records an operator's body as primitives. It keeps no tape."""

    has_lines = False

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        #: What the body has computed with, though simplification may have dropped it since.
        self.used: set[Node] = set()

    def __str__(self) -> str:
        return f"the operator {self.name}"

    def refusal(self, what: str, remedy: str) -> TypeError:
        return TypeError(
            f"{self.name}: an operator's body is recorded once, so it can't {what}. {remedy}"
        )

    def local(self, tensor: Tensor) -> Tensor:
        if tensor._home is not self:
            raise self.refusal(
                f"read a tensor ({tensor._type}) from outside", "Pass it as an argument."
            )
        return tensor

    def adopt(self, node: Node) -> Tensor:
        return wrap(node, node.type, None, self)

    def array(self, array: Array) -> Tensor:
        return self.adopt(constant(array, dtypes.as_dtype(array.dtype)))

    def supplied(self, supply: Callable[[], Array], type: Type) -> Tensor:
        raise self.refusal("draw random numbers", "Pass them as an argument.")

    def call(self, function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
        nodes = [self.local(arg)._value for arg in args]
        results = function.graph.apply(nodes)
        if grad_enabled.get():
            self.used.update(itertools.compress(nodes, function.uses))
        return [self.adopt(n if grad_enabled.get() else p.stop_gradient(n)) for n in results]

    def require_tape(self, action: str) -> None:
        raise self.refusal(action, "Use detach(), or a plain function.")

    def rewritten(self, tensor: Tensor, node: Node) -> Node:
        raise self.refusal("write to a tensor under no_grad", "Write a detached value.")

    def bind(self, step: object, node: Node) -> None:
        raise self.refusal("take gradients", "Use a plain function, under gd.jit if need be.")


def emit(primitive: p.Primitive, *args: Tensor, **params: Any) -> Tensor:
    """Apply a primitive, in the body of an operator."""
    current = recorder.get()
    assert isinstance(current, _Decomposition)
    nodes = [current.local(arg)._value for arg in args]
    result = primitive(*nodes, **params)
    if primitive.differentiable and result.type.inexact:
        current.used.update(nodes)
    return current.adopt(result)


def emit_all(primitive: p.MultipleResults, *args: Tensor, **params: Any) -> list[Tensor]:
    """Do `emit` for a primitive that has several results."""
    call = emit(primitive, *args, **params)
    return [wrap(node, node.type, None, call._home) for node in p.results(call._value)]


def specialize(
    name: str, body: Callable[..., Sequence[Tensor]], types: Sequence[Type]
) -> Specialization:
    """Record `body`, a function from tensors of these types to a sequence of tensors."""
    decomposition = _Decomposition(name)
    inputs = tuple(placeholder(type) for type in types)
    operands = [decomposition.adopt(node) for node in inputs]
    # The record serves every later call, whatever grad mode the first one is in.
    with Setting(recorder, decomposition), enable_grad():
        results = body(*operands)
        if any(operand._value is not node for operand, node in zip(operands, inputs, strict=True)):
            raise decomposition.refusal("write to an operand", "Return the new value.")
        outputs = tuple(decomposition.local(as_tensor(result))._value for result in results)
    return Specialization(name, Graph(inputs, outputs), decomposition.used)


def types_of(operands: Iterable[Tensor], sizes: Mapping[int, int]) -> list[Type]:
    """Return the types of `operands`, with `sizes` in place of some numbers."""
    types = [operand._type for operand in operands]
    if not sizes:
        return types
    return [array_type(tuple(sizes.get(n, n) for n in type.shape), type.dtype) for type in types]


class Entry(NamedTuple):
    function: Specialization
    #: Puts the results in the form that the body gave them. `None` for a single tensor.
    pack: Callable[[list[Tensor]], Any] | None


_PLAIN = frozenset((int, str, type(None), type(...)))
_OPERANDS = (Tensor, np.ndarray)
_INEXACT = (float, complex, np.inexact)


def _signature(values: Iterable[Any], key: list[Any], operands: list[Tensor]) -> None:
    """Add to `key` all that a decomposition may depend on, and collect the operands."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            operands.append(value)
            key.append(value._type)
        elif kind in _PLAIN:
            key.append(value)
        elif kind is tuple or kind is list:
            key.append((kind, len(value)))
            _signature(value, key, operands)
        elif kind is slice:
            start, stop, step = value.start, value.stop, value.step
            if type(start) in _PLAIN and type(stop) in _PLAIN and type(step) in _PLAIN:
                key.append((kind, start, stop, step))
            else:
                key.append((kind,))
                _signature((start, stop, step), key, operands)
        elif isinstance(value, _OPERANDS):
            operands.append(value if isinstance(value, Tensor) else as_tensor(value))
            key.append((kind, operands[-1]._type) if kind is TracedFloat else operands[-1]._type)
        elif _is_named_tuple(value):
            key.append((kind,))
            _signature(value, key, operands)
        else:
            # The text tells 0.0 from -0.0, and finds NaN again.
            key.append((kind, repr(value) if isinstance(value, _INEXACT) else value))


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def _substitute(value: Any, operands: Iterator[Tensor], sizes: Mapping[int, int]) -> Any:
    if type(value) is int:
        return sizes.get(value, value)
    if isinstance(value, _OPERANDS):
        operand = next(operands)
        if type(value) is TracedFloat:
            operand.__class__ = TracedFloat
        return operand
    if type(value) in (tuple, list):
        return type(value)(_substitute(item, operands, sizes) for item in value)
    if _is_named_tuple(value):
        return value._make(_substitute(item, operands, sizes) for item in value)
    if type(value) is slice:
        return slice(*_substitute((value.start, value.stop, value.step), operands, sizes))
    return value


class Records(Protocol):
    """Keeps the records of an operator whose body may read more than its arguments."""

    def find(self, body: Any, signature: Sequence[Any], record: Callable[[], Entry]) -> Entry: ...


def operator(body: Callable[P, R], records: Records | None = None) -> Callable[P, R]:
    """Declare an operator by a function that computes it from other operators.

    Tensors and arrays among the arguments, alone or in lists and tuples, are its operands.
    The other arguments must be hashable: the body is recorded once for each set of them, and
    for each set of shapes and dtypes. Every derivative is generated.
    """
    name = body.__name__.lstrip("_")
    entries, varying = Signatures[Entry](), VaryingSizes()
    built_in = is_library_file(getattr(getattr(body, "__code__", None), "co_filename", ""))
    takes_axes = built_in and not {"axis", "dim"}.isdisjoint(body.__code__.co_varnames)

    def record(
        args: Any, kwargs: dict[str, Any], operands: list[Tensor], sizes: Mapping[int, int]
    ) -> Entry:
        if kwargs and not body.__code__.co_flags & inspect.CO_VARKEYWORDS:
            check_keywords(name, kwargs, inspect.signature(body).parameters)
        pack = None

        def flat(*inputs: Tensor) -> Sequence[Tensor]:
            nonlocal pack
            positional, named = _substitute((args, tuple(kwargs.values())), iter(inputs), sizes)
            result: Any = body(*positional, **dict(zip(kwargs, named, strict=True)))
            if not isinstance(result, list | tuple):
                return [result]
            pack = getattr(type(result), "_make", type(result))
            return result

        function = specialize(name, flat, types_of(operands, sizes))
        function.takes_axes = takes_axes
        function.may_have_kinks |= not built_in
        return Entry(function, pack)

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        operands: list[Tensor] = []
        key: list[Any] = [dtypes.get_default_dtype()]
        _signature(args, key, operands)
        if kwargs:
            key.append((dict, *kwargs))
            _signature(kwargs.values(), key, operands)
        signature = tuple(key)
        try:
            entry = entries.get(signature)
        except TypeError as error:
            raise TypeError(
                f"{name}: each argument must be a tensor, an array or hashable ({error})."
            ) from None
        if entry is None:
            work = functools.partial(record, args, kwargs, operands)
            if records:
                entry = records.find(body, signature, lambda: work({}))
            else:
                entry = Entry(*varying.find(signature, work))
                entries.keep(signature, entry, entry.function)
        function, pack = entry
        if pack:
            return pack(apply(function, operands))
        if len(operands) == 1:
            return apply_to_one(function, operands[0])
        return apply(function, operands)[0]

    return call
