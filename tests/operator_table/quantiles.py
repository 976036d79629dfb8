from operator_table import case, given

CASES = [
    case("xp.median(x)"),
    case("xp.median(x, axis=1, keepdims=True)"),
    case("xp.median(x, axis=(2, 0))", (2, 3, 2)),
    case("xp.quantile(x, [0, 0.3, 1], axis=-1)", reference="np.quantile(x, [0, 0.3, 1], -1)"),
    case("xp.quantile(x, 0.5 + y / 8, axis=0, keepdims=True)", (4, 2), given([-0.5, 0.4])),
    case("xp.quantile(x, 0.5, axis=0)", (1, 2)),
    *[
        case(f"xp.quantile(x, 0.3, method='{m}')")
        for m in ("lower", "higher", "nearest", "midpoint")
    ],
]

NOTES = {
    "median": "Gradients follow the entries that are read. Any NaN gives NaN, as in `quantile`."
}
