from operator_table import case, integers

CASES = [
    case("xp.sort(x), xp.sort(x, axis=0)"),
    case("xp.sort(x, axis=None)", (2, 2)),
    case("xp.sort(x)", (2, 0)),
    case("xp.sort(x, descending=True)", reference="-np.sort(-x)"),
    case("xp.argsort(x, axis=0, stable=True)", integers(0, 3, (5, 2))),
    case(
        "xp.argsort(x, descending=True)",
        integers(0, 3, (2, 5)),
        reference="np.argsort(-x, stable=True)",
    ),
    case("tuple(xp.top_k(x, 2))", reference="-np.sort(-x)[:, :2], np.argsort(-x)[:, :2]"),
    case(
        "xp.top_k(x, 3, axis=0).indices",
        integers(0, 3, (5, 2)),
        reference="np.argsort(-x, axis=0, stable=True)[:3]",
    ),
    case("xp.unique_values(x)", reference="np.unique(x)", data_dependent=True),
    *[
        case(f"tuple(xp.unique_{kind}(x))", integers(0, 4, (2, 3)), data_dependent=True)
        for kind in ("all", "counts", "inverse")
    ],
]

NOTES = {
    "sort": "Equal entries keep their order, and each its own gradient.",
    "unique_values": "The first of equal entries takes the gradient.",
}
