import numpy as np

from operator_table import (
    case,
    complexes,
    given,
    integers,
    invertible,
    positive_definite,
    reals,
    symmetric,
)

_SQUARES = [
    invertible((2, 1, 1)),
    reals((2, 2)),
    given([[0.5, 2.0, -1.0], [1.0, -0.5, 2.0], [3.0, 1.0, 0.25]]),
    invertible((2, 4, 4)),
    invertible((2, 2), complex=True),
    invertible((0, 4, 4)),
    invertible((2, 0, 0)),
]
_RECTANGLES = [invertible((2, 4, 2)), invertible((2, 3)), invertible((3, 2), complex=True)]
_HERMITIAN = [symmetric((2, 3, 3)), symmetric((2, 2), complex=True), symmetric((0, 2, 2))]
_POSITIVE = [
    positive_definite((2, 3, 3)),
    positive_definite((2, 2), complex=True),
    positive_definite((0, 2, 2)),
    given(2 * np.eye(4)),
]
_RANK_TWO = given([[1.0, 2, 0, 1], [0, 1, 1, 2], [1, 3, 1, 3], [2, 4, 0, 2]])
_PROJECTORS = "v[..., :, None, :] * xp.conj(v[..., None, :, :])"
# Eigenvalues come in no order, so they are summed, with a weight that tells them apart.
_WEIGHTED = "w, v = xp.linalg.eig(x); (v * w[..., None, :] + 0j) @ xp.conj(v.mT)"
_ROTATION = given([[1.0, -2, 0.5], [2, 1.5, 0], [0.25, 1, -3]])


def _series(a):
    """The exponential by its definition. SciPy's is off by more than the harness allows."""
    total = eye = np.eye(a.shape[-1], dtype=np.longdouble)
    for k in range(50, 0, -1):
        total = eye + a @ total / k
    return total.astype(a.dtype)


def _of_eigenvalues(f):
    def function(a):
        values, v = np.linalg.eigh((a + a.mT.conj()) / 2)
        return v * f(values)[..., None, :] @ v.mT.conj()

    return function


def _polar(a):
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    return u @ vh, vh.mT.conj() * values[..., None, :] @ vh


def _lstsq(a, b):
    x, _, rank, values = np.linalg.lstsq(a, b)
    residuals = (np.abs(b - a @ x) ** 2).sum(0)
    return x, np.atleast_1d(residuals), np.int64(rank), values


CASES = [
    *[case(f"xp.linalg.{name}(x)", x) for name in ("det", "slogdet", "inv") for x in _SQUARES],
    case("xp.linalg.det(x)", _RANK_TWO),
    case("xp.linalg.det(x)", given(np.ones((3, 3)))),
    case("xp.linalg.solve(x, y)", invertible((2, 3, 3)), (3,)),
    case("xp.linalg.solve(x, y)", invertible((2, 1, 2, 2)), (2, 2, 1)),
    case("xp.linalg.solve(x, y)", invertible((4, 4)), (2, 4, 2)),
    case("xp.linalg.solve(x, y)", invertible((2, 4, 4)), complexes((4,))),
    *[
        case(
            f"xp.linalg.solve_triangular(x, y, {options})",
            *inputs,
            reference=f"scipy.linalg.solve_triangular(x, y, {options})",
        )
        for options, *inputs in (
            ("lower=True", invertible((4, 4)), (4, 2)),
            ("'C', unit_diagonal=True", invertible((3, 3), complex=True), (3,)),
            ("trans=1, lower=True", invertible((2, 2)), (2,)),
        )
    ],
    case("xp.linalg.cholesky(x)", positive_definite((2, 3, 3))),
    case("xp.linalg.cholesky(x, upper=True)", positive_definite((2, 2), complex=True)),
    *[case("xp.linalg.qr(x)", x) for x in _RECTANGLES],
    *[case("xp.linalg.qr(x, mode='complete')", x) for x in (*_RECTANGLES, invertible((2, 0)))],
    *[case("xp.linalg.eigvalsh(x)", x) for x in _HERMITIAN],
    *[case(f"w, v = xp.linalg.eigh(x); w, {_PROJECTORS}", x) for x in _HERMITIAN],
    *[
        entry
        for x in (invertible((2, 2, 2)), invertible((3, 3), complex=True), _ROTATION)
        for entry in (
            case("xp.sum(xp.sin(xp.linalg.eigvals(x) + 0j), axis=-1)", x),
            case(_WEIGHTED, x),
        )
    ],
    *[case("xp.linalg.svdvals(x)", x) for x in (*_RECTANGLES, invertible((0, 2)))],
    *[
        case("u, s, v = xp.linalg.svd(x, full_matrices=False); s, u[..., :1] * v[..., :1, :]", x)
        for x in (*_RECTANGLES, invertible((3, 3)))
    ],
    case("v = xp.linalg.svd(x).U[:, 2:]; v @ v.mT", invertible((4, 2))),
    case("v = xp.linalg.svd(x).Vh[1:]; xp.conj(v.mT) @ v", complexes((1, 3))),
    *[case("xp.linalg.pinv(x)", x) for x in (*_RECTANGLES, given(np.eye(3, 2)))],
    case("xp.linalg.pinv(x @ y, rtol=1e-4)", invertible((3, 2)), invertible((2, 3))),
    case("xp.linalg.pinv(x, rtol=0.3)", given([[[4.0, 1], [2, 1]], [[1, 0], [0, 1]]])),
    case("xp.linalg.matrix_rank(x)", given([np.ones((2, 3)), np.eye(2, 3)], frozen=True)),
    case("xp.linalg.matrix_rank(x, rtol=0.3)", given([[4.0, 1], [2, 1]])),
    case("xp.linalg.lstsq(x, y)", invertible((4, 2)), (4,), reference=_lstsq),
    case("xp.linalg.lstsq(x, y)", invertible((2, 3), complex=True), (2, 2), reference=_lstsq),
    *[
        case("xp.linalg.expm(x)", x, reference=_series)
        for x in (reals((2, 3, 3)), complexes((2, 2)), given(np.zeros((2, 2))))
    ],
    *[
        case(f"xp.linalg.{name}(x)", x, reference=_of_eigenvalues(f))
        for name, f in (("sqrtm", np.sqrt), ("logm", np.log))
        for x in _POSITIVE
    ],
    *[
        case(
            "xp.linalg.matrix_function(lambda w: xp.sin(y * w), x)",
            x,
            (),
            reference=lambda x, y: _of_eigenvalues(lambda w: np.sin(y * w))(x),
        )
        for x in (symmetric((2, 3, 3)), symmetric((2, 2), complex=True))
    ],
    *[case("xp.linalg.polar(x)", x, reference=_polar) for x in (*_RECTANGLES, _ROTATION)],
    *[case(f"xp.linalg.matrix_power(x, {n})", invertible((2, 2, 2))) for n in (-2, 0, 5)],
    case("xp.linalg.matrix_power(x, 3)", integers(-2, 3, (2, 2))),
    *[
        case(f"xp.linalg.vector_norm(x, axis=-1, ord={order})")
        for order in (2, 1, 0, 3, 4, 0.5, -1, "xp.inf", "-xp.inf")
    ],
    case("xp.linalg.vector_norm(x, axis=(0, 2), keepdims=True)", complexes((2, 1, 2))),
    case("xp.linalg.vector_norm(x * 1e6) / 1e6"),
    case("xp.linalg.vector_norm(x, axis=0)", (0, 2)),
    *[
        case(f"xp.linalg.matrix_norm(x, ord={order})", invertible((2, 2, 3)))
        for order in ("'fro'", "'nuc'", 1, -1, 2, -2, "xp.inf", "-xp.inf")
    ],
    case("xp.linalg.matrix_norm(x, keepdims=True)", complexes((2, 2))),
    case("xp.linalg.norm(x)", (2, 2, 2)),
    case("xp.linalg.norm(x, 1, 0)"),
    case("xp.linalg.norm(x, 1, (2, 0), True)", (2, 2, 3)),
    case("xp.linalg.diagonal(x, offset=1)", (2, 2, 3)),
    case("xp.linalg.trace(x, offset=-1)", (2, 3, 2)),
    case("xp.linalg.outer(x, y)", (2,), (3,)),
    case("xp.linalg.cross(x, y)", (3,), (2, 3)),
    case("xp.linalg.matmul(x, xp.linalg.matrix_transpose(x))"),
    case("xp.linalg.tensordot(x, y, axes=1)", (2, 3), (3,)),
    case("xp.linalg.vecdot(x, y)", (2, 3), (3,)),
]

NOTES = {
    "linalg.det": "Every derivative holds at singular matrices too.",
    **dict.fromkeys(
        ("linalg.sqrtm", "linalg.logm", "linalg.polar", "linalg.matrix_function"),
        "Every derivative holds at repeated values too.",
    ),
    "linalg.vector_norm": "At 0 the first derivative is 0, and higher ones are NaN.",
    **dict.fromkeys(
        ("linalg.eigvalsh", "linalg.eigvals", "linalg.svdvals"),
        "At repeated values, derivatives beyond the first are NaN.",
    ),
    **dict.fromkeys(
        ("linalg.eigh", "linalg.eig", "linalg.svd"),
        "At repeated values, the derivatives of the vectors are NaN.",
    ),
}
