from operator_table import booleans, case, integers

_WHOLE, _COUNTS = integers(-99, 99, (2, 3)), integers(0, 9, (3,), "int32")

CASES = [
    *[
        case(f"xp.bitwise_{name}(x, y)", *inputs)
        for name in ("and", "or", "xor")
        for inputs in [(_WHOLE, _COUNTS), (booleans((2, 4)), booleans((4,)))]
    ],
    case("xp.bitwise_invert(x), xp.invert(x > 0), xp.bitwise_not(x)", _WHOLE),
    case("xp.bitwise_left_shift(x, y), xp.left_shift(1, y)", _WHOLE, _COUNTS),
    case("xp.bitwise_right_shift(x, y), xp.right_shift(x, 70)", _WHOLE, _COUNTS),
    case("(x << 3 | 5) ^ (x >> 1 & ~x)", integers(0, 255, (4,), "uint8")),
]
