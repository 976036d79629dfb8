"""Interpolation between points."""

from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ops.arguments import ordered
from gradatim.ops.comparison import isinf, isnan, where
from gradatim.ops.joining import concat
from gradatim.ops.operands import Operand, as_operands, cast, common_size, fitted
from gradatim.ops.rounding import remainder
from gradatim.ops.searching import searchsorted
from gradatim.ops.selection import take
from gradatim.ops.sorting import argsort

__all__ = ["interp"]


def _wrapped(x: Tensor, xp: Tensor, fp: Tensor, period: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """Bring everything into one period, and add a point beyond each of its ends."""
    if isinstance(period, int | float) and period == 0:
        raise ValueError("interp: the period can't be zero.")
    period = abs(as_tensor(period, x.dtype))
    xp = remainder(xp, period)
    order = argsort(xp)
    xp, fp = take(xp, order), take(fp, order)
    return (
        remainder(x, period),
        concat([xp[-1:] - period, xp, xp[:1] + period]),
        concat([fp[-1:], fp, fp[:1]]),
    )


@operator
def interp(
    x: Operand,
    xp: Operand,
    fp: Operand,
    left: Operand | None = None,
    right: Operand | None = None,
    period: Operand | None = None,
) -> Tensor:
    """Return, at `x`, the straight lines that join the points (`xp`, `fp`). `xp` must increase.

    Beyond its ends the result is `left` and `right`, by default the nearest of `fp`, unless the
    function repeats with a `period`. At a point, the slope is that of the line to its right; at
    the last, that of the last line.
    """
    x, xp, fp = as_operands(x, xp, fp)
    dtype = dtypes.inexact(dtypes.promote(ordered("interp", x).dtype, ordered("interp", xp).dtype))
    size = common_size(xp.shape + fp.shape) if xp.ndim == fp.ndim == 1 else None
    if size is None or size == 0:
        raise ValueError(
            f"interp: xp {xp.shape} and fp {fp.shape} must be vectors of one length, and not empty."
        )
    x, xp = cast(x, dtype), fitted(cast(xp, dtype), (size,))
    fp = fitted(cast(fp, dtypes.promote(dtype, fp.dtype)), (size,))
    if period is not None:
        x, xp, fp = _wrapped(x, xp, fp, period)
    elif size == 1:
        xp, fp = concat([xp, xp]), concat([fp, fp])
    line = searchsorted(xp[1:-1], x, side="right")
    widths = xp[1:] - xp[:-1]
    slopes = where(widths == 0, 0, (fp[1:] - fp[:-1]) / widths)
    # Measured from the last point when it is there, the result is exact at every point.
    start = where(x == xp[-1], xp.size - 1, line)
    first, run = take(fp, start), x - take(xp, start)
    inside = first + take(slopes, line) * run
    # A gap or an infinity in the table doesn't spoil the point beside it.
    inside = where(isnan(inside) & ((run == 0) | (isinf(first) & (run > 0))), first, inside)
    below, above = (
        end if given is None else as_tensor(given, fp.dtype)
        for given, end in ((left, fp[0]), (right, fp[-1]))
    )
    return where(x < xp[0], below, where(x > xp[-1], above, inside))
