"""Check that each row of a result depends on the same row of its inputs alone.

The primitives' axis labels prove it. Eagerly, a step that moves rows or has no graph, such as a
`PyLayer`, leaves it to a measurement.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.planner import lower
from gradatim.autodiff.requests import GRADIENT, Request
from gradatim.core.conversion import from_array
from gradatim.core.dispatch import OperatorRule
from gradatim.core.tape import RESULT, Detour, Step
from gradatim.core.tensor import Tensor
from gradatim.core.windows import WindowRule
from gradatim.eager.engine import DEPENDS_ON, Pass
from gradatim.eager.walk import Walk
from gradatim.ir import CONSTANT, Array, Function, Node, dependents, placeholder, rebuild, toposort
from gradatim.ir.graph import BUNDLE, PICK
from gradatim.static.sizing import example_of

_WEIGHTS = np.concatenate([sign * 2.0 ** np.arange(-12, 13) for sign in (1, -1)])


class Verdict(enum.Enum):
    APART = enum.auto()
    MIXED = enum.auto()
    #: The labels settle nothing, so each gradient must pass `measures_apart`.
    UNKNOWN = enum.auto()


class _RowAxis(NamedTuple):
    """Entry i along `axis` belongs to the row (i // run) % rows, as it does after a reshape."""

    axis: int
    run: int = 1


#: Where a value has the rows. `None` is a value that doesn't depend on them.
_State: TypeAlias = _RowAxis | Verdict | None
_States: TypeAlias = tuple[_State, ...]

_through: WeakKeyDictionary[Function, dict[tuple[_States, int], _States]] = WeakKeyDictionary()


def verdict_on(u: Tensor, xs: Sequence[Tensor], axes: Sequence[int]) -> Verdict:
    """Say whether the entries of `u` along each of `axes` provably stay apart."""
    if u._home:
        return Verdict.APART if _apart_in_the_graph(u, xs, axes) else Verdict.MIXED
    states = {_on_the_tape(u, xs, axis) for axis in axes}
    return next((v for v in (Verdict.MIXED, Verdict.UNKNOWN) if v in states), Verdict.APART)


def _joined(states: Sequence[_State]) -> _State:
    """Return the state of a value that has the rows from each of `states`."""
    found = set(states) - {None}
    if Verdict.UNKNOWN in found:
        found.remove(Verdict.UNKNOWN)
        return Verdict.MIXED if _joined([*found]) is Verdict.MIXED else Verdict.UNKNOWN
    return Verdict.MIXED if len(found) > 1 else next(iter(found), None)


def _follow(outputs: Sequence[Node], known: dict[Node, _State], rows: int) -> _States:
    for node in dependents(outputs, known):
        if node not in known:
            pairs = p.labelled_operands(node)
            known[node] = _joined([_moved(known.get(a), node, ls, rows) for a, ls in pairs])
    return tuple(map(known.get, outputs))


def _moved(state: _State, node: Node, labels: p.Labels, rows: int) -> _State:
    if not isinstance(state, _RowAxis):
        return state
    label = labels[state.axis]
    if label is not None and label >= 0:
        return _RowAxis(label, state.run)
    if node.op is p.reshape and node.type.size:
        stride = state.run * math.prod(node.args[0].shape[state.axis + 1 :])
        for axis, size in enumerate(node.shape):
            run, rest = divmod(stride, math.prod(node.shape[axis + 1 :]))
            if not rest and size % (run * rows) == 0:
                return _RowAxis(axis, run)
    # Rows that are moved may yet be put back, as in `u[inside] = f(x[inside])`.
    return Verdict.UNKNOWN if label is None else Verdict.MIXED


def _apart_in_the_graph(u: Tensor, xs: Sequence[Tensor], axes: Sequence[int]) -> bool:
    """Follow the rows from the seed of a backward pass, which sees through any rule."""
    assert u._home is not None
    seed = placeholder(u._type)
    nodes = [seed, *[g._value for g in _backward(u, u._home.adopt(seed), xs).values()]]
    variables = [node for x in xs if x._step for node in u._home.nodes_of(x._step)]
    # In a loop, the steps before `xs` would be lowered again for each later one.
    recent = _since_the_variables(nodes, set(variables))
    # Constants among what was left out may be what keeps the rows apart.
    return _apart_once_lowered(recent, axes) or _apart_once_lowered(nodes, axes)


def _apart_once_lowered(nodes: Sequence[Node], axes: Sequence[int]) -> bool:
    (seed, *gradients), _ = lower(example_of(nodes))
    return all(
        state in (None, _RowAxis(axis))
        for axis in axes
        for state in _follow(gradients, {seed: _RowAxis(axis)}, seed.shape[axis])
    )


def _since_the_variables(outputs: Sequence[Node], variables: set[Node]) -> list[Node]:
    """Return `outputs` with inputs in place of older values, and of gradients that are constant.

    A gradient that depends on the variables needs its whole path, so its own count as well.
    """

    def is_left_out(node: Node) -> bool:
        if node.op is CONSTANT or node.type is BUNDLE or node in varying:
            return False
        return node.serial < oldest or (node.op is PICK and node.args[0].op is GRADIENT)

    count = 0
    while count < len(variables):
        count, varying = len(variables), set(dependents(outputs, variables))
        variables = variables.union(*[Request.of(n).inputs for n in varying if n.op is GRADIENT])
    oldest = min(node.serial for node in variables)
    nodes = toposort(outputs, reads=lambda node: () if is_left_out(node) else node.args)
    return rebuild(outputs, known={n: placeholder(n.type) for n in nodes if is_left_out(n)})


def _on_the_tape(u: Tensor, xs: Sequence[Tensor], axis: int) -> _State:
    assert u._step is not None
    walk = Walk([u._step], [x._step for x in xs if x._step])
    results: dict[Step | None, _States] = {}
    for step, wanted in walk.order.items():
        rule = step.rule
        given = tuple(results.get(parent, (None,))[0] for parent in step.parents)
        if not wanted or rule is None:
            found: _States = (None,)
        elif isinstance(rule, OperatorRule):
            found = _through_operator(rule.function, given, u.shape[axis])
        elif isinstance(rule, WindowRule):
            found = _through_operator(rule.as_operator(), given, u.shape[axis])
        elif rule is RESULT:
            (call,) = step.parents
            assert call is not None
            found = (results[call][step.saved if isinstance(call.rule, OperatorRule) else 0],)
        elif type(rule) is Detour:
            found = (_joined(given),)
        elif rule is DEPENDS_ON:
            # A gradient's first parent is its value. It only counts as depending on the rest.
            found = given[:1]
        else:
            found = (Verdict.MIXED if Verdict.MIXED in given else Verdict.UNKNOWN,)
        results[step] = (_joined([_RowAxis(axis), *found]),) if step in walk.targets else found
    return _joined([_RowAxis(axis), results[u._step][0]])


def _through_operator(function: Function, given: _States, rows: int) -> _States:
    known, key = _through.setdefault(function, {}), (given, rows)
    if key not in known:
        graph = function.graph
        sources = {node: state for node, state in zip(graph.inputs, given, strict=True) if state}
        known[key] = _follow(graph.outputs, dict(sources), rows)
    return known[key]


def measures_apart(u: Tensor, xs: Sequence[Tensor]) -> bool:
    """Whether weighting the rows of the eager column `u` weights those of its gradients alike.

    The weights are powers of two, so that the two agree to the last bit unless rows interact.
    There is a pass for each digit of a row's number, so every two rows differ in some pass.
    """
    plain = _backward(u, from_array(np.ones(u.shape, u.dtype)), xs)
    generator = np.random.default_rng(0)
    numbers = generator.permutation(u.size).reshape(u.shape)
    while numbers.any():
        numbers, digits = np.divmod(numbers, len(_WEIGHTS))
        weights = generator.permutation(_WEIGHTS)[digits]
        weighted = _backward(u, from_array(weights.astype(u.dtype)), xs)
        for step, gradient in plain.items():
            if not _agree(weighted[step]._value, weights, gradient._value, u.dtype):
                return False
    return True


def _agree(weighted: Array, weights: Array, expected: Array, dtype: np.dtype) -> bool:
    limits = min(np.finfo(expected.dtype), np.finfo(dtype), key=lambda found: found.bits)
    with np.errstate(all="ignore"):
        actual = weighted / weights
        slack = 8 * limits.eps * np.abs(expected) + np.sqrt(limits.tiny)
        return not np.any((np.abs(actual - expected) > slack) & np.isfinite(actual))


def _backward(u: Tensor, seed: Tensor, xs: Sequence[Tensor]) -> dict[Step, Tensor]:
    """Run a pass that no hook sees, and that frees nothing."""
    plan = Pass([u], [seed], [x._step for x in xs if x._step], retain_graph=True)
    walk = plan.walk()
    return replace(plan, muted=walk.order).run(walk) if walk.targets else {}
