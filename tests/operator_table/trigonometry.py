from operator_table import between, case, complexes, elementwise, integers, reals

_NEAR_ZERO = [0.0, 1e-12, -1e-4]
_INSIDE = between(-0.8, 0.8), [*_NEAR_ZERO, 0.999, -0.999]
_DOMAINS = {
    **dict.fromkeys(["sin", "cos", "tanh"], (reals(), [0.01, 0.7, 3.0, 25.0])),
    "tan": (between(-1, 1), [*_NEAR_ZERO, 1.57, 100.0]),
    "asin": _INSIDE,
    "acos": _INSIDE,
    "atanh": _INSIDE,
    "atan": (reals(), [*_NEAR_ZERO, 1e6, -1e30]),
    "asinh": (reals(), [*_NEAR_ZERO, 1e6, -1e30]),
    "acosh": (between(1.5, 3), [1.001, 1e6, 1e30]),
    "sinh": (reals(), [*_NEAR_ZERO, 300.0]),
    "cosh": (reals(), [*_NEAR_ZERO, -300.0]),
}
_PLANE = [(0.0, 1.0), (-1.0, 0.0), (3e-30, -4e-30), (3e30, 4e30)]

CASES = [
    *[elementwise(f"xp.{name}(x)", given, points=at) for name, (given, at) in _DOMAINS.items()],
    *[elementwise(f"xp.{name}(x)", complexes()) for name in _DOMAINS],
    *[
        elementwise(f"xp.{name}(x, y)", reals(), reals(), points=_PLANE)
        for name in ("atan2", "hypot")
    ],
    elementwise(
        "xp.sinc(x)", precise="mp.sincpi(x)", points=[*_NEAR_ZERO, 0.1, 1.0, 1.9, 1e6 + 0.3]
    ),
    elementwise("xp.sinc(x)", complexes(), precise="mp.sincpi(x)"),
    case("xp.deg2rad(x), xp.radians(x), xp.rad2deg(x) / 50, xp.degrees(x) / 50"),
    case("xp.arcsin(x), xp.arccos(x), xp.arctanh(x), xp.arccosh(x + 2)", between(-0.5, 0.5, (2,))),
    case("xp.arctan(x), xp.arcsinh(x), xp.arctan2(x, -2)"),
    case("xp.atan(x), xp.hypot(x, 2), xp.sinc(x)", integers(-3, 3, (4,))),
]

NOTES = {"hypot": "At the origin the derivative is 0, and higher ones are NaN."}
