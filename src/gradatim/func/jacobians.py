"""Whole Jacobians and Hessians."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.autodiff import diagonals
from gradatim.autodiff.planner import MOST_DIRECTIONS
from gradatim.core.context import enable_grad, recorder
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import (
    Argnums,
    Chosen,
    Function,
    Returned,
    check_count,
    check_real,
    floats_of,
)
from gradatim.func.laplacians import slopes_and_curvatures
from gradatim.func.loops import scan
from gradatim.func.mapping import move_axis, vmap
from gradatim.func.recording import Recording
from gradatim.func.reverse import Arguments, Derived, Taped
from gradatim.func.rowwise import Rowwise
from gradatim.func.steps import variable
from gradatim.ir import Type
from gradatim.ir.sizes import symbolic
from gradatim.ops.creation import arange, zeros
from gradatim.ops.joining import stack

# Up to this size each row is a gradient of its own, so that the planner sees single partial
# derivatives: it drops those that nothing reads, and collapses sums such as a trace.
_MOST_SEPARATE = 32

_Blocks = list[list[Tensor]]


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, chunk_size: int | None = None
) -> Function:
    """Return the function that gives the Jacobian of `fun` by forward mode, column by column.

    Each block has the shape of an output followed by that of an argument. With `chunk_size`, no
    more than that many columns are worked on at once.
    """
    _check_chunk("jacfwd", chunk_size)

    def run(call: Arguments) -> Any:
        chosen = Chosen("jacfwd", argnums, call.args)
        recording = _record("jacfwd", fun, call, chosen, has_aux)
        blocks = _by_columns("jacfwd", recording, chosen, chunk_size)
        return _nest(blocks, chosen, recording.returned, recording.values if has_aux else None)

    return Derived("jacfwd", fun, run)


def jacrev(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, chunk_size: int | None = None
) -> Function:
    """Return the function that gives the Jacobian of `fun` by reverse mode, row by row.

    Each block has the shape of an output followed by that of an argument. With `chunk_size`, no
    more than that many rows are worked on at once. Where each row of the output comes from a few
    rows of the data, as residuals do, a row costs just the work on those.
    """
    _check_chunk("jacrev", chunk_size)

    def run(call: Arguments) -> Any:
        chosen = Chosen("jacrev", argnums, call.args)
        taped = Taped("jacrev", fun, call, chosen, has_aux) if _is_small(chosen.leaves) else None
        if taped:
            outputs = floats_of("jacrev", "the function's output", taped.returned.outputs)[0]
            if _is_small(outputs) and _are_real(outputs):
                return _on_the_tape(taped, chosen, has_aux)
        recording = _record("jacrev", fun, call, chosen, has_aux, repeat=taped is not None)
        if taped and recording.changes_state:
            # The second run saw what the first had written, so only the first counts.
            return _on_the_tape(taped, chosen, has_aux)
        outputs = recording.returned.outputs
        if (rowwise := Rowwise.of(recording)) and rowwise.pays:
            blocks = [rowwise.blocks(index, chunk_size) for index in range(len(outputs))]
        elif _are_real(outputs):
            rows = _on_the_basis(
                recording, recording.pull_back, [y._type for y in outputs], chunk_size
            )
            blocks = [
                [part.reshape(y.shape + part.shape[1:]) for part in row]
                for row, y in zip(rows, outputs, strict=True)
            ]
        else:
            # A backward pass gives the gradient of one real quantity.
            blocks = _by_columns("jacrev of a complex function", recording, chosen, chunk_size)
        return _nest(blocks, chosen, recording.returned, recording.values if has_aux else None)

    return Derived("jacrev", fun, run)


jacobian = jacrev


def hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, chunk_size: int | None = None
) -> Function:
    """Return the function that gives the Hessian of `fun`: the Jacobian of its Jacobian."""
    _check_chunk("hessian", chunk_size)
    first = jacrev(fun, argnums, has_aux, chunk_size=chunk_size)

    def run(call: Arguments) -> Any:
        chosen = Chosen("hessian", argnums, call.args)
        if recorder.get() and not _is_small(chosen.leaves) and _may_be_a_laplacian(chosen.leaves):
            recording = _record("hessian", fun, call, chosen, has_aux)
            blocks = [
                [_hessian(recording, i, chosen, chunk_size)]
                for i in range(len(recording.returned.outputs))
            ]
            nested = [[chosen.nest(row)] for row in blocks]
            return _nest(nested, chosen, recording.returned, recording.values if has_aux else None)
        outer = jacrev if _is_small(chosen.leaves) else jacfwd
        second = outer(first, argnums, has_aux, chunk_size=chunk_size)
        assert isinstance(second, Derived)
        return second._run(call)

    return Derived("hessian", fun, run)


def _may_be_a_laplacian(leaves: Sequence[Tensor]) -> bool:
    return (
        len(leaves) == 1
        and _are_real(leaves)
        and not symbolic(leaves[0].shape)
        and leaves[0].size <= MOST_DIRECTIONS
    )


def _hessian(recording: Recording, index: int, chosen: Chosen, chunk_size: int | None) -> Tensor:
    """Return one output's Hessian, with its diagonal as partial derivatives for the planner."""

    def output(x: Tensor) -> Tensor:
        return recording.at([x])[index]

    (x,), y = chosen.leaves, recording.returned.outputs[index]
    matrix: Tensor = jacfwd(jacrev(output, chunk_size=chunk_size), chunk_size=chunk_size)(x)
    if y.ndim or not _are_real([y]) or not recording.has_taylor_mode():
        return matrix
    point = variable(x)
    with enable_grad():
        diagonal = stack(slopes_and_curvatures(output(point), [point])[1])
    return _with_diagonal(matrix, diagonal if matrix._step else diagonal.detach())


def _first(matrix: Tensor, diagonal: Tensor) -> Tensor:
    return matrix


_first.__name__ = diagonals.NAME
_with_diagonal = operator(_first)


def _check_chunk(name: str, chunk_size: int | None) -> None:
    if chunk_size is not None:
        check_count(name, "chunk_size", chunk_size, 1)


def _is_small(tensors: Sequence[Tensor]) -> bool:
    return sum(tensor.size for tensor in tensors) <= _MOST_SEPARATE


def _are_real(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.dtype.kind == "f" for tensor in tensors)


def _by_columns(name: str, recording: Recording, chosen: Chosen, chunk_size: int | None) -> _Blocks:
    check_real(name, chosen.leaves)
    outputs = recording.returned.outputs
    columns = _on_the_basis(
        recording,
        lambda tangents: recording.along(tangents, 1)[1][: len(outputs)],
        [x._type for x in chosen.leaves],
        chunk_size,
    )
    return [
        [
            move_axis(column[index], 0, -1).reshape(y.shape + x.shape)
            for column, x in zip(columns, chosen.leaves, strict=True)
        ]
        for index, y in enumerate(outputs)
    ]


def _record(
    name: str, f: Function, call: Arguments, chosen: Chosen, has_aux: bool, repeat: bool = False
) -> Recording:
    recording = Recording(
        name, lambda xs: f(*chosen.arguments(xs), **call.kwargs), chosen.leaves, has_aux, repeat
    )
    for y in recording.returned.outputs:
        if not y._type.inexact:
            raise TypeError(f"{name}: the function's output must be floating-point, got {y._type}.")
    return recording


def _on_the_tape(taped: Taped, chosen: Chosen, has_aux: bool) -> Any:
    blocks = [_row_by_row(taped, y) for y in taped.returned.outputs]
    return _nest(blocks, chosen, taped.returned, taped.values if has_aux else None)


def _row_by_row(taped: Taped, y: Tensor) -> list[Tensor]:
    if y.dtype.kind == "c":
        check_real("jacrev of a complex function", taped.variables)
        with enable_grad():
            parts = y.real, y.imag
        pairs = zip(*[_row_by_row(taped, part) for part in parts], strict=True)
        return [a + 1j * b for a, b in pairs]
    if not y.ndim:
        return taped.gradients(y)
    if not y.size:
        return [zeros(y.shape + x.shape, x.dtype) for x in taped.variables]
    with enable_grad():
        entries = [y[index] for index in np.ndindex(y.shape)]
    rows = zip(*map(taped.gradients, entries), strict=True)
    return [stack(row).reshape(y.shape + row[0].shape) for row in rows]


def _on_the_basis(
    recording: Recording,
    linear: Callable[[list[Tensor]], list[Tensor]],
    types: Sequence[Type],
    chunk_size: int | None,
) -> _Blocks:
    """For each of `types`, return the results of `linear` on each of its unit vectors."""
    starts = [sum(type.size for type in types[:index]) for index in range(len(types) + 1)]

    def on_unit_vector(position: Tensor) -> list[Tensor]:
        return linear(
            [
                (arange(start, start + type.size) == position)
                .astype(type.dtype)
                .reshape(type.shape)
                for start, type in zip(starts, types, strict=False)
            ]
        )

    positions = arange(starts[-1])
    if chunk_size is None and starts[-1] > _MOST_SEPARATE and recording.is_large():
        # One vector's work fills the cache, so taking many at once would only overflow it.
        results = scan(lambda _, position: (None, on_unit_vector(position)), None, positions)[1]
    else:
        results = vmap(on_unit_vector, chunk_size=chunk_size)(positions)
    return [
        [r[start : start + type.size] for r in results]
        for start, type in zip(starts, types, strict=False)
    ]


def _nest(
    blocks: _Blocks, chosen: Chosen, returned: Returned, values: Callable[[], list[Tensor]] | None
) -> Any:
    jacobian = returned.structure.unflatten([chosen.nest(row) for row in blocks])
    return (jacobian, returned.aux(values())) if values else jacobian
