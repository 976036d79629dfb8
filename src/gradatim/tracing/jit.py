"""`gd.jit`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from gradatim.backends.choice import compiler_for
from gradatim.core import dtypes
from gradatim.core.context import grad_enabled, recorder, warn_user
from gradatim.core.dispatch import remember, watching
from gradatim.core.interrupts import keeping_modes
from gradatim.core.recorder import Stateful
from gradatim.core.subclasses import check_elementwise, check_plain
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import accumulating
from gradatim.guards.kinds import is_value
from gradatim.guards.symbols import Symbols, Variation
from gradatim.guards.watcher import current_watcher
from gradatim.ir import Program
from gradatim.ir.locks import Lock
from gradatim.tracing.arguments import ARRAYS, SCALARS
from gradatim.tracing.call import Obstacle, TracedCall, history_of, state_of
from gradatim.tracing.plans import Plans
from gradatim.tracing.profile import profile
from gradatim.tracing.refusals import Aliased, Refusal
from gradatim.tracing.sizes import attempts
from gradatim.tracing.trees import PLAIN_LEAVES, Structure, flatten
from gradatim.tracing.uncompiled import as_tensors, run_uncompiled

_TRACES_BEFORE_WARNING = 8
#: A flag or a layer that is made on first use may spoil a trace or two, and no more.
_SPOILED_BEFORE_WARNING = 3
_MOST_SIGNATURES = 64
_MOST_VERSIONS = 64
_MOST_BULKY_VERSIONS = 4


class _Static(tuple[Any]):
    """Holds an argument named in `static_argnums`: one leaf, whatever is inside."""


def _is_foreign_array(leaf: Any) -> bool:
    """Whether it is another library's array, which would otherwise be taken for a constant."""
    return hasattr(type(leaf), "__dlpack__") and not isinstance(
        leaf, Tensor | np.ndarray | np.generic
    )


def _constant_key(value: Any) -> Any:
    if type(value) is _Static:
        leaves, structure = flatten(value[0])
        hash(tuple(leaves))
        return structure, *map(_constant_key, leaves)
    if isinstance(value, SCALARS):
        return type(value), repr(value)
    # Any other object is known by what the function reads of it, and isn't kept alive.
    return type(value), value if is_value(value) else None


def _signature(leaves: Sequence[Any], structure: Hashable) -> tuple[Hashable, ...]:
    key: list[Any] = [structure, grad_enabled.get(), dtypes.get_default_dtype()]
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            key.append(state_of(leaf))
        elif isinstance(leaf, np.ndarray):
            key.append((leaf.dtype, leaf.shape))
        else:
            key.append(type(leaf) if isinstance(leaf, (*ARRAYS, *SCALARS)) else _constant_key(leaf))
    return tuple(key)


def _without_sizes(key: tuple[Any, ...], leaves: Sequence[Any]) -> tuple[Hashable, ...]:
    """Return what is left of a signature when all its sizes may vary."""
    parts = list(key)
    for at, leaf in enumerate(leaves, len(key) - len(leaves)):
        if isinstance(leaf, np.ndarray):
            parts[at] = leaf.dtype, leaf.ndim
        elif isinstance(leaf, Tensor):
            parts[at] = Tensor, leaf.dtype, leaf.ndim, history_of(leaf)
        elif type(leaf) is int:
            parts[at] = int
    return tuple(parts)


def _nested(structure: Structure, leaves: Sequence[Any]) -> Any:
    """Return the arguments and the keywords that have these leaves."""
    return structure.unflatten(x[0] if type(x) is _Static else x for x in leaves)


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
        #: Those whose sizes are symbols. JAX and PyTorch compile for each size in any case.
        self._general: dict[Hashable, list[TracedCall]] = {}
        self._variation, self._binds_sizes = Variation(), backend in ("native", "numpy")
        self._plans = Plans()
        self._causes: Counter[str] = Counter()
        #: How many traces in a row could serve no second call, and whether the user has been told.
        self._spoiled, self._warned = 0, False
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
        if recorder.get() is not None or watching.get() is not None or current_watcher.get():
            # An outer trace takes it in whole, and anomalies are found operator by operator.
            if current := recorder.get():
                current.inline(self)
            return self._uncompiled(args, kwargs)
        try:
            call, found, leaves = self._version(args, kwargs)
        except Refusal as refusal:
            if refusal.is_slow and self._strict:
                raise
            if refusal.is_slow:
                warn_user(f"{refusal} It runs without compiling.")
            aliased = isinstance(refusal, Aliased)
        else:
            if not call.accumulates:
                return call.run(found, leaves, (args, kwargs))
            with accumulating.held:
                if call.finds_its_grads(found):
                    return call.run(found, leaves, (args, kwargs))
            # Another thread has set or cleared one since this version was chosen.
            return self(*args, **kwargs)
        run = self._function if aliased else lambda *a, **k: self._uncompiled(a, k)
        return as_tensors(run(*args, **kwargs))

    def _uncompiled(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves, structure = self._flatten(args, kwargs)
        nest = functools.partial(_nested, structure)
        return run_uncompiled(self._function, leaves, nest, (args, kwargs))

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """Return the final program for a call with these arguments, without running it."""
        return Program(self._version(args, kwargs, general=False)[0].executable.graph)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Say which mode each derivative takes, what runs natively, and what doesn't and why."""
        try:
            call = self._version(args, kwargs, general=False)[0]
        except Refusal as refusal:
            return f"{refusal} It runs without compiling."
        lines = [*call.executable.notes, *call.executable.compiled.report]
        return "\n".join(lines + ([self._slowness(call.obstacle)] if call.obstacle else []))

    def profile(self, /, *args: Any, **kwargs: Any) -> str:
        """Run a call a few times, and say which lines its time goes to. It changes no state.

        >>> step = gd.jit(lambda x, w: gd.sum(gd.tanh(x @ w)))
        >>> "products" in step.profile(np.ones((5000, 64)), np.ones((64, 64)))
        True
        """
        leaves, structure = self._flatten(args, kwargs)
        nest = functools.partial(_nested, structure)
        how = (self._name, self._function, leaves, nest, self._compile, Plans())
        trace = functools.partial(keeping_modes, TracedCall, *how, Symbols(Variation(), False))
        try:
            return profile(trace, leaves, self._options[0], self._strict)
        except Refusal as refusal:
            return f"{refusal} It runs without compiling."

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
        if self._static:
            static = {
                index % len(args) for index in self._static if -len(args) <= index < len(args)
            }
            args = [_Static([arg]) if index in static else arg for index, arg in enumerate(args)]
            kwargs = {k: _Static([v]) if k in self._static_names else v for k, v in kwargs.items()}
        leaves, structure = flatten((args, kwargs))
        if not PLAIN_LEAVES.issuperset(map(type, leaves)):
            for leaf in leaves:
                if isinstance(leaf, np.ndarray):
                    check_plain(leaf)
                    check_elementwise(leaf)
            leaves = [np.asarray(leaf) if _is_foreign_array(leaf) else leaf for leaf in leaves]
        return leaves, structure

    def _version(
        self, args: Sequence[Any], kwargs: dict[str, Any], general: bool = True
    ) -> tuple[TracedCall, list[Any], Sequence[Any]]:
        """Return the version for a call, the objects from outside that it needs, and the leaves."""
        # Most calls nest nothing, and are spared building and hashing a structure.
        if not kwargs and not self._static and PLAIN_LEAVES.issuperset(map(type, args)):
            leaves, structure = args, None
        else:
            leaves, structure = self._flatten(args, kwargs)
        try:
            key = _signature(leaves, structure)
            versions = self._versions.get(key, ())
        except TypeError as error:
            raise TypeError(
                f"{self._name}: an argument that is static must be hashable ({error}). Leave "
                "arrays out of static_argnums."
            ) from None
        cause = None
        for version in versions:
            found = version.match(self._function, leaves)
            if type(found) is list:
                if cause:
                    self._versions[key] = [version, *[v for v in versions if v is not version]]
                break
            cause = cause or found
        else:
            version, found = self._other_version(
                key, versions, cause, leaves, args, kwargs, general
            )
        if version.may_refuse:
            version.check(found, leaves, (args, kwargs))
        return version, found, leaves

    def _other_version(
        self,
        key: tuple[Hashable, ...],
        versions: Sequence[TracedCall],
        cause: Any,
        leaves: Sequence[Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        general: bool,
    ) -> tuple[TracedCall, Any]:
        """Return a version with symbolic sizes, or else a new one, and what it has found."""
        others = self._general.get(_without_sizes(key, leaves), []) if general else []
        for version in others:
            if type(found := version.match(self._function, leaves)) is list:
                return version, found
            cause = found if version is others[0] else cause
        with self._tracing.held:
            symbols = Symbols(self._variation, general and self._binds_sizes and not self._spoiled)
            structure = self._flatten(args, kwargs)[1]
            version = self._trace(key, others or versions, cause, leaves, structure, symbols)
        return version, vars(version).pop("found")

    def _trace(
        self,
        key: tuple[Hashable, ...],
        versions: Sequence[TracedCall],
        cause: Any,
        leaves: Sequence[Any],
        structure: Structure,
        symbols: Symbols,
    ) -> TracedCall:
        self._plans.unsettled = len(versions) > 1 or self._spoiled > 0
        nest = functools.partial(_nested, structure)
        how = (self._name, self._function, leaves, nest, self._compile, self._plans)
        version = attempts(symbols, lambda: keeping_modes(TracedCall, *how, symbols))
        obstacle = version.obstacle
        if (
            not obstacle
            and versions
            and cause in versions[0].advances
            and cause in version.advances
        ):
            remedy = "Keep that in a tensor and update it with +=, or advance it outside."
            obstacle = Obstacle(version.advances[cause], f"reads and changes {cause}", remedy, True)
            self._spoiled = self._spoiled or 1
        self._spoiled = self._spoiled + 1 if obstacle else 0
        if obstacle and (self._spoiled >= _SPOILED_BEFORE_WARNING or not obstacle.may_pass):
            if self._strict:
                raise RuntimeError(self._slowness(obstacle))
            self._warn(self._slowness(obstacle))
        elif version.guard and not (symbols.varied and self._variation.pays):
            self._count_trace(cause or self._difference(key, structure))
        if version.guard:
            table = self._general if version.binding else self._versions
            key = _without_sizes(key, leaves) if version.binding else key
            kept = [version, *table.pop(key, ())]
            surplus = [v for v in kept if v.bulky][_MOST_BULKY_VERSIONS:]
            kept = [v for v in kept if v not in surplus][:_MOST_VERSIONS]
            remember(table, key, kept, _MOST_SIGNATURES)
        return version

    def _slowness(self, obstacle: Obstacle) -> str:
        return (
            f"{obstacle.line}: {self._name} {obstacle.deed}, so its Python runs on every call, "
            f"which is slow. {obstacle.remedy}"
        )

    def _warn(self, message: str) -> None:
        if not self._warned:
            warn_user(message)
            self._warned = True

    def _difference(self, key: tuple[Hashable, ...], structure: Structure) -> str:
        """Say how a call differs from the last one that was traced."""
        last: Any = next(reversed(self._versions), None)
        if last is None or last[0] != key[0] or len(last) != len(key):
            return "the structure of its arguments"
        for path, old, new in zip(structure.paths(), last[3:], key[3:], strict=True):
            if old != new:
                where = "".join(f"[{part!r}]" for part in path[2:])
                constant = type(new) is tuple and isinstance(new[0], type | Structure)
                return (
                    f"the {'value' if constant else 'shape or dtype'} of argument {path[1]}{where}"
                )
        return "grad mode or the default dtype"

    def _count_trace(self, cause: str) -> None:
        self._causes[cause] += 1
        if self._causes.total() == _TRACES_BEFORE_WARNING:
            self._warn(
                f"{self._name} has been traced {_TRACES_BEFORE_WARNING} times, which is slow. What "
                f"keeps changing is {self._causes.most_common(1)[0][0]}. Pass changing numbers as "
                "floats or arrays, and use changing sizes only in arithmetic and in gd's functions."
            )


class _BoundCompiledFunction:
    """A compiled method of one object."""

    def __init__(self, function: CompiledFunction, instance: object) -> None:
        self.__self__ = instance
        self._call = functools.partial(function, instance)
        self.program = functools.partial(function.program, instance)
        self.explain = functools.partial(function.explain, instance)
        self.profile = functools.partial(function.profile, instance)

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
    native code raises, with the reason, and so does Python that must run on every call.
    """
    if fn is None:
        return lambda function: jit(function, backend, device, static_argnums, strict)
    compiled = CompiledFunction(fn, backend, device, static_argnums, strict)
    return fn._compiled_as(compiled) if isinstance(fn, Stateful) else compiled
