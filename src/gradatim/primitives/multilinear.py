"""Primitives that solve for, or act on, their later arguments."""

from gradatim.primitives.base import Primitive

__all__ = ["LinearInRest"]


class LinearInRest(Primitive):
    """Linear in each argument but the first, as `solve(a, b)` is in `b`."""
