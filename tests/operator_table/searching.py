from operator_table import between, booleans, case, given, integers


def _interp(keywords, *inputs):
    source = f"xp.interp(x, xp.asarray([-1.0, 0.0, 1.0], dtype=y.dtype) + y, z{keywords})"
    between_points, shifts = given([-1.5, -0.5, 0.4, 0.6, 1.5]), between(-0.1, 0.1, (3,))
    # Named as a reference, NumPy need not keep float32, which its interp doesn't.
    return case(source, between_points, shifts, (3,), *inputs, reference=source)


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
    _interp(""),
    _interp(", left=u, right=2.0", ()),
    _interp(", period=2.75"),
]

NOTES = {"interp": "At a point, the slope of the line to its right; at the last, of the last line."}
