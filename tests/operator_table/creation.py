from operator_table import case

CASES = [
    case("xp.asarray(x)"),
    *[case(f"xp.{name}_like(x)") for name in ("zeros", "ones")],
    case("xp.full_like(x, 2.5)"),
    case("xp.zeros((2, 1)) + xp.ones(3, dtype='float32')"),
    case("xp.full((2, 3), 7)"),
    case("xp.arange(5)"),
    case("xp.arange(1, 0, -0.25)"),
    case("xp.linspace(-1, 1, 4, endpoint=False)"),
    case("xp.eye(2, 3, k=1)"),
]
