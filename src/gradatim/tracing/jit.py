"""`gd.jit`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from gradatim.backends.choice import compiler_for
from gradatim.core import dtypes
from gradatim.core.context import grad_enabled, recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.dispatch import remember, watching
from gradatim.core.interrupts import keeping_modes
from gradatim.core.tensor import Tensor
from gradatim.ir import Program
from gradatim.ir.locks import Lock
from gradatim.tracing.call import TracedCall, state_of
from gradatim.tracing.draws import DrawsNumbers
from gradatim.tracing.effects import ARRAYS, SCALARS
from gradatim.tracing.refusals import Refusal
from gradatim.tracing.trees import PLAIN_LEAVES, Structure, flatten

_TRACES_BEFORE_WARNING = 8
_MOST_SIGNATURES = 64
_MOST_VERSIONS = 4


class _Static:
    """An argument named in `static_argnums`: one leaf, whatever is inside."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _is_foreign_array(leaf: Any) -> bool:
    """Whether it is another library's array, which would otherwise be taken for a constant."""
    return hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, Tensor | np.ndarray)


def _constant_key(value: Any) -> Any:
    if type(value) is _Static:
        leaves, structure = flatten(value.value)
        return structure, *map(_constant_key, leaves)
    return type(value), repr(value) if isinstance(value, SCALARS) else value


def _signature(leaves: Sequence[Any], structure: Hashable) -> tuple[Hashable, ...]:
    key: list[Any] = [structure, grad_enabled.get(), dtypes.get_default_dtype()]
    first: dict[int, int] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            key.append((state_of(leaf), first.setdefault(id(leaf), position)))
        elif isinstance(leaf, ARRAYS):
            key.append((leaf.dtype, leaf.shape))
        else:
            key.append(type(leaf) if isinstance(leaf, SCALARS) else _constant_key(leaf))
    return tuple(key)


class CompiledFunction:
    """A function that is traced and compiled for each kind of call. `gd.jit` makes one."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: str,
        device: Any,
        static_argnums: int | Sequence[int],
        strict: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"jit: expected a function, got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._compile = compiler_for(backend, device, strict)
        self._strict = strict
        self._options = (backend, device, static_argnums, strict)
        self._static = (
            (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
        )
        self._static_names = _parameter_names(function, self._static)
        self._versions: dict[Hashable, list[TracedCall]] = {}
        self._causes: Counter[str] = Counter()
        self._tracing = Lock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _BoundCompiledFunction(self, instance)

    def __reduce__(self) -> Any:
        """Copy and pickle without the traces, and by name where this decorates a definition."""
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
            is self
        ):
            return name
        return CompiledFunction, (self._function, *self._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.get() is not None or watching.get() is not None:
            # An outer trace takes it in whole, and anomalies are found operator by operator.
            return self._uncompiled(args, kwargs)
        try:
            call, leaves = self._version(args, kwargs)
        except Refusal as problem:
            if self._strict:
                raise
            warnings.warn(f"{problem} It runs without compiling.", stacklevel=2)
        else:
            return call.run(leaves)
        return self._uncompiled(args, kwargs)

    def _uncompiled(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if current := recorder.get():
            current.uses(self._function)
        leaves, structure = self._flatten(args, kwargs)
        if not any(isinstance(leaf, ARRAYS) for leaf in leaves):
            return self._function(*args, **kwargs)
        tensors = [as_tensor(leaf) if isinstance(leaf, ARRAYS) else leaf for leaf in leaves]
        return self._apply(structure, tensors)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """Return the final program for a call with these arguments, without running it."""
        return Program(self._version(args, kwargs)[0].executable.graph)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Say which mode each derivative takes, what runs natively, and what doesn't and why."""
        try:
            executable = self._version(args, kwargs)[0].executable
        except Refusal as problem:
            return f"{problem} It runs without compiling."
        return "\n".join([*executable.notes, *executable.compiled.report])

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
        if self._static:
            static = {
                index % len(args) for index in self._static if -len(args) <= index < len(args)
            }
            args = [_Static(arg) if index in static else arg for index, arg in enumerate(args)]
            kwargs = {k: _Static(v) if k in self._static_names else v for k, v in kwargs.items()}
        leaves, structure = flatten((args, kwargs))
        if not PLAIN_LEAVES.issuperset(map(type, leaves)):
            leaves = [np.asarray(leaf) if _is_foreign_array(leaf) else leaf for leaf in leaves]
        return leaves, structure

    def _apply(self, structure: Structure, leaves: Sequence[Any]) -> Any:
        call: Any = structure.unflatten(x.value if type(x) is _Static else x for x in leaves)
        return self._function(*call[0], **call[1])

    def _version(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[TracedCall, Sequence[Any]]:
        # Most calls nest nothing, and are spared building and hashing a structure.
        if not kwargs and not self._static and PLAIN_LEAVES.issuperset(map(type, args)):
            leaves, structure = args, None
        else:
            leaves, structure = self._flatten(args, kwargs)
        key = _signature(leaves, structure)
        try:
            versions = self._versions.get(key, ())
        except TypeError as error:
            raise TypeError(
                f"{self._name}: an argument that is static, or is no tensor, array or float, must "
                f"be hashable ({error}). Put arrays in lists, tuples, dicts or dataclasses."
            ) from None
        cause = None
        for version in versions:
            change = version.changed(leaves)
            if change is None:
                break
            cause = cause or change
        else:
            with self._tracing.held:
                structure = self._flatten(args, kwargs)[1]
                self._count_trace(cause or self._difference(key, structure))
                version = self._trace(leaves, structure)
                self._versions.pop(key, None)
                kept = [version, *versions][:_MOST_VERSIONS]
                remember(self._versions, key, kept, _MOST_SIGNATURES)
        if version.may_refuse:
            version.check(leaves)
        return version, leaves

    def _trace(self, leaves: Sequence[Any], structure: Structure) -> TracedCall:
        roots = [self._function, *[x.value if type(x) is _Static else x for x in leaves]]
        roots = [root for root in roots if not isinstance(root, ARRAYS)]
        apply = functools.partial(self._apply, structure)
        trace = functools.partial(
            keeping_modes, TracedCall, self._name, apply, leaves, roots, self._compile
        )
        # A draw that isn't repeated only made some state, such as a layer on its first use.
        with contextlib.suppress(DrawsNumbers):
            return trace()
        return trace()

    def _difference(self, key: tuple[Hashable, ...], structure: Structure) -> str:
        """Say how a call differs from the last one that was traced."""
        last: Any = next(reversed(self._versions), None)
        if last is None or last[0] != key[0] or len(last) != len(key):
            return "the structure of its arguments"
        for path, old, new in zip(structure.paths(), last[3:], key[3:], strict=True):
            if old != new:
                where = "".join(f"[{part!r}]" for part in path[2:])
                constant = isinstance(new, tuple) and isinstance(new[0], type | Structure)
                return (
                    f"the {'value' if constant else 'shape or dtype'} of argument {path[1]}{where}"
                )
        return "grad mode or the default dtype"

    def _count_trace(self, cause: str) -> None:
        self._causes[cause] += 1
        if self._causes.total() == _TRACES_BEFORE_WARNING:
            warnings.warn(
                f"{self._name} has been traced {_TRACES_BEFORE_WARNING} times, which is slow. What "
                f"keeps changing is {self._causes.most_common(1)[0][0]}. Pass changing numbers as "
                "floats or arrays, and keep shapes fixed.",
                stacklevel=4,
            )


class _BoundCompiledFunction:
    """A compiled method of one object."""

    def __init__(self, function: CompiledFunction, instance: object) -> None:
        self.__self__ = instance
        self._call = functools.partial(function, instance)
        self.program = functools.partial(function.program, instance)
        self.explain = functools.partial(function.explain, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _parameter_names(function: Callable[..., Any], positions: Sequence[int]) -> set[str]:
    if not all(isinstance(position, int) for position in positions):
        raise TypeError(f"jit: static_argnums must hold integers, got {positions}.")
    names = list(inspect.signature(function).parameters) if positions else []
    return {names[position] for position in positions if 0 <= position < len(names)}


@overload
def jit(
    fn: Callable[..., Any],
    backend: str = ...,
    device: Any = ...,
    static_argnums: int | Sequence[int] = ...,
    strict: bool = ...,
) -> CompiledFunction: ...


@overload
def jit(
    fn: None = ...,
    backend: str = ...,
    device: Any = ...,
    static_argnums: int | Sequence[int] = ...,
    strict: bool = ...,
) -> Callable[[Callable[..., Any]], CompiledFunction]: ...


def jit(
    fn: Callable[..., Any] | None = None,
    backend: str = "native",
    device: Any = None,
    static_argnums: int | Sequence[int] = (),
    strict: bool = False,
) -> Any:
    """Return `fn`, compiled. It may take gradients and step an optimiser.

    `backend` is "native" or "numpy", or "jax" or "torch", which run on that library's `device`.
    The arguments at `static_argnums` are constants. With `strict`, work on rows that can't run in
    native code raises, with the reason.
    """
    if fn is None:
        return lambda function: CompiledFunction(function, backend, device, static_argnums, strict)
    return CompiledFunction(fn, backend, device, static_argnums, strict)
