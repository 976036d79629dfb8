from operator_table import case, complexes

CASES = [
    entry
    for name in ("var", "std")
    for entry in (
        case(f"xp.{name}(x, axis=1)"),
        case(f"xp.{name}(x, correction=1)"),
        case(f"x.{name}(axis=(0, 2), ddof=1, keepdims=True)", (2, 2, 2)),
        case(f"xp.{name}(x, axis=-1)", complexes((2, 3))),
        case(f"xp.{name}(x, axis=1)", (0, 3)),
    )
]

NOTES = {"std": "Where all entries are equal the first derivative is 0, and higher ones are NaN."}
