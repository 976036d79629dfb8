from operator_table import case, elementwise, positive, reals

_SPREAD = [0.01, 0.7, 3.0, 25.0]
_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}

CASES = [
    elementwise("xp.negative(x)", precise="-x"),
    elementwise("xp.positive(x)", precise="x"),
    elementwise("xp.square(x)", precise="x * x"),
    elementwise("xp.abs(x)"),
    *[elementwise(f"xp.{name}(x)", points=_SPREAD) for name in ("exp", "sin", "cos", "tanh")],
    *[elementwise(f"xp.{name}(x)", positive(), points=_SPREAD) for name in ("log", "sqrt")],
    *[
        elementwise(f"xp.{name}(x, y)", reals(), reals(), precise=f"x {sign} y")
        for name, sign in _SIGNS.items()
    ],
    elementwise("(2 - x) * 3 / (x * x + 1.5) - 1 / x + (-x)"),
    *[elementwise(f"x ** {power}") for power in (0, 1, 2, 3, 7, 11, -1, -2, -9, 2.0)],
    *[elementwise(f"x ** {power}", positive()) for power in (0.5, -0.5, 2.5)],
    elementwise("2.5 ** x"),
    elementwise("xp.pow(x, y)", positive(), reals()),
    case("xp.sum(x.astype('int32') ** 2 * 3 - 1)"),
    case("xp.abs(x.astype('int8'))"),
    case("x.astype('int64') / 2"),
]

NOTES = {"abs": "The derivative at 0 is 0."}
