from operator_table import case

_PRODUCTS = [
    ((2, 3), (3, 2)),
    ((3,), (3,)),
    ((3,), (3, 2)),
    ((2, 3), (3,)),
    ((2, 1), (1, 2)),
    ((2, 1, 2), (2, 2)),
    ((2,), (2, 2, 1)),
    ((2, 1, 1, 2), (2, 2, 1)),
    ((2, 0), (0, 3)),
]

CASES = [
    *[case("x @ y", *shapes) for shapes in _PRODUCTS],
    case("xp.matmul(x, x)", (2, 2)),
    case("x.astype('int64') @ x.astype('int32').T"),
]
