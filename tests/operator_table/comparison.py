import numpy as np

from operator_table import booleans, case, complexes, given, integers

_SPECIAL = given([0.0, -0.0, 1.5, -2.0, np.inf, -np.inf, np.nan], frozen=True)
_CLASSES = ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "signbit")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

CASES = [
    *[case(f"xp.{name}(x, x[0])") for name in _COMPARISONS],
    *[case(f"x[0] {sign} x") for sign in ("==", "!=", "<", "<=", ">", ">=")],
    case("(x > 0) & (x < 1) | ~(x > -1)"),
    case("xp.logical_or(xp.logical_not(x > 0), xp.logical_and(x > 1, x[0] > 0))"),
    case("xp.logical_xor(x, y)", booleans((2, 4)), booleans((4,))),
    case("xp.logical_and(x, y), xp.logical_not(x)", _SPECIAL, integers(0, 2, (7,))),
    *[case(f"xp.{name}(x)", _SPECIAL) for name in _CLASSES],
    case("xp.isnan(x), xp.isfinite(x), xp.signbit(x)", integers(-3, 3, (4,))),
    case("xp.isinf(x), x == x[0]", complexes((3,))),
    case("xp.isclose(x[:, None], x[None], rtol=0.1, atol=1.6)", _SPECIAL),
    case("xp.isclose(x, 1.000001 * x, equal_nan=True)", _SPECIAL),
    case("xp.allclose(x, x + 0.1), xp.allclose(x, x + 0.1, atol=0.2)"),
    case("xp.where(x > y, x * y, xp.sin(y))", (2, 3), (3,)),
    case("xp.where(x > 0, x, 0.5)"),
]
