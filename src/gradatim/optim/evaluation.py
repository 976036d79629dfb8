"""Run what an optimiser derives from the user's function: compiled as they ask, or else eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import random
from gradatim.backends.compiled import Compiled
from gradatim.core.context import grad_enabled, recorder, with_value
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import describe
from gradatim.func.state import stop_gradient
from gradatim.ir import Array
from gradatim.tracing.jit import CompiledFunction

# Far above the rounding of a device whose sums have no fixed order.
_SAME_WITHIN = 1e-5


def differ(a: Array | float, b: Array | float) -> bool:
    """Whether two results of one function are further apart than rounding explains."""
    with np.errstate(all="ignore"):
        return bool(np.max(np.abs(a - b), initial=0) > _SAME_WITHIN * np.max(np.abs(a), initial=0))


class UserFunction(NamedTuple):
    """The user's function, and whether it returns an extra value after what is minimised."""

    call: Callable[..., Any]
    has_aux: bool

    def __call__(self, *args: Any) -> tuple[Any, Any]:
        """Return what is minimised, and the extra value without its history, or `None`."""
        result = self.call(*args)
        if not self.has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"run: with has_aux, the function must return a pair, got {describe(result)}."
            )
        return result[0], stop_gradient(result[1])


class _OtherBackend(Exception):
    """The function calls one that was compiled for the backend and device in the arguments."""


class _Compared(Exception):
    """Ends a call before it runs. The argument says whether its inputs are the last call's."""


class Evaluator:
    """Calls `body(target, *args, **kwargs)`, on the backend that its function was compiled for."""

    def __init__(self, body: Callable[..., Any], target: UserFunction) -> None:
        function = target.call
        self._name = getattr(function, "__name__", type(function).__name__)
        self._body = functools.partial(_on_its_backend, body, target)
        self._backend, self._device, self._static, self._strict = _options(function)
        self._may_run_eagerly = not hasattr(function, "explain")
        #: Why it can't be compiled, if it can't.
        self.obstacle = ""
        #: Whether to keep the inputs of each call, for `would_repeat`.
        self.watches = False
        self._last: tuple[object, list[Any]] | None = None
        self._comparing = False
        self._compiled = self._jit()

    def _jit(self) -> CompiledFunction:
        body: Any = functools.partial(self._body, self._backend)
        body.__name__ = self._name
        compiled = CompiledFunction(body, self._backend, self._device, self._static, self._strict)
        compile = compiled._compile
        compiled._compile = lambda graph: self._watched(compile(graph))
        return compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_value(grad_enabled, True, lambda: self._call(args, kwargs))

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        obstacle = self.obstacle
        if not obstacle:
            try:
                return self._compiled(*args, **kwargs)
            except _OtherBackend as other:
                (self._backend, self._device), self._may_run_eagerly = other.args, False
                self._compiled = self._jit()
                return self._compiled(*args, **kwargs)
            except Exception as error:
                if not self._may_run_eagerly or isinstance(error, Warning):
                    raise
                obstacle = str(error) or type(error).__name__
        # A mistake in the function raises here too.
        result = self._body(self._backend, *args, **kwargs)
        self.obstacle = obstacle
        return result

    def check_deterministic(
        self, name: str, first: Tensor, count: int, *args: Any, **kwargs: Any
    ) -> None:
        """Raise unless a second call gives the leading `count` entries of the `first` again."""
        stream = random.get_state()
        second = self(*args, **kwargs)[0].numpy()
        drew = random.get_state() != stream
        if drew or second.shape != first.shape or differ(first.numpy()[:count], second[:count]):
            raise ValueError(
                f"{name}: the function {'draws random numbers' if drew else 'changes as it runs'}, "
                "so the same parameters give different values, and no step can be judged. Draw "
                "the points outside and pass them to run, change weights in a callback, and call "
                "eval() on a model with dropout."
            )

    def would_repeat(self, *args: Any) -> bool:
        """Whether a call would run the last call's code on the same values. Nothing is run."""
        if self.obstacle:
            return False
        self._comparing = True
        try:
            with_value(grad_enabled, True, self._compiled, *args)
        except Exception as end:
            # Any other error will come again in the call itself.
            return isinstance(end, _Compared) and end.args[0]
        finally:
            self._comparing = False
        return False

    def _watched(self, compiled: Compiled) -> Compiled:
        def watching(run: Callable[..., Any]) -> Callable[..., Any]:
            def call(*values: Any) -> Any:
                # An array may be the user's own, but a value on a device never changes.
                seen = run, [_frozen(value) for value in values if self.watches]
                if self._comparing:
                    raise _Compared(seen == self._last)
                self._last = seen
                return run(*values)

            return call

        resident = compiled.resident
        return compiled._replace(
            run=watching(compiled.run),
            resident=resident and resident._replace(start=watching(resident.start)),
        )


def _frozen(value: Any) -> Any:
    return value.tobytes() if isinstance(value, np.ndarray | np.generic) else value


def _options(function: Any) -> tuple[str, Any, tuple[int, ...], bool]:
    """Return the arguments of `gd.jit`, as they apply to the arguments that `run` passes."""
    bound = 0
    function = getattr(function, "_call", function) if hasattr(function, "explain") else function
    while isinstance(function, functools.partial):
        function, bound = function.func, bound + len(function.args)
    if not isinstance(function, CompiledFunction):
        return "native", None, (), False
    backend, device, _, strict = function._options
    static = tuple(i if i < 0 else i - bound for i in function._static if not 0 <= i < bound)
    return backend, device, static, strict


def _on_its_backend(
    body: Callable[..., Any], function: Any, backend: str, /, *args: Any, **kwargs: Any
) -> Any:
    result = body(function, *args, **kwargs)
    if backend == "native" and (current := recorder.get()):
        for inner in current.inlined:
            if inner._options[0] != backend:
                raise _OtherBackend(*inner._options[:2])
    return result
