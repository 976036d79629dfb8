from operator_table import between, case, complexes, elementwise, given, integers, positive, reals

_SPREAD = [0.01, 0.7, 3.0, 25.0]
_WIDE = [1e-30, 0.01, 25.0, 1e30]

CASES = [
    elementwise("xp.exp(x)", points=_SPREAD),
    *[elementwise(f"xp.{name}(x)", positive(), points=_SPREAD) for name in ("log", "sqrt")],
    *[elementwise(f"xp.{name}(x)", complexes()) for name in ("exp", "log", "sqrt")],
    elementwise("xp.expm1(x)", points=[0.0, 1e-12, -40.0, 300.0]),
    elementwise("xp.exp2(x)", precise="2 ** x", points=[0.0, -500.0, 500.0]),
    elementwise("xp.log1p(x)", between(-0.5, 2), points=[0.0, 1e-12, -0.999, 1e30]),
    elementwise("xp.log2(x)", positive(), precise="mp.log(x, 2)", points=_WIDE),
    elementwise("xp.log10(x)", positive(), points=_WIDE),
    elementwise("xp.cbrt(x)", precise="mp.sign(x) * mp.cbrt(abs(x))", points=_WIDE),
    elementwise("xp.rsqrt(x)", positive(), reference="x ** -0.5", precise="x ** -0.5"),
    elementwise(
        "xp.logaddexp(x, y)",
        reals(),
        reals(),
        precise="mp.log(mp.exp(x) + mp.exp(y))",
        points=[(0.0, 0.0), (900.0, 901.0), (-900.0, -903.0)],
    ),
    elementwise("xp.logaddexp2(x, y)", reals(), reals(), precise="mp.log(2**x + 2**y, 2)"),
    elementwise("xp.expm1(x) + xp.log1p(x / 8) + xp.log10(x)", complexes()),
    case("xp.exp2(x), xp.log2(x)", complexes((3,))),
    case("xp.log2(x), xp.logaddexp(x, 1)", integers(1, 9, (3,))),
    case("xp.ldexp(x, y)", (2, 3), given([-3, 0, 2])),
]
