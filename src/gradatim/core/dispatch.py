"""Apply an operator at one signature: run it or record it, and extend the tape."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Container, Hashable, Sequence
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM
from gradatim.autodiff.kinks import with_probes
from gradatim.autodiff.vjp import Kind, generate_vjp
from gradatim.backends.eager import eager_runner
from gradatim.backends.numpy import Runner
from gradatim.core.context import Setting, grad_enabled, recorder, user_frame, user_line
from gradatim.core.cotangents import Cotangent, Masked, Padded, unless_covered
from gradatim.core.observing import unobserved
from gradatim.core.recorder import Recorder
from gradatim.core.tape import Rule, Step, result_step, twin
from gradatim.core.tensor import Tensor, compact, outlived, wrap
from gradatim.ir import INPUT, Function, Graph, Node, dependents, origins, toposort
from gradatim.ir.graph import BUNDLE
from gradatim.ir.limits import check_nested
from gradatim.ir.locks import cached_property

_MOST_VARIANTS = 64
_VIEWS = frozenset(("getitem", "reshape", "permute_dims", "flip"))
_DENSE = (Kind.DENSE,)
_MASKED = (Kind.MASKED,)
_KINKED = frozenset(
    (
        *("abs", "copysign", "fabs", "l1_loss", "sign"),
        *("clip", "fmax", "fmin", "max", "maximum", "min", "minimum"),
        *("elu", "leaky_relu", "relu"),
        *("cdist", "hypot", "matrix_norm", "norm", "vector_norm"),
    )
)
_value_of = attrgetter("_value")

#: While anomalies are being detected: a description of the work in hand, if it is a backward step.
watching: ContextVar[str | None] = ContextVar("watching", default=None)


def detect_anomaly() -> Setting:
    """Return a context in which a NaN, or a derivative at a kink, raises `FloatingPointError`."""
    return Setting(watching, "")


class Specialization(Function):
    """An operator at one signature, with all that has been generated from its graph."""

    #: Whether it is an instance of a generic record, at sizes that it hasn't had before.
    at_new_sizes = False

    def __init__(self, name: str, graph: Graph, used: Container[Node] = ()) -> None:
        super().__init__(name, graph)
        #: For each argument, whether the body computed with it, if only before simplification.
        self.uses = tuple(node in used for node in graph.inputs)
        #: Whether it is a built-in operator that works along axes, as `softmax` does.
        self.takes_axes = False
        #: Whether `detect_anomaly` looks for kinks in it. Others select only to be accurate.
        self.may_have_kinks = name in _KINKED
        self._unprobed: Specialization | None = None
        self._probed: dict[tuple[str, int], Specialization] = {}
        self.single = self.types[0] if len(self.types) == 1 else None
        #: The results that are followed by a mask, which hides any NaN where it is false.
        self.masked: set[int] = set()
        self.rules: dict[tuple[bool, ...], OperatorRule] = {}
        self.backwards: dict[Any, Backward] = {}
        #: If this is a VJP, the size of the operator with which the nesting began.
        self.first_size: int | None = None

    @cached_property
    def run(self) -> Runner:
        run = self._runner()
        return (lambda *values: [*map(compact, run(*values))]) if self.compacts else run

    def _runner(self) -> Runner:
        return eager_runner(self.graph)

    @cached_property
    def compacts(self) -> bool:
        """Whether it copies a result that would keep a much larger array alive."""
        # Only a view may do that. Cotangents soon go.
        exempt = self.name in _VIEWS or self.first_size
        return not exempt and any(map(_may_share, self.graph.outputs))

    @property
    def declared(self) -> Specialization:
        """The operator without the probes of `detect_anomaly`."""
        return self._unprobed or self

    def probed(self) -> Specialization:
        """Return the operator with probes at its kinks, which name the user's line."""
        key = (f"{self.name} at {user_line()}", user_frame().f_lasti)
        if key in self._probed:
            return self._probed[key]
        graph = with_probes(self.graph, key[0], [zlib.crc32(ascii(key).encode())])
        function = Specialization(self.name, graph)
        function.uses, function.takes_axes = self.uses, self.takes_axes
        function.may_have_kinks, function._unprobed = False, self
        remember(self._probed, key, function)
        return function

    def rule(self, tracked: tuple[bool, ...]) -> OperatorRule:
        """Return the rule for calls in which these arguments need a gradient."""
        known = self.rules.get(tracked)
        return known or remember(self.rules, tracked, self._derived(OperatorRule, tracked))

    def backward(
        self, wanted: tuple[bool, ...], given: tuple[Kind, ...], kept: Sequence[int] | None = None
    ) -> Backward:
        key = (wanted, given, kept)
        known = self.backwards.get(key)
        return known or remember(self.backwards, key, self._derived(Backward, *key))

    def forget_derivatives(self) -> None:
        """Drop its rules and VJPs. They refer to it, so only the collector could free them all."""
        pending = [self]
        for function in pending:
            pending += [backward.function for backward in list(function.backwards.values())]
            function.rules, function.backwards = {}, {}

    def _derived(self, make: Callable[..., Any], *args: Any) -> Any:
        # A custom rule is the user's code, and runs when it is first needed.
        custom = any(node.op is CUSTOM for node in toposort(self.graph.outputs))
        return make(self, *args) if custom else unobserved(make, self, *args)


def _may_share(node: Node) -> bool:
    """Whether NumPy gives `node` as a part of an operand, or of a larger intermediate."""
    while node.op in (p.reshape, p.permute, p.broadcast, p.stop_gradient):
        node = node.args[0]
    return node.op in (INPUT, p.slice_)


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int = _MOST_VARIANTS) -> Any:
    """Put `value` in a cache that holds at most `limit`, and return it."""
    if len(cache) >= limit:
        cache.pop(next(iter(list(cache)), None), None)
    cache[key] = value
    return value


class Backward:
    """A generated VJP. It is an operator itself, and so has a VJP in turn."""

    def __init__(
        self,
        forward: Specialization,
        wanted: Sequence[bool],
        given: Sequence[Kind],
        kept: Sequence[int] | None,
    ) -> None:
        size = len(toposort(forward.graph.outputs))
        check_nested(size, forward.first_size or size)
        vjp = generate_vjp(forward.graph, wanted, given, kept)
        self.function = Specialization(f"{forward.name}_grad", vjp.graph)
        self.function.first_size = forward.first_size or size
        self.reads = vjp.reads
        self.sizes = [int(kind) for kind in vjp.kinds]
        #: Whether the VJP only hands its cotangent on to every wanted parent, as `add`'s does.
        self.hands_on = (
            len(vjp.graph.inputs) == 1
            and set(vjp.graph.outputs) == set(vjp.graph.inputs)
            and self.sizes == list(wanted)
        )
        #: Whether the results are the cotangents as they stand, but for zeros at the end.
        self.all_dense = all(size == 1 for size in self.sizes[: len(vjp.graph.outputs)])
        self.function.masked = {
            sum(vjp.kinds[:index]) for index, kind in enumerate(vjp.kinds) if kind == Kind.MASKED
        }
        self._classes = [Padded if padded else Masked for padded in vjp.padded]
        #: The results whose masks are made by `any`. They are dropped if they hide nothing.
        self._merged = {
            position
            for position in self.function.masked
            for node in toposort([vjp.graph.outputs[position + 1]])
            if node.op in (p.reduce_sum, p.scatter_add)
        }

    def cotangents(self, results: Sequence[Tensor]) -> list[Cotangent]:
        """Return the cotangent of each forward argument, from the results of a call."""
        found: list[Cotangent] = []
        position = 0
        for size in self.sizes:
            if size == 2:
                masked = self._classes[len(found)](results[position], results[position + 1])
                found.append(unless_covered(masked) if position in self._merged else masked)
            else:
                found.append(results[position] if size else None)
            position += size
        return found


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function, with no Python frame, that takes these entries of a sequence."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Route:
    """How a step runs one VJP: which of its saved values that reads."""

    def __init__(self, vjp: Backward, keeps: Sequence[int]) -> None:
        self.vjp = vjp
        self.function = vjp.function
        self.pick = picker([keeps.index(index) for index in vjp.reads])
        self.hands_on = vjp.hands_on


class OperatorRule(Rule):
    """The backward step of an operator. The step saves only the values that its VJP reads."""

    #: For an instance of a generic record, the rule with symbols that it is a copy of.
    generic: OperatorRule | None = None

    def __init__(self, function: Specialization, tracked: tuple[bool, ...]) -> None:
        graph = function.graph
        self.name = function.name
        self.graph_types = tuple(node.type for node in (*graph.inputs, *graph.outputs))
        self.function = function
        sources = [node for node, flag in zip(graph.inputs, tracked, strict=True) if flag]
        path = set(dependents(graph.outputs, sources))
        # Simplification drops what has no entries or is never selected, but its gradient is zeros
        # and not an error.
        results = [output for output in graph.outputs if output.type.inexact]
        if results and any(0 in node.shape for node in (*sources, *results)):
            path.update(sources, results)
        lost = set(itertools.compress(graph.inputs, function.uses)).intersection(sources) - path
        if results and lost and (lost := lost.difference(toposort(graph.outputs))):
            path.update(lost, results)
        self.reaches = tuple(output in path for output in graph.outputs)
        self.follows = tuple(node in path for node in graph.inputs)
        self.follows_all = self.follows == tracked
        given = tuple(Kind.DENSE if reached else Kind.ZERO for reached in self.reaches)
        self.keeps = function.backward(self.follows, given).reads if path else ()
        self.save = picker(self.keeps)
        self.differentiable = bool(path)
        self.consumable = bool(self.keeps)
        self._routes: dict[Hashable, _Route] = {}

    def attach(
        self, parents: Sequence[Step | None], values: Sequence[Any], results: list[Tensor]
    ) -> None:
        """Give `results` their steps. `values` are the arguments, followed by the results."""
        if not self.follows_all:
            parents = [
                s if follows else None for s, follows in zip(parents, self.follows, strict=True)
            ]
        single = self.function.single
        call = Step(self, parents, self.save(values), single or BUNDLE)
        if watching.get() is not None:
            call.noted().origin = watching.get() or user_line()
        if single:
            results[0]._step = call
            return
        for index, result in enumerate(results):
            if self.reaches[index]:
                result._step = result_step(call, index, result._type)

    def reads(self, step: Step) -> Sequence[Step | None]:
        keeps_a_result = max(self.keeps, default=0) >= len(step.parents)
        return step.parents if keeps_a_result else self.save(step.parents)

    def _route(self, key: Hashable, wanted: tuple[bool, ...], given: tuple[Kind, ...]) -> _Route:
        vjp = self.function.backward(wanted, given)
        if not set(self.keeps).issuperset(vjp.reads):
            vjp = self.function.backward(wanted, given, self.keeps)
        route = _Route(vjp, self.keeps)
        remember(self._routes, key, route)
        return route

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        seeds: Sequence[Tensor]
        if isinstance(cotangent, Tensor):
            seeds = (cotangent,)
            route = self._routes.get(wanted) or self._route(wanted, wanted, _DENSE)
            if route.hands_on and recorder.get() is None:
                return (cotangent,) * len(wanted)
        else:
            given, seeds = self._spread(cotangent)
            route = self._routes.get((wanted, given)) or self._route((wanted, given), wanted, given)
        function, saved = route.function, route.pick(step.saved)
        if grad_enabled.get() or recorder.get() or watching.get() is not None:
            results = self._apply(step, route.vjp, saved, seeds)
        elif function.single and len(seeds) == 1:
            results = [wrap(function.run(*saved, seeds[0]._value)[0], function.single)]
        else:
            results = [*map(wrap, function.run(*saved, *map(_value_of, seeds)), function.types)]
        return results if route.vjp.all_dense else route.vjp.cotangents(results)

    def _spread(self, cotangent: Any) -> tuple[tuple[Kind, ...], Sequence[Tensor]]:
        """Return the kinds of a masked cotangent, or of several, and the tensors in them."""
        if self.function.single:
            return _MASKED, cotangent
        given: list[Kind] = []
        seeds: list[Tensor] = []
        for part in map(cotangent.get, range(len(self.reaches))):
            if part is None:
                given.append(Kind.ZERO)
            elif isinstance(part, Masked):
                given.append(Kind.MASKED)
                seeds += part
            else:
                given.append(Kind.DENSE)
                seeds.append(part)
        return tuple(given), seeds

    def _apply(
        self, step: Step, vjp: Backward, saved: Sequence[Any], seeds: Sequence[Tensor]
    ) -> list[Tensor]:
        """Call a VJP as an operator, on saved values that have the history that they had."""
        args, parents, home = [], step.parents, recorder.get()
        for index, value in zip(vjp.reads, saved):  # noqa: B905 (a keyword slows the call)
            type, position = self.graph_types[index], index - len(parents)
            if position < 0:
                history = parents[index]
            elif not self.reaches[position] or not grad_enabled.get():
                history = None
            else:
                history = twin(step) if self.function.single else result_step(step, position, type)
            args.append(wrap(value, type, history, home))
        args += seeds
        if watching.get() is None:
            return apply(vjp.function, args)
        with Setting(watching, step.notes.origin if step.notes else ""):
            return apply(vjp.function, args)


def apply(function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
    """Return the results of `function` for arguments of the types that it was made for."""
    current = recorder.get()
    if function.may_have_kinks and watching.get() is not None and _needs_probes(current, args):
        function = function.probed()
    if current is not None:
        current.count_operation()
        if origins.lines.get() is not None and current.has_lines:
            return origins.at_line(user_line(), current.call, function, args)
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
    results = [wrap(arrays[0], single)] if single else [*map(wrap, arrays, function.types)]
    if watching.get() is not None:
        _reject_nan(function, arrays)
    if True in tracked and grad_enabled.get():
        flags = tuple(tracked)
        rule = function.rules.get(flags) or function.rule(flags)
        if rule.differentiable:
            values += arrays
            rule.attach(parents, values, results)
    return results


def _needs_probes(current: Recorder | None, args: Sequence[Tensor]) -> bool:
    if not grad_enabled.get() or (current and not current.runs_at_once()):
        return False
    return any(arg._local()._step for arg in args)


def apply_to_one(function: Specialization, x: Tensor) -> Tensor:
    """Do `apply` for one argument and one result, with no loops: most calls are like this."""
    if x._home or recorder.get() or watching.get() is not None:
        return apply(function, (x,))[0]
    type, parent, step = function.types[0], x._step, None
    (result,) = function.run(x._value)
    if parent and grad_enabled.get():
        rule = function.rules.get((True,)) or function.rule((True,))
        if rule.differentiable:
            step = Step(rule, (parent,), rule.save((x._value, result)), type)
    return wrap(result, type, step)


def apply_to_two(function: Specialization, x: Tensor, y: Tensor) -> Tensor:
    """Do `apply` for two arguments and one result."""
    if x._home or y._home or recorder.get() or watching.get() is not None:
        return apply(function, (x, y))[0]
    type, left, right, step = function.types[0], x._step, y._step, None
    (result,) = function.run(x._value, y._value)
    if (left or right) and grad_enabled.get():
        tracked = (left is not None, right is not None)
        rule = function.rules.get(tracked) or function.rule(tracked)
        if rule.differentiable:
            parents = (left if rule.follows[0] else None, right if rule.follows[1] else None)
            step = Step(rule, parents, rule.save((x._value, y._value, result)), type)
    return wrap(result, type, step)


def _reject_nan(function: Specialization, arrays: Sequence[Any]) -> None:
    for index, array in enumerate(arrays):
        if np.any(np.isnan(array) & (arrays[index + 1] if index in function.masked else True)):
            origin = watching.get() or user_line()
            raise FloatingPointError(f"{function.name} gave NaN. It was called at {origin}.")
