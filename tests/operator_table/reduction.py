from operator_table import case, given, integers

_OPTIONS = ("", ", axis=0", ", axis=-1, keepdims=True", ", axis=(1, 0)", ", axis=()")
_NOT_FINITE = given([["nan", 1, 2], [1, 2, "nan"], ["-inf", 0, "inf"]], "float64", frozen=True)

CASES = [
    *[case(f"xp.{name}(x{options})") for name in ("sum", "mean") for options in _OPTIONS],
    case("x.sum()", ()),
    case("xp.sum(x > 0, axis=1)"),
    case("xp.sum(x, axis=0)", (0, 2)),
    case("xp.mean(x.astype('int64'))"),
    *[
        entry
        for name in ("max", "min")
        for entry in (
            case(f"xp.{name}(x, axis=1)"),
            case(f"x.{name}()"),
            case(f"xp.a{name}(x, axis=(0, 2), keepdims=True)", (2, 2, 2)),
            case(f"xp.{name}(x, axis=1)", (0, 3)),
            case(f"xp.{name}(x, axis=0)", integers(-9, 9, (3, 4), "int32")),
            case(f"xp.{name}(x > 0, axis=0)"),
            case(f"xp.{name}(x, axis=1)", _NOT_FINITE),
        )
    ],
    *[case(f"xp.{name}(x > 0, axis=0)") for name in ("all", "any")],
    *[case(f"xp.{name}(x, keepdims=True)", (0, 2)) for name in ("all", "any")],
]

NOTES = dict.fromkeys(("max", "min"), "Ties share the derivative equally.")
