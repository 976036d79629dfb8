"""A function with a derivative rule of the user's own."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from gradatim.autodiff.custom import CUSTOM, JvpRule
from gradatim.core.context import Setting, enable_grad, grad_enabled, recorder
from gradatim.core.conversion import taped_node
from gradatim.core.cotangents import Masked
from gradatim.core.tape import Rule, Step, next_serial
from gradatim.core.tensor import Tensor
from gradatim.eager.walk import Walk
from gradatim.func.arguments import Function, check_function, describe, matching, tensors_of
from gradatim.func.rules import Rule as Derivative, for_a_trace, for_an_operator
from gradatim.func.steps import RunsUsersRule, attach, gradients, matters_outside, variable
from gradatim.ir import INPUT, Node, Type, dependents, toposort
from gradatim.ops.comparison import where
from gradatim.ops.creation import zeros, zeros_like
from gradatim.tracing.trace import Trace
from gradatim.tracing.trees import Structure

#: The function whose rule is running, and the tangents that the rule was given.
_running: ContextVar[tuple[object, Sequence[Step]]] = ContextVar("running", default=(None, ()))


class custom_jvp:
    """Wrap `fun`, so that `defjvp` can give it the rule from which all its derivatives follow.

    The arguments at `nondiff_argnums` may be anything, and reach the rule before the others.
    """

    _SETTER = "defjvp"

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        check_function("custom_jvp", fun)
        functools.update_wrapper(self, fun, updated=())
        self._function = fun
        self._name = getattr(fun, "__name__", type(fun).__name__)
        self._fixed = sorted(nondiff_argnums)
        self._rule: Function | None = None

    def defjvp(self, jvp: Function) -> Function:
        """Set the rule `jvp(primals, tangents) -> (output, tangent)`, linear in `tangents`."""
        check_function("defjvp", jvp)
        self._rule = jvp
        return jvp

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name, args = self._name, self._positional(args, kwargs)
        free = tuple(arg for index, arg in enumerate(args) if index not in self._fixed)
        primals, structure = tensors_of(name, "an argument that is not in nondiff_argnums", free)
        if self._gets_its_own_tangents(primals):
            return self._as_a_linear_map(args)
        start = next_serial()
        # Only a value that the function closes over can now give its result a history.
        rest = iter(structure.unflatten([primal.detach() for primal in primals]))
        bare = [arg if index in self._fixed else next(rest) for index, arg in enumerate(args)]
        made, returned = tensors_of(name, "the result", self._function(*bare))
        outputs = [tensor.detach() for tensor in made]
        hidden = [y._step for y in made if matters_outside([y], start)]
        parents = [primal._step for primal in primals] + hidden
        current = recorder.get()
        # An operator's body has no tape, and any of its values may come to need a derivative.
        in_operator = current is not None and not isinstance(current, Trace)
        if grad_enabled.get() and (any(parents) or in_operator):
            fixed = [args[index] for index in self._fixed]
            rule = _Transposed(self, fixed, structure, returned, outputs)
            tracked = {index: y for index, y in enumerate(outputs) if y._type.inexact}
            if in_operator:
                inputs = [node for node in toposort(y._value for y in made) if node.op is INPUT]
                if dependents([y._value for y in made], inputs):
                    raise _closure_error(name)
                _carry(
                    for_an_operator(*rule.to_record(primals)), [x._value for x in primals], tracked
                )
                return returned.unflatten(outputs)
            recordable = not hidden and isinstance(current, Trace) and current
            if recordable and (found := for_a_trace(recordable, *rule.to_record(primals))):
                jvp_rule, read = found
                _carry(jvp_rule, [taped_node(x) for x in (*primals, *read)], tracked)
                rule.opaque = False
            attach(rule, parents, [primal._alias() for primal in primals], tracked)
        return returned.unflatten(outputs)

    def _gets_its_own_tangents(self, primals: Sequence[Tensor]) -> bool:
        function, tangents = _running.get()
        roots = [primal._step for primal in primals if primal._step]
        return function is self and bool(tangents and Walk(roots, tangents).targets)

    def _as_a_linear_map(self, args: Sequence[Any]) -> Any:
        """The rule of a linear function is the function, whose transpose only its body can give."""
        result = self._function(*args)
        if not any(y._step for y in tensors_of(self._name, "the result", result)[0]):
            raise TypeError(
                f"{self._name}: its rule calls it on a tangent, so its body needs a derivative. "
                "Write it with operators, or give it a backward step with gd.PyLayer."
            )
        return result

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            signature = inspect.signature(self._function)
        except ValueError:
            if kwargs:
                raise
            return args
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(
                f"{self._name}: the rule gets its arguments by position, so the function can't "
                f"have keyword-only ones, got {list(bound.kwargs)}."
            )
        return bound.args


def _closure_error(name: str) -> TypeError:
    return TypeError(
        f"{name}: its rule gives derivatives for its arguments only, but one is needed for a "
        "tensor that it closes over or has in nondiff_argnums. Pass that as an ordinary argument."
    )


def _carry(jvp_rule: JvpRule, primals: Sequence[Node], results: Mapping[int, Tensor]) -> None:
    """Put the rule in the graph of the traced `results`, each of which is under its index."""
    for index, y in results.items():
        assert y._home is not None
        node = Node(CUSTOM, (y._value, *primals), {"jvp_rule": jvp_rule, "index": index}, y._type)
        y._value = y._home.adopt(node)._value


class _Catcher(Rule):
    """Keeps the cotangents that reach it with their masks, which a finished gradient has lost."""

    opaque = True

    def __init__(self) -> None:
        self.caught: dict[int, Tensor | Masked] = {}

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        self.caught = cotangent
        return [None]


class _Transposed(RunsUsersRule):
    """The backward step of a `custom_jvp`: its rule is linear, so its gradient is its transpose."""

    def __init__(
        self,
        function: custom_jvp,
        fixed: Sequence[Any],
        arguments: Structure,
        returned: Structure,
        outputs: Sequence[Tensor],
    ) -> None:
        self.name = function._name
        self._function = function
        self._fixed = fixed
        self._arguments = arguments
        self._returned = returned
        self._types = [output._type for output in outputs]

    def to_record(
        self, primals: Sequence[Tensor]
    ) -> tuple[str, Hashable, Derivative, Sequence[Type]]:
        """Return the rule's name, its key, the rule itself and the types of its primals."""
        types = tuple(primal._type for primal in primals)
        key = (self._function, self._arguments, types, *map(_identity, self._fixed))
        return self.name, key, self._pushed, types

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        primals: list[Tensor] = step.saved
        if any(wanted[len(primals) :]):
            raise _closure_error(self.name)
        tangents, catcher = [zeros_like(x) for x in primals], _Catcher()
        moving = {index: tangent for index, tangent in enumerate(tangents) if wanted[index]}
        origin = variable(zeros(()))
        attach(catcher, [origin._step], None, moving)
        outputs, seeds = [], []
        with enable_grad():
            pushed = self._pushed(primals, tangents)
            for index, seed in cotangent.items():
                masked = isinstance(seed, Masked)
                outputs.append(where(seed.mask, pushed[index], 0) if masked else pushed[index])
                seeds.append(seed.value if masked else seed)
        gradients(outputs, seeds, [origin], grad_enabled.get())
        return [catcher.caught.get(index) for index in range(len(primals))]

    def _pushed(self, primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
        rule = self._function._rule
        if rule is None:
            raise TypeError(
                f"{self.name} has no derivative rule. Give it one with {self._function._SETTER}."
            )
        nests = [self._arguments.unflatten([x._alias() for x in xs]) for xs in (primals, tangents)]
        with Setting(_running, (self._function, [t._step for t in tangents if t._step])):
            pair = rule(*self._fixed, *nests)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"{self.name}: its rule must return a pair (output, tangent), got {describe(pair)}."
            )
        return matching(
            self.name, "the tangent from its rule", pair[1], self._returned, self._types
        )


def _identity(value: Any) -> Hashable:
    """Return what tells one argument in `nondiff_argnums` from another, while both are alive."""
    return repr(value) if isinstance(value, int | float | str) else id(value)
