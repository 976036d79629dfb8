"""Joining and splitting."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.core.context import recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.foreign import refuses_dim
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.ir.limits import check_operations
from gradatim.ir.sizes import Size
from gradatim.ops.axes import integer, normal_axis, sliced
from gradatim.ops.known_values import values_of
from gradatim.ops.manipulation import atleast_1d, atleast_2d, expand_dims, reshape
from gradatim.ops.operands import Operand, common_size, fitted, promoted

__all__ = [
    "array_split",
    "column_stack",
    "concat",
    "concatenate",
    "hstack",
    "split",
    "stack",
    "unstack",
    "vstack",
]

_GROUP = 128


def _common_shape(shapes: Sequence[Shape]) -> Shape | None:
    if len(set(map(len, shapes))) > 1:
        return None
    sizes = [common_size(column) for column in zip(*shapes, strict=True)]
    known = tuple(size for size in sizes if size is not None)
    return known if len(known) == len(sizes) else None


def _pieces(name: str, arrays: Sequence[Operand]) -> list[Tensor]:
    pieces = [as_tensor(x) for x in arrays]
    if not pieces:
        raise ValueError(f"{name}: expected at least one array.")
    return promoted(*pieces)


@operator
def _concat(arrays: Sequence[Operand], /, axis: int | None) -> Tensor:
    pieces = _pieces("concat", arrays)
    if axis is None:
        pieces, axis = [reshape(x, -1) for x in pieces], 0
    axis = normal_axis("concat", axis, pieces[0].ndim)
    others = _common_shape([p.resized(x.shape, axis, 1) for x in pieces])
    if others is None or any(x.ndim != len(others) for x in pieces):
        shapes = [x.shape for x in pieces]
        raise ValueError(f"concat: the shapes {shapes} must be equal except along axis {axis}.")
    pieces = [fitted(x, p.resized(others, axis, x.shape[axis])) for x in pieces]
    return emit(p.concat, *pieces, axis=axis)


@operator
def _stack(arrays: Sequence[Operand], /, axis: int) -> Tensor:
    pieces = _pieces("stack", arrays)
    if _common_shape([x.shape for x in pieces]) is None:
        raise ValueError(f"stack: the shapes {[x.shape for x in pieces]} must be equal.")
    axis = normal_axis("stack", axis, pieces[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in pieces], axis)


def _in_groups(join: Callable[..., Tensor], arrays: Any, axis: int | None) -> Tensor:
    """Join many eager tensors of one type a group at a time, so that one record serves them all."""
    many = type(arrays) in (list, tuple) and len(arrays) > _GROUP and recorder.get() is None
    if not many or not all(isinstance(x, Tensor) and x._type is arrays[0]._type for x in arrays):
        return join(arrays, axis)
    return concat([join(arrays[i : i + _GROUP], axis) for i in range(0, len(arrays), _GROUP)], axis)


@refuses_dim
def concat(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    """Return `arrays` joined along an existing axis, or flattened and joined if it is `None`."""
    return _in_groups(_concat, arrays, axis)


@refuses_dim
def stack(arrays: Sequence[Operand], /, axis: int = 0) -> Tensor:
    """Return `arrays` joined along a new axis."""
    return _in_groups(_stack, arrays, axis)


def _joined(name: str, pieces: Sequence[Operand], axis: int | None) -> Tensor:
    try:
        return concat(pieces, axis)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise ValueError(name + str(error).removeprefix("concat")) from None


@refuses_dim
def concatenate(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    """Return `concat(arrays, axis)`, under NumPy's name."""
    return _joined("concatenate", arrays, axis)


def hstack(arrays: Sequence[Operand], /) -> Tensor:
    """Return `arrays` joined along their second axis, or their only one."""
    pieces = [atleast_1d(x) for x in arrays]
    return _joined("hstack", pieces, 1 if pieces and pieces[0].ndim > 1 else 0)


def vstack(arrays: Sequence[Operand], /) -> Tensor:
    """Return `arrays` joined along their first axis. A vector is one row."""
    return _joined("vstack", [atleast_2d(x) for x in arrays], 0)


def column_stack(arrays: Sequence[Operand], /) -> Tensor:
    """Return `arrays` joined along their second axis. A vector is one column."""
    pieces = [x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in map(as_tensor, arrays)]
    return _joined("column_stack", pieces, 1)


@refuses_dim
def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return the slices of `x` along `axis`, which they don't have."""
    x = as_tensor(x)
    axis = normal_axis("unstack", axis, x.ndim)
    return tuple(sliced(x, axis, index) for index in range(x.shape[axis]))


def _split(name: str, x: Operand, where: Any, axis: int, evenly: bool) -> list[Tensor]:
    x = as_tensor(x)
    axis = normal_axis(name, axis, x.ndim)
    size = x.shape[axis]
    if not isinstance(where, Sequence | Size):
        where = values_of(where, name).tolist()
    if isinstance(where, Sequence):
        cuts = list(where)
    elif (count := integer(name, "the number of sections", where)) < 1:
        raise ValueError(f"{name}: the number of sections must be positive, got {count}.")
    else:
        each = size // count
        longer = size - each * count
        if evenly and longer:
            raise ValueError(
                f"{name}: {size} entries don't make {count} equal sections. Use array_split."
            )
        check_operations(name, count)
        cuts = [index * each + min(index, longer) for index in range(1, count)]
    return [sliced(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@refuses_dim
def split(x: Operand, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Return `x` cut along `axis`, into so many equal sections or before each of some indices."""
    return _split("split", x, indices_or_sections, axis, evenly=True)


@refuses_dim
def array_split(
    x: Operand, /, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Tensor]:
    """Like `split`, but the first sections may have one entry more than the others."""
    return _split("array_split", x, indices_or_sections, axis, evenly=False)
