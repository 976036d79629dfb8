"""Append derivatives to the program that is being recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.requests import Request
from gradatim.core.context import enable_grad, user_line
from gradatim.core.conversion import as_tensor, fresh, taped_node
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.eager.walk import Walk
from gradatim.ir import BOOL, Node, dependents, toposort
from gradatim.ir.sizes import may_equal
from gradatim.ops.creation import ones_like
from gradatim.ops.manipulation import broadcast_to
from gradatim.static.linearity import check_linear
from gradatim.static.program import guarded
from gradatim.static.recording import TRANSFORMED, ProgramTrace
from gradatim.static.tangents import record_tangents

Variables = Tensor | Iterable[Tensor]


def gradients(
    targets: Variables,
    inputs: Variables,
    target_gradients: Any = None,
    no_grad_set: Variables | None = None,
) -> list[Any]:
    """Append the gradient of `targets` for each of `inputs`, and return them in a list.

    `target_gradients` weights each target, by ones where it is missing. No gradient reaches or
    passes a variable in `no_grad_set`. An input that none reaches gets `None`.
    """
    recording = guarded("gradients").recording
    with recording.all_or_nothing(), enable_grad():
        ys = _variables(recording, "gradients: targets", targets)
        xs = _variables(recording, "gradients: inputs", inputs)
        stops = _listed(() if no_grad_set is None else no_grad_set)
        stops = _variables(recording, "gradients: no_grad_set", stops) if stops else []
        _require_history("gradients: inputs", xs)
        _require_whole_history("gradients: inputs", xs, ys)
        seeds = _seeds("gradients: target_gradients", target_gradients, ys, weights=True)
        pairs = zip(seeds, ys, strict=True)
        seeds = [s if s.shape == y.shape else broadcast_to(s, y.shape) for s, y in pairs]
        stopped = set(stops)
        free = [x for x in dict.fromkeys(xs) if x not in stopped]
        if not free:
            return [None] * len(xs)
        found = grad(ys, free, seeds, create_graph=True, allow_unused=True, no_grad_vars=stops)
        return list(map(dict(zip(free, found, strict=True)).get, xs))


def forward_grad(outputs: Variables, inputs: Variables, grad_inputs: Any = None) -> list[Tensor]:
    """Append the derivative of each of `outputs`, as `inputs` move along `grad_inputs`.

    A missing direction is ones.
    """
    names = ("forward_grad", "inputs", "outputs", "grad_inputs")
    return _linearize(inputs, outputs, grad_inputs, *names)[1]


def linearize(
    xs: Variables, ys: Variables, xs_dot: Any = None
) -> tuple[list[Tensor], list[Tensor]]:
    """Append the forward-mode graph of `ys`, which is linear in `xs_dot`.

    Return `(xs_dot, ys_dot)`. A missing seed is ones.
    """
    return _linearize(xs, ys, xs_dot, "linearize", "xs", "ys", "xs_dot")


def _linearize(
    inputs: Variables, outputs: Variables, given: Any, caller: str, *names: str
) -> tuple[list[Tensor], list[Tensor]]:
    recording = guarded(caller).recording
    of_xs, of_ys, of_seeds = (f"{caller}: {name}" for name in names)
    with recording.all_or_nothing(), enable_grad():
        xs, ys = _variables(recording, of_xs, inputs), _variables(recording, of_ys, outputs)
        _require_history(of_xs, xs)
        _require_whole_history(of_xs, xs, ys)
        cuts, read = _path(recording, caller, ys, xs)
        seeds = _transposable(recording, _seeds(of_seeds, given, xs))
        pairs = [
            (_fitted(seed, x), node)
            for x, seed in zip(xs, seeds, strict=True)
            for node in _versions(recording, x)
        ]
        directions, sources = [seed for seed, _ in pairs], [x for _, x in pairs]
        nodes = record_tangents(Request([taped_node(y) for y in ys], directions, sources, cuts))
        return seeds, [
            _result(recording, n, [y, *seeds], read) for n, y in zip(nodes, ys, strict=True)
        ]


def transpose(
    ys_dot: Variables, xs_dot: Variables, ys_bar: Any = None, retain_fwd: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Append the transpose of the linear map from `xs_dot` to `ys_dot`.

    Return `(ys_bar, xs_bar)`. A missing seed is ones. Unless `retain_fwd`, the forward tangents
    leave the program.
    """
    recording = guarded("transpose").recording
    with recording.all_or_nothing(), enable_grad():
        ys = _variables(recording, "transpose: ys_dot", ys_dot)
        xs = _variables(recording, "transpose: xs_dot", xs_dot)
        _require_history("transpose: xs_dot", xs, recording.seeds)
        cuts, read = _path(recording, "transpose", ys, xs)
        outputs, inputs = [taped_node(y) for y in ys], [x._value for x in xs]
        check_linear(outputs, inputs, cuts)
        seeds = _transposable(recording, _seeds("transpose: ys_bar", ys_bar, ys))
        # A linear map is its own derivative, so its transpose is its gradient.
        nodes = Request(outputs, list(map(_fitted, seeds, ys)), inputs, cuts).record(
            user_line(), True
        )
        results = [_result(recording, node, [*ys, *seeds], read) for node in nodes]
        if not retain_fwd:
            kept = {*inputs, *toposort(seed._value for seed in seeds)}
            recording.removed.update(set(dependents(outputs, inputs)) - kept)
        return seeds, results


def _listed(value: Any) -> list[Any]:
    single = isinstance(value, Tensor | np.ndarray) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def _variables(recording: ProgramTrace, what: str, value: Any) -> list[Tensor]:
    items = _listed(value)
    if not items:
        raise ValueError(f"{what} is empty. Name at least one variable.")
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(f"{what}[{index}] must be a variable, got {type(item).__name__}.")
        if item._home is not None:
            recording.node_of(item, f"{what}[{index}]")
        if not item._type.inexact:
            raise TypeError(f"{what}[{index}] is {item._type}, and so has no derivative.")
    return [item._local() for item in items]


def _require_history(what: str, xs: Sequence[Tensor], exempt: Iterable[Node] = ()) -> None:
    for index, x in enumerate(xs):
        if x._step is None and x._value not in exempt:
            raise ValueError(
                f"{what}[{index}] ({x._type}) has stop_gradient=True. Set it to False before "
                "computing from it."
            )


def _require_whole_history(what: str, xs: Sequence[Tensor], ys: Sequence[Tensor]) -> None:
    """Raise if `ys` read a feed among `xs` before its history began. That part would be missed."""
    declared = guarded(what).declared
    leaves = {
        x._value: x._value.args[0]
        for x in xs
        if x._value.op is p.stop_gradient and declared.get(x._value.args[0]) is x
    }

    def reads(node: Node) -> Sequence[Node]:
        return () if node.type.dtype == BOOL else node.args

    reached = set(toposort([y._value for y in ys], leaves, reads)) if leaves else set()
    for index, x in enumerate(xs):
        if leaves.get(x._value) in reached:
            raise ValueError(
                f"{what}[{index}] ({x._type}) was used while it had stop_gradient=True, so its "
                "derivative would miss that part. Set it to False before computing from it."
            )


def _seeds(what: str, given: Any, likes: Sequence[Tensor], weights: bool = False) -> list[Tensor]:
    items = [None] * len(likes) if given is None else _listed(given)
    if len(items) != len(likes):
        raise ValueError(
            f"{what} has {len(items)} entries, not {len(likes)}. Give one for each variable, "
            "with None for ones."
        )
    seeds = []
    for index, (item, like) in enumerate(zip(items, likes, strict=True)):
        if weights and item is None and like.dtype.kind == "c":
            raise TypeError(
                f"{what}[{index}] is needed, as the target is complex ({like._type}). Give it, or "
                "differentiate the real and imaginary parts apart."
            )
        seed = ones_like(like) if item is None else as_tensor(item, like.dtype)._local()
        if seed.ndim != like.ndim or not all(map(may_equal, seed.shape, like.shape)):
            raise ValueError(f"{what}[{index}] must have the shape {like.shape}, got {seed.shape}.")
        seeds.append(seed)
    return seeds


def _fitted(seed: Tensor, like: Tensor) -> Node:
    return p.fit(seed._value, shape=like.shape)


def _transposable(recording: ProgramTrace, seeds: list[Tensor]) -> list[Tensor]:
    """Give each seed that has no history a node of its own, which `transpose` can then name."""
    for seed in seeds:
        if seed._step is None and seed._value not in recording.seeds:
            seed._value = fresh(seed._value)
            recording.values[seed._value] = None
            recording.seeds.add(seed._value)
    return seeds


def _path(
    recording: ProgramTrace, caller: str, ys: Sequence[Tensor], xs: Sequence[Tensor]
) -> tuple[list[Node], list[Step | None]]:
    """Return where `stop_gradient` now cuts the way from `xs` to `ys`, and what its rules read."""
    walk = Walk([y._step for y in ys if y._step], [x._step for x in xs if x._step])
    for step, passes in walk.order.items():
        if passes and step.rule and (step.rule.opaque or step in recording.opaque):
            raise TypeError(
                f"{caller}: {step.rule.name} lies on the path, and has only a backward rule. "
                "Use gradients, or write it with operators."
            )
    read = [s for step, passes in walk.order.items() if passes for s in (step, *step.parents)]
    return [node for step in walk.cuts for node in recording.nodes_of(step)], read


def _versions(recording: ProgramTrace, x: Tensor) -> list[Node]:
    assert x._step is not None
    return recording.nodes_of(x._step)


def _result(
    recording: ProgramTrace, node: Node, sources: Sequence[Tensor], read: Sequence[Step | None]
) -> Tensor:
    result = recording.adopt(node)
    parents = dict.fromkeys([*[source._step for source in sources], *read])
    result._step = Step(TRANSFORMED, list(parents), None, node.type)
    recording.bind(result._step, node)
    return result
