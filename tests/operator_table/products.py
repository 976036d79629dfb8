from operator_table import case, complexes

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
    *[case("xp.dot(x, y)", *s) for s in (((3,), (3,)), ((), (2,)), ((2, 3), (2, 3, 1)))],
    *[case("xp.inner(x, y)", *s) for s in (((2, 3), (1, 3)), ((2,), ()), ((2, 0), (0,)))],
    case("xp.outer(x, y)", (2, 2), (3,)),
    case("xp.kron(x, y)", (2, 2), (3,)),
    case("xp.tensordot(x, y)", (2, 2, 3), (2, 3)),
    case("xp.tensordot(x, y, axes=0)", (2,), (3,)),
    case("xp.tensordot(x, y, axes=((-1, 0), (0, 2)))", (2, 2, 3), (3, 1, 2)),
    case("xp.vecdot(x, y)", complexes((2, 1, 2)), complexes((3, 2))),
    case("xp.vecdot(x, y, axis=-2)", (3, 2), (2, 3, 1)),
    case("xp.cross(x, y)", (2, 3), (3,)),
    case("xp.cross(x, y, axis=-2)", (3, 2), (2, 3, 1)),
]
