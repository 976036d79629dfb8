from operator_table import case, complexes, elementwise, given, integers, positive, reals

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}

CASES = [
    elementwise("xp.negative(x)", precise="-x"),
    elementwise("xp.positive(x)", precise="x"),
    elementwise("xp.square(x)", precise="x * x"),
    elementwise("xp.abs(x)"),
    *[
        elementwise(f"xp.{name}(x, y)", reals(), reals(), precise=f"x {sign} y")
        for name, sign in _SIGNS.items()
    ],
    elementwise("(2 - x) * 3 / (x * x + 1.5) - 1 / x + (-x)"),
    *[elementwise(f"x ** {power}") for power in (0, 1, 2, 3, 7, 11, -1, -2, -9, 2.0)],
    *[elementwise(f"x ** {power}", positive()) for power in (0.5, -0.5, 2.5)],
    elementwise("2.5 ** x"),
    elementwise("xp.pow(x, y)", positive(), reals()),
    elementwise("xp.power(x, y)", complexes(), complexes(), precise="x ** y"),
    elementwise("x ** -2 + x ** 1.5", complexes()),
    elementwise("xp.true_divide(x, y)", complexes(), reals(), precise="x / y"),
    *[elementwise(f"xp.{name}(x)", complexes()) for name in ("abs", "sign")],
    elementwise("xp.sign(x) * x"),
    elementwise("xp.absolute(x)", precise="abs(x)"),
    elementwise("xp.fabs(x)"),
    elementwise("xp.reciprocal(x)", precise="1 / x", points=[4.0, 1e-30, 1e30]),
    elementwise("xp.copysign(x, y)", reals(), reals(), precise="abs(x) * mp.sign(y)"),
    elementwise("xp.nextafter(x, y)", reals(), reals(), precise="x"),
    case("xp.nextafter(x, 3) > x"),
    case("xp.signbit(xp.copysign(x, y))", (3,), given([0.0, -0.0, -1.0], frozen=True)),
    case("x ** y", (2, 4), given([0.0, 1.0, 2.0, 3.0], frozen=True)),
    case("x ** y, xp.sign(x)", integers(-4, 4, (5,)), integers(0, 4, (5,))),
    case("xp.sum(x.astype('int32') ** 2 * 3 - 1)"),
    case("xp.abs(x.astype('int8'))"),
    case("x.astype('int64') / 2"),
]

NOTES = {
    "abs": "Every derivative at a real 0 is 0. At a complex 0, those beyond the first are NaN.",
    "sign": "The derivative at 0 is 0.",
    "pow": "`x ** 0` is constant in `x`, and `0 ** y` in `y` from 0 up.",
}
