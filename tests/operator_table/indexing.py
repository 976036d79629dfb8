from operator_table import booleans, case, given, integers

_KEYS = ["1", "-1, 2", ":, 1:", "..., None, ::-2", "None", "1:, 2:0:-1", "()", "0, 5:"]
_KEYS += [":, [2, 0, 2]", "[0, 1, 0], [2, 2, 2]", "[[1], [0]], None, [0, -1]", "[True, False]"]

CASES = [
    *[case(f"x[{key}]") for key in _KEYS],
    case("x[:, y]", (2, 3), integers(-3, 3, (2, 2))),
    case("x[y, :, z]", (2, 2, 3), integers(-2, 2, (3,)), integers(-3, 3, ())),
    case("x[y]", (2, 3), integers(0, 2, (0,))),
    case("x[y]", (2, 2), given([[True, False], [True, True]]), data_dependent=True),
    case("x[y] = 1; x[y], x", (2, 3), booleans((0, 3)), data_dependent=True),
    case("x[:, 1:] = y; x", (2, 3), (2,)),
    case("x[0][1] = y; x", (2, 3), ()),
    case("x[y] = z; x", (3,), given([0, 2, 0]), (3,)),
    case("x[:, y] = z; x", (2, 3), given([1, -2]), (2, 1)),
    case("x[y] = z; x", (3,), integers(0, 3, (0,)), (0,)),
    case("x[[0, 1, 0], [2, 2, 2]] = y; x", (2, 3), (3,)),
    case("x[y] += z; x", (3,), given([0, 0]), (2,)),
    case("x[y] = z; x", (2, 3), booleans((2, 3)), ()),
    case("x[y, 1:] = z; x", (2, 3), booleans((2,)), (2,)),
]
