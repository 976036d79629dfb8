from operator_table import between, booleans, case, complexes, given, integers

_ZEROS = given([[2.0, 0.0, 3.0, 0.0], [0.0, 1.5, -2.0, 0.5]])


def _long(*shape):
    """Enough entries that the axis isn't written out, and whose product stays near one."""
    return between(0.9, 1.1, shape)


CASES = [
    *[
        entry
        for name in ("sum", "prod")
        for entry in (
            case(f"xp.cumulative_{name}(x)", (4,)),
            case(f"xp.cumulative_{name}(x, axis=-1, include_initial=True)", _ZEROS),
            case(f"xp.cumulative_{name}(x, axis=0, include_initial=True)", (0, 2)),
            case(f"xp.cumulative_{name}(x, axis=1)", _long(2, 35)),
            case(f"xp.cum{name}(x)", complexes((2, 2))),
            case(f"x.cum{name}(0)", (3, 2)),
            case(f"xp.cum{name}(x, 0)", integers(-3, 4, (3, 2), "int8")),
        )
    ],
    case("xp.prod(x)"),
    case("x.prod(axis=1)", _ZEROS),
    case("xp.prod(x, axis=(2, 0), keepdims=True)", (2, 2, 2)),
    case("xp.prod(x, axis=1)", _long(2, 19)),
    case("xp.prod(x, axis=0)", (0, 2)),
    case("xp.prod(x, axis=0)", complexes((3, 2))),
    case("xp.prod(x, axis=())"),
    case("xp.prod(x, axis=1)", booleans((4, 2))),
    case("xp.diff(x, n=2)", (2, 4)),
    case("xp.diff(x, n=4)"),
    case("xp.diff(x, axis=0, prepend=y, append=z)", (2, 3), (1, 3), ()),
    case("xp.diff(x)", booleans((2, 4))),
    case("xp.trapezoid(x, dx=0.5)"),
    case("xp.trapezoid(x, y, axis=0)", (3, 2), (3,)),
    case("xp.trapezoid(x, y)", (2, 3), (2, 3)),
]

NOTES = {
    "prod": "No derivative divides by an entry, so all are exact at zeros. So too for `cumprod`.",
}
