"""A function with a backward rule of the user's own: a `custom_jvp` whose rule is its transpose."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from gradatim import primitives as p
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control.reverse_only import REVERSE_ONLY
from gradatim.core.context import Setting, enable_grad, on_write, repeating, user_line, with_value
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Function, check_function, describe, matching, tensors_of
from gradatim.func.bodies import Recorded, run
from gradatim.func.custom import custom_jvp
from gradatim.func.subtrace import Subtrace
from gradatim.ir import Node, placeholder, rebuild
from gradatim.ir.bodies import body_of
from gradatim.ops.creation import zeros_like
from gradatim.static.linearity import check_linear
from gradatim.tracing.trees import flatten


class custom_vjp(custom_jvp):
    """Wrap `fun`, so that `defvjp` can give it a backward function.

    The arguments at `nondiff_argnums` may be anything, and reach `bwd` before its others.

    >>> clipped = gd.func.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (gd.clip(g, -1, 1),))
    >>> gd.func.grad(lambda x: 5 * clipped(x))(2.0).item()
    1.0
    """

    _SETTER = "defvjp"

    def __init__(self, f: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        check_function("custom_vjp", f)
        super().__init__(f, nondiff_argnums)
        self._written: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = on_write.get()

        def note(tensor: Tensor) -> None:
            if outer:
                outer(tensor)
            self._written[id(tensor)] = tensor

        return with_value(on_write, note, functools.partial(super().__call__, *args, **kwargs))

    def _refuse_second_write(self, earlier: Mapping[int, Tensor], tensor: Tensor) -> None:
        if id(tensor) in earlier:
            raise TypeError(
                f"{user_line()}: the fwd of {self._name} runs after the function, so this tensor "
                f"({tensor._type}) would be written twice. Update it outside both."
            )

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set `fwd(*args) -> (output, residuals)` and `bwd(residuals, cotangent) -> gradients`.

        `gradients` is a tuple, with an entry or `None` for each argument.
        """
        check_function("defvjp", fwd)
        check_function("defvjp", bwd)
        self._forward, self._backward, self._rule = fwd, bwd, self._transposed

    def _transposed(self, *given: Any) -> tuple[Any, Any]:
        *fixed, primals, tangents = given
        name, args = self._name, list(primals)
        for index, arg in zip(self._fixed, fixed, strict=True):
            args.insert(index, arg)
        with Setting(on_write, functools.partial(self._refuse_second_write, self._written.copy())):
            pair = with_value(repeating, name, self._forward, *args)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"{name}: fwd must return a pair (output, residuals), got {describe(pair)}."
            )
        outputs, structure = tensors_of(name, "the output of fwd", pair[0])
        trace = Subtrace(f"the bwd of {name}", unknown="is a cotangent")
        seeds = [trace.argument(y._type) for y in outputs]
        with trace.recording(), enable_grad():
            cotangent = structure.unflatten([local.copy() for _, local in seeds])
            gradients = self._gradients(self._backward(*fixed, pair[1], cotangent), primals)
        pairs = zip(gradients, flatten(tangents)[0], strict=True)
        moving = [(gradient, t) for gradient, t in pairs if t._type.inexact]
        recorded = Recorded(trace, [gradient for gradient, _ in moving]).require_a_graph()
        cotangents = [recorded.node(input) for input, _ in seeds]
        operands = {recorded.node(x): x.outer for x in recorded.inputs if not x.varies}
        residuals, nodes = list(operands), [placeholder(t._type) for _, t in moving]
        operands.update(zip(nodes, [t for _, t in moving], strict=True))
        found = _transpose_of(recorded.outputs, residuals, cotangents, nodes)
        return pair[0], structure.unflatten(run(name, operands, found))

    def _gradients(self, returned: Any, primals: Sequence[Any]) -> list[Tensor]:
        if not isinstance(returned, tuple | list) or len(returned) != len(primals):
            raise TypeError(
                f"{self._name}: bwd must return a tuple with a gradient for each of the "
                f"{len(primals)} arguments, got {describe(returned)}."
            )
        found = []
        for index, (gradient, primal) in enumerate(zip(returned, primals, strict=True)):
            leaves, structure = flatten(primal)
            if gradient is None or not any(x._type.inexact for x in leaves):
                found += [zeros_like(x) for x in leaves]
            else:
                what, types = f"gradient {index} from bwd", [x._type for x in leaves]
                found += matching(self._name, what, gradient, structure, types)
        return found


def _transpose_of(
    gradients: Sequence[Node], residuals: list[Node], cotangents: list[Node], tangents: list[Node]
) -> list[Node]:
    """Return the tangent of each output, given the graph of the backward function."""
    # A user's gradients are conjugates, and a transpose is not.
    own = [placeholder(x.type) for x in cotangents]
    known = dict(zip(cotangents, map(_conjugate, own), strict=True))
    pulled = list(map(_conjugate, rebuild(gradients, known=known)))
    try:
        check_linear(pulled, [x for x in own if x.type.inexact], ())
    except TypeError:
        body = body_of([*residuals, *own], pulled)
        return p.results(REVERSE_ONLY(*residuals, *tangents, body=body))
    # Linearizing spells it in primitives that have a transpose, as a quotient hasn't.
    seeds = {x: placeholder(x.type) for x in own}
    linear = linearize(pulled, {x: seed for x, seed in seeds.items() if x.type.inexact})
    zeros = {x: p.full(x.type, 0) for x in own}
    linear = [y and rebuild([y], known=zeros)[0] for y in linear]
    found = transpose(linear, list(map(Cotangent, tangents)), list(seeds.values()))
    return [c.dense() if c else p.full(x.type, 0) for c, x in zip(found, own, strict=True)]


def _conjugate(x: Node) -> Node:
    return p.conj(x) if x.dtype.kind == "c" else x
