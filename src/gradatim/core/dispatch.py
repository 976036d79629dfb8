"""Apply an operator at one signature: run it or record it, and extend the tape."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradatim.autodiff.vjp import Kind, generate_vjp
from gradatim.backends.eager import eager_runner
from gradatim.backends.numpy import Runner
from gradatim.core.context import Setting, grad_enabled, recorder, user_line
from gradatim.core.tape import Masked, Rule, Step, result_step, twin
from gradatim.core.tensor import Tensor, outlived, wrap
from gradatim.ir import Function, Graph, dependents
from gradatim.ir.graph import BUNDLE

_MOST_VARIANTS = 64
_DENSE = (Kind.DENSE,)
_MASKED = (Kind.MASKED,)

#: While anomalies are being detected: a description of the work in hand, if it is a backward step.
watching: ContextVar[str | None] = ContextVar("watching", default=None)


def detect_anomaly() -> Setting:
    """Return a context in which the first operator to make a NaN raises `FloatingPointError`."""
    return Setting(watching, "")


class Specialization(Function):
    """An operator at one signature, with all that has been generated from its graph."""

    def __init__(self, name: str, graph: Graph) -> None:
        super().__init__(name, graph)
        self.single = self.types[0] if len(self.types) == 1 else None
        #: The results that are followed by a mask, which hides any NaN where it is false.
        self.masked: set[int] = set()
        self.rules: dict[tuple[bool, ...], OperatorRule] = {}
        self.backwards: dict[Any, Backward] = {}

    @functools.cached_property
    def run(self) -> Runner:
        return eager_runner(self.graph)

    def rule(self, tracked: tuple[bool, ...]) -> OperatorRule:
        """Return the rule for calls in which these arguments need a gradient."""
        return self.rules.get(tracked) or remember(self.rules, tracked, OperatorRule(self, tracked))

    def backward(self, wanted: tuple[bool, ...], given: tuple[Kind, ...]) -> Backward:
        key = (wanted, given)
        return self.backwards.get(key) or remember(self.backwards, key, Backward(self, *key))


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int = _MOST_VARIANTS) -> Any:
    """Put `value` in a cache that holds at most `limit`, and return it."""
    if len(cache) >= limit:
        cache.pop(next(iter(list(cache)), None), None)
    cache[key] = value
    return value


class Backward:
    """A generated VJP. It is an operator itself, and so has a VJP in turn."""

    def __init__(self, forward: Function, wanted: Sequence[bool], given: Sequence[Kind]) -> None:
        vjp = generate_vjp(forward.graph, wanted, given)
        self.function = Specialization(f"{forward.name}_grad", vjp.graph)
        self.reads = vjp.reads
        self.kinds = vjp.kinds
        self.all_dense = all(kind == Kind.DENSE for kind in vjp.kinds)
        self.function.masked = {
            sum(vjp.kinds[:index]) for index, kind in enumerate(vjp.kinds) if kind == Kind.MASKED
        }


class OperatorRule(Rule):
    """The backward step of an operator. The step saves only the values that its VJP reads."""

    def __init__(self, function: Specialization, tracked: tuple[bool, ...]) -> None:
        graph = function.graph
        self.name = function.name
        self.graph_types = tuple(node.type for node in (*graph.inputs, *graph.outputs))
        self.function = function
        sources = [node for node, flag in zip(graph.inputs, tracked, strict=True) if flag]
        path = set(dependents(graph.outputs, sources))
        self.reaches = tuple(output in path for output in graph.outputs)
        self.follows = tuple(node in path for node in graph.inputs)
        self.follows_all = self.follows == tracked
        given = tuple(Kind.DENSE if reached else Kind.ZERO for reached in self.reaches)
        self.keeps = function.backward(self.follows, given).reads if path else ()
        self.differentiable = bool(path)
        self.consumable = bool(self.keeps)

    def attach(
        self, parents: Sequence[Step | None], values: Sequence[Any], results: list[Tensor]
    ) -> None:
        """Give `results` their steps. `values` are the arguments, followed by the results."""
        if not self.follows_all:
            parents = [
                s if follows else None for s, follows in zip(parents, self.follows, strict=True)
            ]
        saved: dict[int | None, Any] = {index: values[index] for index in self.keeps}
        if watching.get() is not None:
            saved[None] = user_line()
        if self.function.single:
            results[0]._step = Step(self, parents, saved, self.function.single)
            return
        call = Step(self, parents, saved, BUNDLE)
        for index, result in enumerate(results):
            if self.reaches[index]:
                result._step = result_step(call, index, result._type)

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        function, saved = self.function, step.saved
        given: tuple[Kind, ...]
        if isinstance(cotangent, Tensor):
            given, seeds = _DENSE, [cotangent]
        elif function.single:
            given, seeds = _MASKED, list(cotangent)
        else:
            parts = [_parts(cotangent.get(index)) for index in range(len(function.types))]
            given = tuple([Kind(len(part)) for part in parts])
            seeds = [tensor for part in parts for tensor in part]
        vjp = function.backward(wanted, given)
        if not grad_enabled.get() and recorder.get() is None and watching.get() is None:
            arrays = vjp.function.run(*[saved[i] for i in vjp.reads], *[s._value for s in seeds])
            results = list(map(wrap, arrays, vjp.function.types))
        else:
            args = [self._restore(step, index) for index in vjp.reads] + seeds
            if watching.get() is None:
                results = apply(vjp.function, args)
            else:
                with Setting(watching, saved.get(None, "")):
                    results = apply(vjp.function, args)
        if vjp.all_dense:
            return results
        rest = iter(results)
        return [
            None
            if not kind
            else next(rest)
            if kind == Kind.DENSE
            else Masked(next(rest), next(rest))
            for kind in vjp.kinds
        ]

    def _restore(self, step: Step, index: int) -> Tensor:
        """Return a saved value as a tensor, with the history that it had."""
        type, position = self.graph_types[index], index - len(step.parents)
        if position < 0:
            history = step.parents[index]
        elif not self.reaches[position] or not grad_enabled.get():
            history = None
        else:
            history = twin(step) if self.function.single else result_step(step, position, type)
        return wrap(step.saved[index], type, history, recorder.get())


def _parts(cotangent: Tensor | Masked | None) -> Sequence[Tensor]:
    if cotangent is None:
        return ()
    return (cotangent,) if isinstance(cotangent, Tensor) else cotangent


def apply(function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
    """Return the results of `function` for arguments of the types that it was made for."""
    current = recorder.get()
    if current is not None:
        return current.call(function, args)
    values, parents, tracked = [], [], []
    for arg in args:
        if arg._home is not None:
            raise outlived(arg)
        step = arg._step
        values.append(arg._value)
        parents.append(step)
        tracked.append(step is not None)
    arrays = function.run(*values)
    single = function.single
    results = [wrap(arrays[0], single)] if single else list(map(wrap, arrays, function.types))
    if watching.get() is not None:
        _reject_nan(function, arrays)
    if True in tracked and grad_enabled.get():
        flags = tuple(tracked)
        rule = function.rules.get(flags) or function.rule(flags)
        if rule.differentiable:
            values += arrays
            rule.attach(parents, values, results)
    return results


def _reject_nan(function: Specialization, arrays: Sequence[Any]) -> None:
    for index, array in enumerate(arrays):
        if np.any(np.isnan(array) & (arrays[index + 1] if index in function.masked else True)):
            origin = watching.get() or user_line()
            raise FloatingPointError(f"{function.name} gave NaN. It was called at {origin}.")
