"""Operations whose backward step the user writes."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gradatim.core.context import grad_enabled, no_grad, recorder, user_line, with_value
from gradatim.core.conversion import make_result
from gradatim.core.dispatch import watching
from gradatim.core.exits import dropped
from gradatim.core.foreign import lacks
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor
from gradatim.eager.intermediates import Intermediates
from gradatim.eager.walk import as_gradient, dense
from gradatim.ir import Type
from gradatim.ir.graph import BUNDLE


@lacks({"saved_tensors": "Call ctx.saved_tensor()."})
class PyLayerContext:
    """Carries what a `PyLayer`'s `forward` leaves for its `backward`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        #: For each argument of `forward`, whether this pass needs its gradient.
        self.needs_input_grad = needs_input_grad
        self._saved: Sequence[Any] = ()
        self._materialize = True
        self._intermediates: Intermediates | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`. Higher derivatives pass through them."""
        self._saved = [t._local()._alias() if isinstance(t, Tensor) else t for t in tensors]

    def saved_tensor(self) -> tuple[Any, ...]:
        """Return what `save_for_backward` was given."""
        return tuple(t._alias() if isinstance(t, Tensor) else t for t in self._saved)

    def set_materialize_grads(self, flag: bool) -> None:
        """Choose whether a missing gradient reaches `backward` as zeros (the default) or `None`."""
        self._materialize = flag

    def _tensors(self) -> dict[Hashable, Tensor]:
        """Return each floating-point tensor that is kept, by its position or its attribute."""
        kept: list[tuple[Hashable, Any]] = [*enumerate(self._saved), *vars(self).items()]
        return {place: t._local() for place, t in kept if isinstance(t, Tensor) and t._type.inexact}


class PyLayer:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *grads)`; call `apply`.

    `backward` gets a gradient for each tensor that `forward` returned. It returns one for each
    argument, or for each tensor among them, with `None` where there is none.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A PyLayer must define forward(ctx, *args).")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("A PyLayer must define backward(ctx, *grads).")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and put `backward` on the tape."""
        if current := recorder.get():
            current.require_tape("apply a PyLayer")
        nested = [kwargs, *[arg for arg in args if not isinstance(arg, Tensor)]]
        if grad_enabled.get() and any(tensor.requires_grad for tensor in _tensors_in(nested)):
            raise TypeError(
                f"{cls.__name__}.apply: a tensor that needs a gradient must be a positional "
                "argument of its own, or backward couldn't return one for it."
            )
        inputs = [arg._local() if isinstance(arg, Tensor) else None for arg in args]
        parents = [t._step if t is not None and grad_enabled.get() else None for t in inputs]
        ctx = PyLayerContext(tuple(parent is not None for parent in parents))
        given = [arg if t is None else t._alias() for arg, t in zip(args, inputs, strict=True)]
        with no_grad():
            returned = cls.forward(ctx, *args, **kwargs)
        several = isinstance(returned, list | tuple)
        values = list(returned) if several else [returned]
        made = [value._local() for value in values if isinstance(value, Tensor)]
        outputs = [tensor.detach() for tensor in made]
        if any(parents):
            if not made:
                raise TypeError(
                    f"{cls.__name__}.forward must return a tensor, or a tuple with tensors in it, "
                    f"got {type(returned).__name__}. Convert an array with gd.to_tensor."
                )
            rule = _PyLayerRule(cls, inputs, made, ctx)
            ctx._intermediates = _intermediates(cls, ctx, given, kwargs, rule.saved_outputs)
            call = Step(rule, parents, ctx, BUNDLE)
            for index, output in enumerate(outputs):
                if output._type.inexact:
                    make_result(output, call, index)
        rest = iter(outputs)
        values = [next(rest) if isinstance(value, Tensor) else value for value in values]
        return (values if isinstance(returned, list) else tuple(values)) if several else values[0]


def _intermediates(
    layer: type[PyLayer],
    ctx: PyLayerContext,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outputs: Container[Hashable],
) -> Intermediates | None:
    """Return the rule for the tensors in `ctx` that are neither arguments nor saved `outputs`."""
    needs, given = ctx.needs_input_grad, {id(t._value) for t in args if isinstance(t, Tensor)}

    def forward(args: list[Any]) -> tuple[dict[Hashable, Tensor], list[Tensor]]:
        again = PyLayerContext(needs)
        returned = layer.forward(again, *args, **kwargs)
        return again._tensors(), list(_tensors_in([returned]))

    kept = {
        place: t._alias()
        for place, t in ctx._tensors().items()
        if not t._step and place not in outputs and id(t._value) not in given
    }
    return Intermediates(layer.__name__, forward, args, kept) if kept else None


def _tensors_in(values: list[Any]) -> Iterator[Tensor]:
    while values:
        value = values.pop()
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            values += value.values() if isinstance(value, dict) else value


class _PyLayerRule(Rule):
    opaque = True

    def __init__(
        self,
        layer: type[PyLayer],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        ctx: PyLayerContext,
    ) -> None:
        self.name = layer.__name__
        self.layer = layer
        self.origin = user_line()
        self.inputs: list[Type | None] = [None if t is None else t._type for t in inputs]
        self.outputs = [t._type for t in outputs]
        made = {id(t._value): i for i, t in enumerate(outputs) if t._type.inexact and not t._step}
        #: Which saved tensors are outputs. They get their history late, or it would be a cycle.
        self.saved_outputs = {
            position: made[id(t._value)]
            for position, t in enumerate(ctx._saved)
            if isinstance(t, Tensor) and not t._step and id(t._value) in made
        }

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        kept: PyLayerContext = step.saved
        ctx = PyLayerContext(wanted)
        vars(ctx).update(vars(kept), needs_input_grad=wanted)
        ctx._saved = [
            make_result(t.detach(), step, self.saved_outputs[i]) if i in self.saved_outputs else t
            for i, t in enumerate(kept._saved)
        ]
        if kept._intermediates and grad_enabled.get():
            found = kept._intermediates.with_history(step.parents)
            ctx._saved = [found.get(index, t) for index, t in enumerate(ctx._saved)]
            vars(ctx).update({name: t for name, t in found.items() if isinstance(name, str)})
        grads = [
            dense(cotangent.get(i), type)._alias() if i in cotangent or ctx._materialize else None
            for i, type in enumerate(self.outputs)
        ]
        lost: list[Step | None] = []
        returned = with_value(dropped, lost, self.layer.backward, ctx, *grads)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        tensors = [index for index, type in enumerate(self.inputs) if type]
        if len(results) not in (len(self.inputs), len(tensors)):
            raise ValueError(
                f"{self.name}.backward must return {len(tensors)} gradients, one for each tensor "
                f"that forward took, got {len(results)}. Return None where there is none."
            )
        places = range(len(results)) if len(results) == len(self.inputs) else tensors
        gradients: list[Tensor | None] = [None] * len(self.inputs)
        for index, result in zip(places, results, strict=True):
            type = self.inputs[index]
            if result is not None and type and wanted[index]:
                what = f"{self.name}.backward: the gradient for argument {index}"
                gradients[index] = gradient = as_gradient(result, type, what)
                detecting = watching.get() is not None and gradient._home is None
                if detecting and np.isnan(gradient._value).any():
                    raise FloatingPointError(f"{what} has NaN. It was called at {self.origin}.")
                if any(lost):
                    gradients[index] = _Incomplete(self.name).of(gradient, lost)
        return gradients


class _Incomplete(Rule):
    """A gradient that may depend on tensors in ways that the tape hasn't seen."""

    opaque = True
    consumable = False

    def __init__(self, name: str) -> None:
        self.name = name

    def of(self, gradient: Tensor, lost: Sequence[Step | None]) -> Tensor:
        call = Step(self, [gradient._step, *lost], None, BUNDLE)
        return make_result(gradient.detach(), call, 0)

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        if any(wanted[1:]):
            raise RuntimeError(
                f"{self.name}.backward computes with numbers from numpy() or item(), so it has no "
                "derivative. Write it with operators or another PyLayer, or take those numbers "
                "from detach() if they count as constants."
            )
        return (cotangent[0],)
