"""Distances between points."""

from gradatim.core.conversion import as_tensor
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import may_equal
from gradatim.ops.arguments import check_choice
from gradatim.ops.norms import norm_over
from gradatim.ops.operands import broadcast_shapes, floats, promoted

__all__ = ["cdist"]

_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


@operator
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MODES[0]) -> Tensor:
    """Return the distance in the `p`-norm from each row of `x1` to each row of `x2`.

    Whatever PyTorch's `compute_mode` says, points are subtracted, so near ones keep their digits.
    At a distance of zero the first derivative is zero, and the higher ones are NaN.
    """
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if x1.ndim < 2 or x2.ndim < 2 or not may_equal(x1.shape[-1], x2.shape[-1]):
        raise ValueError(
            f"cdist: expected the shapes (..., n, d) and (..., m, d), got {x1.shape} and "
            f"{x2.shape}."
        )
    if not p >= 0:
        raise ValueError(f"cdist: p must be zero or more, got {p}.")
    check_choice("cdist", "compute_mode", compute_mode, _MODES)
    broadcast_shapes("cdist", x1.shape[:-2], x2.shape[:-2])
    x1, x2 = map(floats, promoted(x1, x2))
    gaps = x1[..., :, None, :] - x2[..., None, :, :]
    return norm_over("cdist", gaps, -1, p)
