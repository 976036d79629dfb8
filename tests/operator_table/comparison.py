from operator_table import case

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

CASES = [
    *[case(f"xp.{name}(x, x[0])") for name in _COMPARISONS],
    *[case(f"x[0] {sign} x") for sign in ("==", "!=", "<", "<=", ">", ">=")],
    case("(x > 0) & (x < 1) | ~(x > -1)"),
    case("xp.logical_or(xp.logical_not(x > 0), xp.logical_and(x > 1, x[0] > 0))"),
    case("xp.where(x > y, x * y, xp.sin(y))", (2, 3), (3,)),
    case("xp.where(x > 0, x, 0.5)"),
]
