import numpy as np

from operator_table import case, elementwise, given, integers, reals

_SPECIAL = given([[np.nan], [np.inf], [-np.inf], [0.0]], frozen=True)
_APART = given([-2.3, -0.7, 0.3, 1.7, 2.1])

CASES = [
    elementwise("xp.maximum(x * x, y)", reals(), reals(), precise="max(x * x, y)"),
    elementwise("xp.minimum(xp.exp(x), y)", reals(), reals(), precise="min(mp.exp(x), y)"),
    *[
        case(f"xp.{name}(x, y)", _APART, _SPECIAL)
        for name in ("maximum", "minimum", "fmax", "fmin")
    ],
    case("xp.maximum(x, 0), xp.minimum(0.5, x), xp.maximum(x > 0, x < -1)", integers(-3, 3, (6,))),
    case("xp.clip(x, y, z)", _APART, given([[-1.0], [0.8]]), given([[1.0], [-0.2]])),
    case("xp.clip(x, min=0), xp.clip(x, max=0.5), xp.clip(x), xp.clip(y, -1, 1)", _APART, _SPECIAL),
    case("xp.clip(x, -1000, 3)", integers(-9, 9, (6,), "int8")),
    case("xp.nan_to_num(x + y, nan=1.0, posinf=2.0, neginf=-3.0)", _APART, _SPECIAL),
    case("xp.isfinite(xp.nan_to_num(x))", _SPECIAL),
]

NOTES = {
    **dict.fromkeys(["maximum", "minimum"], "A tie shares the derivative equally."),
    **dict.fromkeys(["fmax", "fmin"], "A tie's derivative goes to the first operand."),
    "clip": "At a bound, the derivative goes to `x`.",
}
