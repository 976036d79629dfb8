import numpy as np

from operator_table import case, complexes, given, integers


def _added(x, axis, index, source):
    result = x.copy()
    np.add.at(result, (slice(None),) * axis + (index,), source)
    return result


def _largest(values, index, n):
    least = -np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).min
    return np.stack([values[index == k].max(axis=0, initial=least) for k in range(n)])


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
    case(
        "xp.segment_sum(x, y, 4)",
        (5, 2),
        given([3, 0, 3, 1, 3]),
        reference=lambda x, y: _added(np.zeros((4, 2), x.dtype), 0, y, x),
    ),
    case("xp.segment_sum(x, y, 2)", (0,), integers(0, 2, (0,)), reference="np.zeros(2)"),
    case(
        "xp.segment_max(x, y, 3)",
        (5, 2),
        given([2, 0, 2, 1, 2]),
        reference=lambda x, y: _largest(x, y, 3),
    ),
    case(
        "xp.segment_max(x, y, 3)",
        integers(-9, 0, (4,)),
        given([2, 0, 2, 0]),
        reference=lambda x, y: _largest(x, y, 3),
    ),
]

NOTES = {"segment_max": "Equal maxima share the gradient evenly."}
