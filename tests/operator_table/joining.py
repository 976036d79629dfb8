from operator_table import case

CASES = [
    case("xp.concat([x, y, x], axis=-1)", (2, 1), (2, 2)),
    case("xp.concat([x, y], axis=None)", (2, 1), (2,)),
    case("xp.concat([x, y])", (0, 2), (1, 2)),
    case("xp.stack([x, y, x], axis=1)", (2,), (2,)),
    case("xp.stack([x, y])", (), ()),
    case("xp.concatenate([x, y], axis=1)", (2, 1), (2, 2)),
    case("xp.hstack([x, y]), xp.hstack([z, z])", (), (2,), (2, 1)),
    case("xp.vstack([x, y])", (3,), (2, 3)),
    case("xp.column_stack([x, y])", (2,), (2, 2)),
    case("xp.unstack(x, axis=-1)"),
    case("xp.split(x, 3, axis=1)"),
    case("xp.split(x, [1, -1, 5], axis=-1)"),
    case("xp.array_split(x, 2, axis=1)"),
]
