"""Special functions for the other engines, where theirs are missing or lose digits."""

import functools
import math
from typing import Any

from gradatim.backends.engine import Namespace
from gradatim.primitives import closed_forms

_SHARED = "erf erfc erfinv expit gammaln i0 i1 ndtri xlog1py xlogy"
# Beyond this, the powers in polygamma leave the range of float32 long before the result does.
_HIGHEST_SINGLE_ORDER = 6


def logit(xp: Any, x: Any) -> Any:
    # Near ½, the logarithm of the quotient cancels.
    twice = 2 * x - 1
    return xp.where(abs(twice) < 0.5, xp.log1p(twice) - xp.log1p(-twice), xp.log(x / (1 - x)))


def ndtr(xp: Any, x: Any) -> Any:
    return 0.5 * xp.special.erfc(x * -math.sqrt(0.5))


def polygamma(xp: Any, order: int, x: Any) -> Any:
    # The closed form counts on -0 + 0 being 0, and XLA drops that sum.
    x = xp.where(x == 0, xp.zeros_like(x), x)
    wide = xp.astype(x, "float64") if order > _HIGHEST_SINGLE_ORDER else x
    return xp.astype(closed_forms.polygamma(xp, wide, order), x.dtype)


def add_special(xp: Namespace, module: Any, *more: str) -> Namespace:
    """Give `xp` its `special`, from these and from the engine's own `module`."""
    ours: dict[str, Any] = {f.__name__: functools.partial(f, xp) for f in (logit, ndtr, polygamma)}
    ours["digamma"] = lambda x: xp.where(x == 0, -1 / x, module.digamma(x))
    theirs = {name: getattr(module, name) for name in (*_SHARED.split(), *more)}
    vars(xp)["special"] = Namespace(**ours, **theirs)
    return xp
