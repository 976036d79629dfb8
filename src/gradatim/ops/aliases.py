"""NumPy's names for operators that the Array API names otherwise."""

from gradatim.ops import arithmetic, bitwise, reduction, rounding, trigonometry

__all__ = [
    "absolute",
    "amax",
    "amin",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "around",
    "bitwise_not",
    "degrees",
    "fix",
    "invert",
    "left_shift",
    "mod",
    "power",
    "radians",
    "right_shift",
    "true_divide",
]

absolute = arithmetic.abs
power = arithmetic.pow
true_divide = arithmetic.divide
invert = bitwise.bitwise_invert
bitwise_not = bitwise.bitwise_invert
left_shift = bitwise.bitwise_left_shift
right_shift = bitwise.bitwise_right_shift
amax = reduction.max
amin = reduction.min
around = rounding.round
fix = rounding.trunc
mod = rounding.remainder
degrees = trigonometry.rad2deg
radians = trigonometry.deg2rad
arccos = trigonometry.acos
arccosh = trigonometry.acosh
arcsin = trigonometry.asin
arcsinh = trigonometry.asinh
arctan = trigonometry.atan
arctan2 = trigonometry.atan2
arctanh = trigonometry.atanh
