import numpy as np

from operator_table import case, complexes, given, integers


def _added(x, axis, index, source):
    result = x.copy()
    np.add.at(result, (slice(None),) * axis + (index,), source)
    return result


CASES = [
    case("xp.take(x, y)", (2, 2), integers(-4, 4, (6,))),
    case("xp.take(x, y, axis=-1)", complexes((2, 3)), integers(-3, 3, (2, 2))),
    case("xp.take(x, y, axis=0)", (2, 3), integers(0, 2, (0,))),
    case("xp.take_along_axis(x, y, axis=1)", (2, 3), integers(-3, 3, (2, 4))),
    case("xp.take_along_axis(x, y, axis=0)", (2, 1, 2), integers(0, 2, (3, 2, 1))),
    case(
        "xp.index_add(x, 0, y, z)",
        (3,),
        given([0, -1, 0]),
        (3,),
        reference=lambda x, y, z: _added(x, 0, y, z),
    ),
    case(
        "xp.index_add(x, -1, y, z, alpha=2)",
        (2, 3),
        integers(0, 3, (4,)),
        (4,),
        reference=lambda x, y, z: _added(x, 1, y, 2 * z),
    ),
]
