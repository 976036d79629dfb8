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
    case("xp.arange(7, -3, -4, dtype='int32')"),
    case("xp.identity(2)"),
    case("y = xp.empty((2, 3), dtype=x.dtype); y[...] = x; y"),
    case("y = xp.empty_like(x); y[...] = x; y"),
    case("xp.full((2, 3), x)", (), reference="x + np.zeros((2, 3))"),
    case("xp.linspace(x, y, 4)", (), ()),
    case("xp.linspace(x, y, 3, endpoint=False)", (2,), ()),
    case("xp.linspace(x, 2.0, 1)", ()),
    case("xp.meshgrid(x, y)", (2,), (3,)),
    case("xp.meshgrid(x, y, x, indexing='ij')", (2,), (1,)),
]
