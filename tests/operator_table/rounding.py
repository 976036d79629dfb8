import numpy as np

from operator_table import between, case, complexes, elementwise, given, integers, reals

_HALVES = given([-2.5, -1.5, -0.5, 0.0, 0.5, 1.5, 2.5, np.inf, np.nan], frozen=True)
_APART = given([-2.3, -0.7, 0.3, 1.7])
_DIVIDENDS, _DIVISORS = given([[7.3], [-7.3], [0.8]]), given([2.1, -2.9])
_INTEGERS = integers(-20, 20, (2, 4)), given([-3, -1, 2, 7])

CASES = [
    *[
        case(f"xp.{name}(x) * x, xp.{name}(y)", _APART, _HALVES)
        for name in ("floor", "ceil", "trunc", "round", "rint")
    ],
    case("xp.fix(x)", _APART, reference="np.trunc(x)"),
    case("xp.floor(x), xp.round(x), xp.around(x, -1)", _INTEGERS[0]),
    case("xp.round(x, 1), xp.round(100 * x, decimals=-1)", given([0.52, -1.27], frozen=True)),
    case("xp.round(x)", complexes((3,))),
    *[
        case(f"xp.{name}(x, y)", *inputs)
        for name in ("floor_divide", "remainder", "fmod")
        for inputs in [(_DIVIDENDS, _DIVISORS), _INTEGERS]
    ],
    elementwise("xp.mod(x, y)", between(7.2, 7.8), between(2.9, 3.1), precise="x - 2 * y"),
    case("xp.divmod(x, 2)", _APART),
    case("xp.modf(x), xp.modf(y)", _APART, _HALVES),
    case("xp.heaviside(x, y)", _HALVES, reals((2, 1))),
]

NOTES = dict.fromkeys(
    ["floor", "ceil", "trunc", "round"], "The derivative is 0, at the steps too."
) | {"floor_divide": "With an infinite operand it is `x1 / x2`, as in the Array API."}
