"""Residuals, their Jacobian J and its products, as functions of one vector of parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import tree
from gradatim.core.context import recorder
from gradatim.core.conversion import as_tensor, to_tensor
from gradatim.core.dtypes import real_of
from gradatim.core.tensor import Tensor
from gradatim.eager.walk import Walk
from gradatim.func.mapping import vmap
from gradatim.func.recording import Recording
from gradatim.func.rowwise import Rowwise
from gradatim.func.state import functional_call
from gradatim.func.steps import gradients
from gradatim.ir import Array
from gradatim.ops.creation import arange, zeros
from gradatim.ops.extrema import minimum
from gradatim.ops.joining import concat, stack
from gradatim.optim.evaluation import Evaluator, UserFunction
from gradatim.optim.objective import Objective
from gradatim.optim.parts import from_reals
from gradatim.optim.unknowns import Unknowns

_NAME = "LevenbergMarquardt"
#: More groups than this are differentiated as one.
_MOST_GROUPS = 32
#: How many numbers one call may hold, were none of its work fused.
_CALL_MEMORY = 2**25
# A guess at what a pass holds for each residual, where the graph doesn't show it.
_OPAQUE_MEMORY = 256


class RowGroup(NamedTuple):
    """A run of the residuals, whose rows of J are made alike."""

    #: Which output of the function, and which of its parts. Negative for all, by whole passes.
    output: int
    part: int
    size: int
    #: The cost of one row.
    work: int
    memory: int


class Survey(NamedTuple):
    parts: tuple[RowGroup, ...]
    #: The cost of a pass over all the residuals, which gives a column of J or a product with it.
    work: int
    memory: int

    @property
    def row_work(self) -> int:
        """The work of all of J, by rows."""
        return sum(part.size * part.work for part in self.parts)


class Residuals:
    """The parameters themselves never move here: each function is given the vector `at`."""

    def __init__(self, function: UserFunction, params: list[Tensor]) -> None:
        self.unknowns = Unknowns(params)
        self.evaluator, self._survey, self._rows, self._columns, self._times, self._transposed = (
            Evaluator(functools.partial(_derived, body, self.unknowns), function)
            for body in (_values, _survey, _rows, _columns, _times, _transposed)
        )
        #: Their sum of squares, with its gradient.
        self.objective = Objective(
            _NAME, function, params, functools.partial(_sum_of_squares, params[0])
        )
        self._checked = False

    def _call(self, evaluator: Evaluator, args: Sequence[Any], **given: Any) -> Any:
        evaluator.obstacle = evaluator.obstacle or self.evaluator.obstacle
        return evaluator(*args, **given)

    def values(self, args: Sequence[Any], at: Array) -> tuple[Array, Any]:
        """Return all the residuals, with a complex one as its two parts, and any extra value."""
        found, aux = self.evaluator(*args, at=at)
        if not self._checked:
            params = [parameter._step for parameter in self.unknowns.params if parameter._step]
            if found._step and Walk([found._step], params).targets:
                raise ValueError(
                    f"{_NAME}: the residuals read a tensor that was computed from the parameters "
                    "before the call, and would not follow them. Compute it inside the function."
                )
            self.evaluator.check_deterministic(_NAME, found, found.size, *args, at=at)
            self._checked = True
        return _numbers(found), aux

    def survey(self, args: Sequence[Any], at: Array) -> Survey:
        """Return how J can be made, and at what cost."""
        parts, work, memory = self._call(self._survey, args, at=at)
        return Survey(tuple(RowGroup(*part) for part in parts), work, memory)

    def rows(self, args: Sequence[Any], at: Array, survey: Survey) -> Iterator[Array]:
        """Yield the rows of J in order, in blocks of a bounded size."""
        if sum(part.size * part.memory for part in survey.parts) <= _CALL_MEMORY:
            whole = tuple((*part[:3], part.size) for part in survey.parts)
            yield from map(_numbers, self._call(self._rows, args, at=at, parts=whole, start=None))
            return
        for part in survey.parts:
            count = _chunk(part.size, part.memory)
            for start in range(0, part.size, count):
                parts, first = ((*part[:3], count),), np.array(start)
                (block,) = self._call(self._rows, args, at=at, parts=parts, start=first)
                yield _numbers(block)[: part.size - start]

    def by_columns(self, args: Sequence[Any], at: Array, survey: Survey) -> Array:
        """Return J, by forward mode."""
        whole = np.empty((sum(part.size for part in survey.parts), len(at)))
        count = _chunk(len(at), survey.memory)
        for start in range(0, len(at), count):
            block = self._call(self._columns, args, at=at, entries=start + np.arange(count))
            whole[:, start : start + count] = _numbers(block)[: len(at) - start].T
        return whole

    def times(self, args: Sequence[Any], at: Array, vector: Array) -> Array:
        """Return J times `vector`."""
        return _numbers(self._call(self._times, args, at=at, vector=vector))

    def transposed(self, args: Sequence[Any], at: Array, vector: Array) -> Array:
        """Return Jᵀ times `vector`."""
        return _numbers(self._call(self._transposed, args, at=at, vector=vector))


def _numbers(tensor: Tensor) -> Array:
    return np.asarray(np.asarray(tensor.detach(), copy=False), float)


def _chunk(size: int, memory: int) -> int:
    """Return the length of equal chunks, which share their compiled code."""
    chunks = -(-size // max(1, _CALL_MEMORY // 2 // max(memory, 1)))
    return -(-size // chunks)


class _Call:
    """The user's function on its arguments, as a module for `functional_call`."""

    def __init__(
        self, function: UserFunction, args: Sequence[Any], unknowns: Unknowns, at: Any
    ) -> None:
        self._function, self._args, self._unknowns = function, args, unknowns
        #: The extra value from the latest call.
        self.aux: Any = None
        self.primals = [to_tensor(x.detach(), stop_gradient=False) for x in self.split(at)]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return [(str(index), parameter) for index, parameter in enumerate(self._unknowns.params)]

    def __call__(self) -> list[Tensor]:
        residuals, self.aux = self._function(*self._args)
        return _groups(residuals)

    def split(self, vector: Any) -> list[Tensor]:
        """Return a real tensor for each parameter."""
        return [
            as_tensor(vector)[span]
            .reshape(x.shape + (2,) * (x.dtype.kind == "c"))
            .astype(real_of(x.dtype))
            for x, span in zip(self._unknowns.params, self._unknowns.spans, strict=True)
        ]

    def groups(self, primals: Sequence[Tensor]) -> list[Tensor]:
        """Return the real residuals, with `primals` in place of the parameters."""
        pairs = zip(self.named_parameters(), primals, strict=True)
        groups: list[Tensor] = functional_call(self, {k: from_reals(x, p) for (k, p), x in pairs})
        return groups

    def recorded(self) -> Recording:
        return Recording(_NAME, self.groups, self.primals, repeat=True)


def _groups(residuals: Any) -> list[Tensor]:
    groups = []
    for leaf in tree.leaves(residuals):
        if not isinstance(leaf, Tensor) or not leaf._type.inexact:
            got = leaf._type if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{_NAME}: each residual must be a floating-point tensor, got {got}.")
        if leaf.size:
            groups += [leaf.real, leaf.imag] if leaf.dtype.kind == "c" else [+leaf]
    return [_flat(groups)] if len(groups) > _MOST_GROUPS else groups


def _sum_of_squares(first: Tensor, residuals: Any) -> Tensor:
    # A process with no rows must have a gradient all the same.
    groups = _groups(residuals) or [0 * first.real]
    return stack([(group * group).sum() for group in groups]).sum()


def _derived(
    body: Callable[..., Any], unknowns: Unknowns, function: Any, *args: Any, at: Any, **given: Any
) -> Any:
    return body(_Call(function, args, unknowns, at), **given)


def _flat(tensors: Sequence[Tensor], lead: tuple[int, ...] = ()) -> Tensor:
    """Join `tensors` along one last axis, after the axes `lead` that they share."""
    pieces = [x.reshape((*lead, -1)) for x in tensors if x.size]
    return concat(pieces, axis=len(lead)) if pieces else zeros((*lead, 0))


def _values(call: _Call) -> tuple[Tensor, Any]:
    return _flat(call.groups(call.primals)), call.aux


def _survey(call: _Call) -> tuple[Sequence[tuple[int, ...]], int, int]:
    groups = call.groups(call.primals)
    size = sum(group.size for group in groups)
    roots, leaves = ([x._step for x in xs if x._step] for xs in (groups, call.primals))
    if not size:
        return [], 0, 0
    if not Walk(roots, leaves).targets:
        raise ValueError(f"{_NAME}: the residuals depend on none of this optimiser's parameters.")
    try:
        rowwise = Rowwise.of(call.recorded())
    except (TypeError, RuntimeError):
        # The function has just run, so the tape can follow it even if no graph can.
        if recorder.get():
            raise
        rowwise = None
    if rowwise is None:
        memory = _OPAQUE_MEMORY * size + sum(x.size for x in call.primals)
        return [(-1, -1, size, memory, memory)], 0, memory
    parts = [
        (output, part, count, *cost)
        for output, jacobian in enumerate(rowwise.jacobians)
        for part, (count, cost) in enumerate(zip(jacobian.sizes, jacobian.row_costs, strict=True))
    ]
    costs = [jacobian.whole for jacobian in rowwise.jacobians]
    return parts, max(1, sum(cost.work for cost in costs)), sum(cost.memory for cost in costs)


def _rows(call: _Call, parts: Sequence[tuple[int, int, int, int]], start: Any) -> list[Tensor]:
    """Return `count` rows of each part from `start` on. Past its end, the last is repeated."""
    output, _, size, count = parts[0]
    if output < 0:
        entries = minimum(arange(count) + (0 if start is None else start), size - 1)
        return [_rows_by_passes(call, entries)]
    rowwise, blocks = Rowwise(call.recorded()), []
    for output, part, size, count in parts:
        chosen = None if count == size else minimum(arange(count) + start, size - 1)
        blocks.append(_flat(rowwise.rows(output, part, chosen), (count,)))
    return blocks


def _rows_by_passes(call: _Call, entries: Tensor) -> Tensor:
    flat, _ = _values(call)
    if recorder.get() is None:
        # A rule of the user's may compute with NumPy, one cotangent at a time.
        rows = [gradients([flat[i]], [None], call.primals, False) for i in entries.tolist()]
        return stack([_flat(row) for row in rows])
    recording = Recording(_NAME, lambda xs: _flat(call.groups(xs)), call.primals, repeat=True)

    def row(entry: Tensor) -> Tensor:
        return _flat(recording.pull_back([(arange(flat.size) == entry).astype(flat.dtype)]))

    block: Tensor = vmap(row)(entries)
    return block


def _columns(call: _Call, entries: Any) -> Tensor:
    recording, places = call.recorded(), arange(sum(x.size for x in call.primals))
    block: Tensor = vmap(lambda i: _flat(recording.along(call.split(places == i), 1)[1]))(entries)
    return block


def _times(call: _Call, vector: Any) -> Tensor:
    return _flat(call.recorded().along(call.split(vector), 1)[1])


def _transposed(call: _Call, vector: Any) -> Tensor:
    flat, _ = _values(call)
    return _flat(gradients([flat], [as_tensor(vector).astype(flat.dtype)], call.primals, False))
