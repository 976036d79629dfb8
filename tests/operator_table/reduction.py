from operator_table import case

_OPTIONS = ("", ", axis=0", ", axis=-1, keepdims=True", ", axis=(1, 0)", ", axis=()")

CASES = [
    *[case(f"xp.{name}(x{options})") for name in ("sum", "mean") for options in _OPTIONS],
    case("x.sum()", ()),
    case("xp.sum(x > 0, axis=1)"),
    case("xp.sum(x, axis=0)", (0, 2)),
    case("xp.mean(x.astype('int64'))"),
    *[case(f"xp.{name}(x, axis=1)") for name in ("max", "min")],
    *[case(f"xp.{name}(x > 0, axis=0)") for name in ("all", "any")],
]
