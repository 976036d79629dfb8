from operator_table import case

CASES = [
    case("xp.reshape(x, (3, -1))"),
    case("x.T.reshape(6)"),
    case("xp.permute_dims(x, (2, 0, -2))", (2, 2, 2)),
    case("xp.matrix_transpose(x)", (1, 2, 3)),
    case("xp.expand_dims(x, axis=-2)"),
    case("xp.squeeze(x)", (1, 2, 1)),
    case("xp.squeeze(x, axis=2)", (1, 2, 1)),
    case("xp.broadcast_to(x, (2, 2, 2))", (2, 1)),
    case("xp.concat([x, y, x], axis=-1)", (2, 1), (2, 2)),
    case("xp.concat([x, y], axis=None)", (2, 1), (2,)),
    case("xp.concat([x, y])", (0, 2), (1, 2)),
    case("xp.stack([x, y, x], axis=1)", (2,), (2,)),
    case("xp.stack([x, y])", (), ()),
    *[case(f"xp.astype(x, '{dtype}')") for dtype in ("float32", "float64", "int32", "bool")],
]
