from operator_table import case

CASES = [
    case("xp.roll(x, 2)"),
    case("xp.roll(x, (1, -4), axis=(0, 1))"),
    case("xp.roll(x, 1, axis=0)", (0, 2)),
    case("xp.tile(x, (2, 1, 2))", (2, 2)),
    case("xp.tile(x, 0)"),
    case("xp.repeat(x, 2)", (2, 2)),
    case("xp.repeat(x, [2, 0, 1], axis=1)"),
    case("xp.pad(x, ((1, 0), (0, 2)))"),
    case("xp.pad(x, 1, constant_values=y)", (1, 2), (2, 2)),
    *[
        case(f"xp.pad(x, ((0, 1), (4, 2)), mode='{mode}')")
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
]
