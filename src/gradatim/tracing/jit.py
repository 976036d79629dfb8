"""`gd.jit`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from gradatim.backends.choice import compiler_for
from gradatim.core.context import grad_enabled, recorder, warn_user, with_value
from gradatim.core.dispatch import remember, watching
from gradatim.core.interrupts import keeping_modes
from gradatim.core.recorder import Stateful
from gradatim.core.subclasses import check_elementwise, check_plain
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import NoHistory, accumulating
from gradatim.guards.symbols import Symbols, Variation
from gradatim.guards.watcher import current_watcher
from gradatim.ir import Program
from gradatim.ir.locks import Lock
from gradatim.tracing.cache_keys import Static, difference, key_of, without_sizes
from gradatim.tracing.call import TracedCall
from gradatim.tracing.plans import Plans
from gradatim.tracing.profile import profile
from gradatim.tracing.refusals import Aliased, Refusal
from gradatim.tracing.retracing import Retraces
from gradatim.tracing.sizes import attempts
from gradatim.tracing.trees import PLAIN_LEAVES, Structure, flatten, flatten_shallow
from gradatim.tracing.uncompiled import as_tensors, run_uncompiled

_MOST_SIGNATURES = 64
_MOST_VERSIONS = 64
_MOST_BULKY_VERSIONS = 4


def _is_foreign_array(leaf: Any) -> bool:
    """Whether it is another library's array, which would otherwise be taken for a constant."""
    return hasattr(type(leaf), "__dlpack__") and not isinstance(
        leaf, Tensor | np.ndarray | np.generic
    )


def _nested(structure: Structure, leaves: Sequence[Any]) -> Any:
    """Return the arguments and the keywords that have these leaves."""
    return structure.unflatten(x[0] if type(x) is Static else x for x in leaves)


def _with_history_if_needed(trace: Callable[[], TracedCall]) -> TracedCall:
    """Under `no_grad` the results keep no history, but the function may take derivatives inside."""
    try:
        return trace()
    except NoHistory:
        if grad_enabled.get():
            raise
    return with_value(grad_enabled, True, trace)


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
        self._retraces = Retraces(self._name, strict)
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
        if call.obstacle:
            lines.append(self._retraces.describe(call.obstacle))
        return "\n".join(lines)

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
            return profile(
                lambda: _with_history_if_needed(trace), leaves, self._options[0], self._strict
            )
        except Refusal as refusal:
            return f"{refusal} It runs without compiling."

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
        if self._static:
            static = {
                index % len(args) for index in self._static if -len(args) <= index < len(args)
            }
            args = [Static([arg]) if index in static else arg for index, arg in enumerate(args)]
            kwargs = {k: Static([v]) if k in self._static_names else v for k, v in kwargs.items()}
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
        flat = None if kwargs or self._static else flatten_shallow(args)
        leaves, structure = flat or self._flatten(args, kwargs)
        try:
            key = key_of(leaves, structure)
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
        others = self._general.get(without_sizes(key, leaves), []) if general else []
        for version in others:
            if type(found := version.match(self._function, leaves)) is list:
                return version, found
            cause = found if version is others[0] else cause

        def trace() -> TracedCall:
            symbolic = general and self._binds_sizes and not self._retraces.spoiled
            symbols = Symbols(self._variation, symbolic)
            structure = self._flatten(args, kwargs)[1]
            return self._trace(key, others or versions, cause, leaves, structure, symbols)

        with self._tracing.held:
            version = _with_history_if_needed(trace)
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
        self._plans.unsettled = len(versions) > 1 or self._retraces.spoiled > 0
        nest = functools.partial(_nested, structure)
        how = (self._name, self._function, leaves, nest, self._compile, self._plans)
        version = attempts(symbols, lambda: keeping_modes(TracedCall, *how, symbols))
        reported = self._retraces.report_obstacle(version, versions[0] if versions else None, cause)
        if not reported and version.guard and not (symbols.varied and self._variation.pays):
            last = next(reversed(self._versions), None)
            self._retraces.count(cause or difference(last, key, structure))
        if version.guard:
            table = self._general if version.binding else self._versions
            key = without_sizes(key, leaves) if version.binding else key
            kept = [version, *table.pop(key, ())]
            surplus = [v for v in kept if v.bulky][_MOST_BULKY_VERSIONS:]
            kept = [v for v in kept if v not in surplus][:_MOST_VERSIONS]
            remember(table, key, kept, _MOST_SIGNATURES)
        return version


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
