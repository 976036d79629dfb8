from operator_table import case, integers

CASES = [
    *[
        entry
        for name in ("diagonal", "trace")
        for entry in (
            case(f"xp.{name}(x)", (3, 3)),
            case(f"xp.{name}(x, 1, 2, 0)", (3, 2, 2)),
            case(f"xp.{name}(x, offset=-4)"),
            case(f"xp.{name}(x[:, None] * x[None, :], offset=-1)", (66,)),
        )
    ],
    case("x.trace()", integers(-3, 3, (2, 2), "int8")),
    case("xp.tril(x), xp.triu(x, k=1)"),
    case("xp.tril(x, k=-1), xp.triu(x)", (2, 2, 2)),
    case("xp.triu(x)", (2,)),
    case("x[xp.triu_indices(2, 1, 3)], x[xp.tril_indices(2)]"),
    case("xp.diag(x), xp.diag(x, k=-1)", (2,)),
    case("xp.diag(x, k=1), xp.diag(x, k=-3)"),
]
