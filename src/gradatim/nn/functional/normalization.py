"""Normalisation of vectors, features and batches. The statistics are differentiated too."""

import math
from collections.abc import Sequence

from gradatim.core.context import no_grad
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape
from gradatim.nn.functional.arguments import same_shape, setting
from gradatim.ops.arguments import aligned_floats, real_floats
from gradatim.ops.arithmetic import square
from gradatim.ops.axes import Axes, count, normal_shape
from gradatim.ops.comparison import where
from gradatim.ops.elementary import sqrt
from gradatim.ops.extrema import clip
from gradatim.ops.norms import norm_over, unit
from gradatim.ops.operands import Operand, as_scalar, floats
from gradatim.ops.reduction import max, mean, min, sum

__all__ = ["batch_norm", "cosine_similarity", "layer_norm", "normalize"]

_PER_UNIT = 2.0**-10


def _check_shapes(name: str, shape: Shape, **named: Operand | None) -> None:
    for key, value in named.items():
        if value is not None and not same_shape(found := as_tensor(value).shape, shape):
            raise ValueError(f"{name}: {key} must have the shape {shape}, got {found}.")


def _directions(name: str, x: Tensor, order: float, axis: Axes, eps: float) -> Tensor:
    return x / clip(norm_over(name, x, axis, order, keepdims=True), setting(eps))


@operator
def normalize(input: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """Divide each vector along `dim` by its `p`-norm, or by `eps` if that is larger."""
    return _directions("normalize", floats(input), p, dim, eps)


@operator
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between vectors along `dim`. No length counts below `eps`."""
    name = "cosine_similarity"
    first, second = aligned_floats(name, as_tensor(x1), as_tensor(x2))
    return sum(_directions(name, first, 2, dim, eps) * _directions(name, second, 2, dim, eps), dim)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _moments(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, ...]:
    """Return `x` standardised, as two factors, and then its mean and its variance.

    A wide spread is scaled down first. Its squares would overflow, and give zeros.
    """
    centre = mean(x, axes, keepdims=True)
    top, bottom = (extreme(x.detach(), axes, keepdims=True) for extreme in (max, min))
    # Ordinary spreads keep a scale of one, and small ones too unless no `eps` covers them.
    spread = top * _PER_UNIT - bottom * _PER_UNIT
    bare = not isinstance(eps, Tensor) and eps == 0
    scale = (unit(top / 2 - bottom / 2, ()) if bare else clip(spread, 1)).detach()
    shrink = 1 / scale
    centred = (x - centre) * shrink
    variance = mean(square(centred), axes, keepdims=True)
    factor = 1 / sqrt(variance + setting(eps) * shrink * shrink)
    return centred, factor, centre, variance * scale * scale


@operator
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last axes, of `normalized_shape`, mean 0 and variance 1; then scale and shift."""
    x, shape = real_floats("layer_norm", input), normal_shape("layer_norm", normalized_shape)
    if not shape or not same_shape(x.shape[-len(shape) :], shape):
        raise ValueError(f"layer_norm: the shape {x.shape} doesn't end in {shape}.")
    _check_shapes("layer_norm", shape, weight=weight, bias=bias)
    if 0 in shape:
        return _affine(x, weight, bias)
    centred, factor, _, _ = _moments(x, tuple(range(-len(shape), 0)), eps)
    return _affine(centred * factor, weight, bias)


@operator
def _batch_norm(
    x: Tensor,
    known: tuple[Tensor, Tensor] | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    """Return the result and, unless they are `known`, the mean and the unbiased variance."""
    x = real_floats("batch_norm", x)
    axes, column = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    statistics: tuple[Tensor, ...] = ()
    if known is None:
        entries = count("batch_norm", x, axes)
        if entries in (0, 1):
            raise ValueError(
                f"batch_norm: training needs more than one value for each channel, got the shape "
                f"{x.shape}. Use a larger batch, or eval()."
            )
        centred, *columns = _moments(x, axes, eps)
        factor, centre, variance = (y.reshape(x.shape[1]) for y in columns)
        size = as_scalar(entries, x.dtype)
        statistics = (centre.detach(), (variance * (size / (size - 1))).detach())
    else:
        # A running variance that has overflowed says nothing of the scale.
        variance = where(known[1] == math.inf, math.nan, known[1])
        centred, factor = x - known[0].reshape(column), 1 / sqrt(variance + setting(eps))
    factor = _affine(factor, weight, None).reshape(column)
    return _affine(centred, factor, None if bias is None else bias.reshape(column)), *statistics


def batch_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel (axis 1), then scale and shift it.

    If `training`, it uses the batch's own statistics, and moves the running ones towards them in
    place. Otherwise it uses the running ones.
    """
    name, x, running = "batch_norm", as_tensor(input), (running_mean, running_var)
    if x.ndim < 2:
        raise ValueError(f"{name}: expected the shape (batch, channels, ...), got {x.shape}.")
    given = {"running_mean": running_mean, "running_var": running_var}
    _check_shapes(name, x.shape[1:2], weight=weight, bias=bias, **given)
    scale, shift = (None if value is None else as_tensor(value) for value in (weight, bias))
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError(f"{name}: without training=True it needs both running statistics.")
        known = (as_tensor(running_mean), as_tensor(running_var))
        return _batch_norm(x, known, scale, shift, eps)[0]
    if not all(value is None or isinstance(value, Tensor) for value in running):
        raise TypeError(
            f"{name}: training updates the running statistics, so they must be tensors."
        )
    result, *statistics = _batch_norm(x, None, scale, shift, eps)
    with no_grad():
        for old, new in zip(running, statistics, strict=True):
            if isinstance(old, Tensor):
                old.copy_(old * (1 - momentum) + new * momentum)
    return result
