"""`grad` and `backward`: their arguments, and where their results go."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim.core.context import no_grad, recorder
from gradatim.core.foreign import refuses_functions
from gradatim.core.methods import table
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.eager.engine import Pass
from gradatim.eager.walk import as_gradient, owner_of
from gradatim.ir.locks import Lock
from gradatim.ops.creation import ones

Tensors = Tensor | Sequence[Tensor]

#: Threads may add to the `.grad` of one parameter.
accumulating = Lock()

_NO_HISTORY = (
    "They have no history: compute them outside no_grad or under enable_grad, and any gradient "
    "among them with create_graph=True. "
)
_A_PART = (
    "A slice or a reshape is a new tensor: differentiate for the one that it was taken from, and "
    "take the same part of the gradient. "
)


class NoHistory(ValueError):
    """The tape doesn't lead from an output to what it is to be differentiated for."""


def _tensors(caller: str, name: str, value: Any) -> list[Tensor]:
    items = (
        [value]
        if isinstance(value, Tensor | np.ndarray) or not hasattr(value, "__iter__")
        else list(value)
    )
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(
                f"{caller}: {name}[{index}] must be a tensor, got {type(item).__name__}."
            )
    return [item._local() for item in items]


def _targets(caller: str, inputs: Sequence[Tensor]) -> list[Step]:
    if not inputs:
        raise ValueError(f"{caller}: inputs is empty. Name at least one tensor.")
    steps: dict[Step, int] = {}
    for index, tensor in enumerate(inputs):
        if not tensor._type.inexact:
            raise TypeError(
                f"{caller}: inputs[{index}] is {tensor._type}, and only floating-point tensors "
                "have gradients."
            )
        if tensor._step is None:
            raise ValueError(
                f"{caller}: inputs[{index}] ({tensor._type}) has stop_gradient=True. Set it to "
                "False before computing the outputs."
            )
        if steps.setdefault(tensor._step, index) != index:
            first = steps[tensor._step]
            raise ValueError(f"{caller}: inputs[{index}] repeats inputs[{first}]. Name each once.")
    return list(steps)


def _seed(output: Tensor, given: Any, what: str) -> Tensor:
    if given is not None:
        return as_gradient(given, output._type, what)
    if output.dtype.kind == "c":
        raise TypeError(
            f"{what} is needed, as the output is complex ({output._type}): ones would give the "
            "gradient of its real part alone. Differentiate gd.real and gd.imag of it apart, or a "
            "real loss."
        )
    if output._home:
        return ones(output.shape, output.dtype)
    return wrap(np.ones(output.shape, output.dtype), output._type)


@refuses_functions
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Tensors | None = None,
) -> list[Any]:
    """Return the gradient of `outputs` for each of `inputs`, in a list. No `.grad` changes.

    `grad_outputs` weights each output, by ones where it is missing. With `create_graph` the
    gradients can be differentiated in turn. The graph is freed unless `retain_graph`, which
    defaults to `create_graph`. No gradient passes through a tensor in `no_grad_vars`. An input
    that the outputs don't depend on raises `ValueError`, or gives `None` with `allow_unused`.
    """
    if not only_inputs:
        raise ValueError("grad: only_inputs=False is not supported. To fill .grad, use backward.")
    ys, xs = _tensors("grad", "outputs", outputs), _tensors("grad", "inputs", inputs)
    if not ys:
        raise ValueError("grad: outputs is empty. Name at least one tensor.")
    for index, y in enumerate(ys):
        if not y._type.inexact:
            raise TypeError(
                f"grad: outputs[{index}] is {y._type}, and only floating-point tensors can be "
                "differentiated."
            )
    targets = _targets("grad", xs)
    if grad_outputs is None:
        grad_outputs = [None] * len(ys)
    elif not isinstance(grad_outputs, list | tuple):
        grad_outputs = [grad_outputs]
    if len(grad_outputs) != len(ys):
        raise ValueError(
            f"grad: grad_outputs has {len(grad_outputs)} entries for {len(ys)} outputs. Give one "
            "for each, with None for ones."
        )
    seeds = [_seed(y, grad_outputs[i], f"grad: grad_outputs[{i}]") for i, y in enumerate(ys)]
    stops = () if no_grad_vars is None else _tensors("grad", "no_grad_vars", no_grad_vars)
    retain = create_graph if retain_graph is None else retain_graph
    plan = Pass(ys, seeds, targets, [t._step for t in stops if t._step], retain, create_graph)
    walk = plan.walk()
    if current := recorder.get():
        current.asked.update(targets)
    for index, step in enumerate(targets):
        if step not in walk.targets and not allow_unused:
            cause = _NO_HISTORY if not plan.roots() else _A_PART if xs[index]._view else ""
            raise NoHistory(
                f"grad: inputs[{index}] ({step.type}) is not used to compute the outputs. "
                f"{cause}Pass allow_unused=True to get None for it."
            )
    gradients = plan.run(walk)
    return [gradients.get(step) for step in targets]


def backward(output: Tensor, grad_tensor: Any, retain_graph: bool, inputs: Tensors | None) -> None:
    """Do `Tensor.backward`."""
    output = output._local()
    if output._step is None:
        raise RuntimeError(
            f"backward: this tensor ({output._type}) has no history. Set stop_gradient = False on "
            "what it is computed from, and compute it outside no_grad."
        )
    named = None if inputs is None else _tensors("backward", "inputs", inputs)
    targets = None if named is None else _targets("backward", named)
    plan = Pass(
        [output], [_seed(output, grad_tensor, "backward: grad_tensor")], targets, (), retain_graph
    )
    walk = plan.walk()
    owners = {t._step: t for t in named} if named else {s: owner_of(s) for s in walk.targets}
    if current := recorder.get():
        current.asked.update(targets or walk.targets)
        current.swept.update(() if targets else walk.targets)
    # Every gradient is there before any `.grad` changes, so an error changes none.
    for step, gradient in plan.run(walk).items():
        owner = owners[step]
        assert owner is not None
        with accumulating.held:
            known = owner.grad
            if known is not None:
                with no_grad():
                    gradient = known + gradient
            owner._set_grad(gradient)


table.provide(backward=backward)
