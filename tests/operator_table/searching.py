from operator_table import between, booleans, case, given, integers

_KNOTS = "xp.asarray([-1.0, 0.0, 1.0], dtype=y.dtype) + y"
_OFF_KNOTS = given([-1.5, -0.5, 0.4, 0.6, 1.5])

CASES = [
    case("xp.argmax(x), xp.argmin(x, keepdims=True)"),
    case("xp.argmax(x, axis=0, keepdims=True), xp.argmin(x, axis=-1)"),
    case("xp.argmax(x, axis=1), xp.argmin(x, axis=1)", booleans((3, 4))),
    case("xp.count_nonzero(x, axis=1), xp.count_nonzero(x, keepdims=True)", integers(0, 2, (2, 3))),
    case("xp.nonzero(x)", integers(0, 2, (2, 3)), data_dependent=True),
    case("xp.searchsorted(xp.sort(x), y)", (4,), (2, 3)),
    case(
        "xp.searchsorted(x, y, side='right', sorter=xp.argsort(x))",
        integers(0, 4, (5,)),
        integers(0, 4, (4,)),
    ),
    case("xp.isin(x, y)", integers(0, 5, (2, 3)), integers(0, 5, (2,))),
    case("xp.isin(x, y, invert=True)", integers(0, 40, (9,)), integers(0, 40, (4, 5))),
    case(f"xp.interp(x, {_KNOTS}, z)", _OFF_KNOTS, between(-0.1, 0.1, (3,)), (3,)),
    case(
        f"xp.interp(x, {_KNOTS}, z, left=u, right=2.0)",
        _OFF_KNOTS,
        between(-0.1, 0.1, (3,)),
        (3,),
        (),
    ),
    case(f"xp.interp(x, {_KNOTS}, z, period=2.75)", _OFF_KNOTS, between(-0.1, 0.1, (3,)), (3,)),
]

NOTES = {"interp": "At a point, the slope of the line to its right; at the last, of the last line."}
