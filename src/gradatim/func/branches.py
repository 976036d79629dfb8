"""`cond`, `switch` and `checkpoint`: record each branch, and choose one when they run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradatim.control import switches
from gradatim.core.conversion import as_tensor
from gradatim.core.floats import TracedNumber
from gradatim.core.tensor import Tensor
from gradatim.eager.walk import identified
from gradatim.func.arguments import Function, check_function, sketch
from gradatim.func.bodies import (
    Recorded,
    converted,
    dtype_of,
    is_weak,
    leaf_tensor,
    place,
    run,
    write_back,
)
from gradatim.func.subtrace import Input, Subtrace
from gradatim.ir import Node, placeholder, rebuild
from gradatim.ops.creation import zeros
from gradatim.ops.extrema import clip
from gradatim.tracing.trees import flatten


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """Return `true_fun(*operands)` if the scalar `pred` is true, and else `false_fun(*operands)`.

    Both are recorded, and must give results of the same types. Only one is computed.

    >>> gd.func.cond(gd.to_tensor(-4.0) > 0, gd.sqrt, gd.abs, gd.to_tensor(-4.0)).item()
    4.0
    """
    flag = _scalar("cond", "pred", pred, "biuf")
    branches = {"false_fun": false_fun, "true_fun": true_fun}
    return _switch("cond", flag.astype("bool").astype("int64"), branches, operands)


def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """Return `branches[index](*operands)`. An index out of range takes the nearest branch.

    >>> gd.func.switch(7, [gd.sin, gd.cos], gd.to_tensor(0.0)).item()
    1.0
    """
    named = {f"branches[{number}]": branch for number, branch in enumerate(branches)}
    if not named:
        raise ValueError("switch: there must be at least one branch.")
    chosen = _scalar("switch", "index", index, "iu")
    chosen = clip(chosen, 0, min(len(named) - 1, np.iinfo(chosen.dtype).max)).astype("int64")
    return _switch("switch", chosen, named, operands)


def checkpoint(f: Function) -> Function:
    """Return `f`, with its inside computed again in the backward pass instead of being kept.

    Its Python runs only once for a call, so its writes and its draws happen once too.

    >>> gd.func.grad(gd.func.checkpoint(lambda x: gd.sin(gd.sin(x))))(0.0).item()
    1.0
    """
    check_function("checkpoint", f)

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        trace = Subtrace("checkpoint")
        with trace.recording(may_write=True):
            leaves, structure = flatten(f(*args, **kwargs))
            traced = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            tensors = [leaf._local() for leaf in traced]
        recorded = Recorded(trace, tensors)
        if recorded.staged.opaque:
            # Its backward pass computes the inside again too, on the tape.
            results = recorded.staged()
            write_back([outer for outer, _ in trace.writes], results[len(tensors) :])
        else:
            results = _choose("checkpoint", zeros((), "int64"), [recorded], [recorded.outputs])
        for result, leaf in zip(results, traced, strict=False):
            if isinstance(leaf, TracedNumber) and result._home:
                result.__class__ = type(leaf)
        rest = iter(results)
        return structure.unflatten([next(rest) if isinstance(x, Tensor) else x for x in leaves])

    return checkpointed


def _scalar(name: str, what: str, value: Any, kinds: str) -> Tensor:
    tensor = leaf_tensor(name, what, value)
    if tensor.ndim or tensor.dtype.kind not in kinds:
        raise TypeError(
            f"{name}: {what} must be one {'boolean' if 'b' in kinds else 'integer'}, got "
            f"{tensor._type}. To choose for each entry, use gd.where or vmap."
        )
    return tensor.detach()


def _switch(name: str, index: Tensor, branches: dict[str, Function], operands: Any) -> Any:
    for function in branches.values():
        check_function(name, function)
    made = [_Branch(name, label, branch, operands) for label, branch in branches.items()]
    structure = made[0].structure
    for branch in made:
        branch.arrange_as(made[0])
    for position in range(structure.num_leaves):
        lead = min(made, key=lambda branch: branch.rank(position))
        for branch in made:
            branch.match(position, lead)
    recorded = [Recorded(branch.trace, branch.tensors).require_a_graph() for branch in made]
    outputs = [
        list(map(converted, r.outputs, b.dtypes)) for r, b in zip(recorded, made, strict=True)
    ]
    return structure.unflatten(_choose(name, index, recorded, outputs))


class _Branch:
    """The record of one function of a `cond` or a `switch`."""

    def __init__(self, name: str, label: str, function: Callable[..., Any], operands: Any) -> None:
        self._name, self._label = name, label
        self.trace = Subtrace(name)
        leaves, nest = flatten(operands)
        with self.trace.recording(may_write=True):
            leaves, self.structure = flatten(function(*nest.unflatten(list(map(_own, leaves)))))
            self._pairs = [(x, leaf_tensor(name, f"the result of {label}", x)) for x in leaves]
        self.tensors: list[Tensor] = []
        self.dtypes: list[Any] = []

    def arrange_as(self, first: _Branch) -> None:
        """Put the leaves in the order of `first`, whose dictionaries may have another."""
        places = self.structure.unflatten(range(len(self._pairs)))
        try:
            order: list[Any] = first.structure.flatten_up_to(places)
        except ValueError:
            order = [None]
        if not all(type(position) is int for position in order):
            raise TypeError(
                f"{self._name}: {first._label} returns {sketch(first.structure)}, but "
                f"{self._label} returns {sketch(self.structure)}. They must be nested alike."
            )
        self._pairs, self.structure = [self._pairs[i] for i in order], first.structure

    def rank(self, position: int) -> tuple[bool, int]:
        """A tensor decides the dtype of a result, or else the number of the widest kind."""
        leaf, tensor = self._pairs[position]
        return is_weak(leaf), -"buifc".index(tensor.dtype.kind)

    def match(self, position: int, lead: _Branch) -> None:
        (leaf, tensor), expected = self._pairs[position], lead._pairs[position]
        with self.trace.inside():
            tensor = identified(tensor, expected[1].shape)
        dtype = dtype_of(*expected)
        if tensor.shape != expected[1].shape or dtype_of(leaf, tensor, dtype) != dtype:
            raise TypeError(
                f"{self._name}: {place('result', self.structure, position)} is {expected[1]._type} "
                f"from {lead._label}, but {tensor._type} from {self._label}. All branches must "
                "give the same shapes and dtypes."
            )
        self.tensors.append(tensor)
        self.dtypes.append(dtype)


def _own(leaf: Any) -> Any:
    """Return an operand as a tensor that the branch may write to, if it is an array."""
    is_array = isinstance(leaf, Tensor | np.ndarray) and not isinstance(leaf, TracedNumber)
    return as_tensor(leaf).copy() if is_array else leaf


def _choose(
    name: str, index: Tensor, branches: Sequence[Recorded], outputs: Sequence[Sequence[Node]]
) -> list[Tensor]:
    """Return the `outputs` of one branch, and apply its writes."""
    operands = {placeholder(index._type): index}
    shared: dict[Hashable, Node] = {}
    written: dict[Hashable, tuple[Tensor, Node]] = {}

    def operand(input: Input, target: Tensor | None = None) -> Node:
        outer = input.outer
        key = id(target) if target is not None else (id(outer._value), outer._step)
        if key not in shared:
            operands[shared.setdefault(key, placeholder(outer._type))] = outer
        return shared[key]

    updates: list[dict[Hashable, Node]] = []
    for branch in branches:
        pairs = zip(branch.staged.trace.writes, branch.writes.items(), strict=True)
        updates.append({})
        for (target, _), (input, value) in pairs:
            written[id(target)] = target, operand(input, target)
            updates[-1][id(target)] = value
    bodies = [
        rebuild(
            [*own, *[new.get(key, old) for key, (_, old) in written.items()]],
            known={branch.node(input): operand(input) for input in branch.inputs},
        )
        for branch, own, new in zip(branches, outputs, updates, strict=True)
    ]
    results = run(name, operands, switches.switch({x: x for x in operands}, bodies))
    count = len(outputs[0])
    write_back([target for target, _ in written.values()], results[count:])
    return results[:count]
