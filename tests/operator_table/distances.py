from operator_table import case

_SCIPY = "scipy.spatial.distance.cdist"

CASES = [
    case("xp.cdist(x, y)", (2, 3), (4, 3), reference=f"{_SCIPY}(x, y)"),
    case("xp.cdist(x, y, p=1)", (2, 2), (3, 2), reference=f"{_SCIPY}(x, y, 'cityblock')"),
    case("xp.cdist(x, y, 4)", (2, 2), (3, 2), reference=f"{_SCIPY}(x, y, 'minkowski', p=4)"),
    *[
        case("xp.cdist(x, y)", *shapes, reference="np.linalg.norm(x[..., None, :] - y, axis=-1)")
        for shapes in (((2, 2, 3), (1, 3)), ((0, 3), (2, 3)))
    ],
]

NOTES = {"cdist": "At a distance of 0 the first derivative is 0, and higher ones are NaN."}
