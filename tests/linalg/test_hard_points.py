"""Products, determinants, norms and spectra at the points where the usual rules fail."""

import math

import mpmath as mp
import numpy as np
import pytest
import sympy

import gradatim as gd
from gradatim import linalg

T = sympy.Symbol("t")


def exact(expression, at, order):
    return [float(expression.diff(T, n).subs(T, sympy.Rational(at))) for n in range(order + 1)]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12 * np.abs(expected).max())


def assert_right_or_nan(found, expected):
    assert_close(np.where(np.isnan(found), expected, found), expected)


def rotation(size):
    return np.linalg.qr(np.random.default_rng(size).normal(size=(size, size))).Q


@pytest.mark.parametrize("at", [0, 1e-30])
@pytest.mark.parametrize("size", [4, 40])
def test_products_with_several_zeros(series, size, at):
    start, slope = np.resize([2.0, 0, 0.5, 0], size), np.resize([0.0, 1, 0, 1], size)
    start[5:], slope[7:] = 1, 0
    factors = [sympy.Rational(a) + int(b) * T for a, b in zip(start, slope, strict=True)]
    running = np.cumprod(factors)
    for f, expected in ((gd.prod, running[-1]), (lambda x: gd.cumprod(x).sum(), running.sum())):
        found = series(lambda t, f=f: f(start + t * slope), at, 3)
        np.testing.assert_allclose(found, exact(expected.expand(), at, 3), rtol=1e-12)


@pytest.mark.parametrize(
    ("size", "rank", "at"),
    [(2, 1, 0), (3, 0, 0), (3, 1, 0), (4, 0, 0), (4, 3, 1e-9), (5, 2, 0), (5, 3, 1e-13), (6, 2, 0)],
)
def test_determinant_at_any_rank(series, rng, size, rank, at):
    a = rng.integers(-3, 4, (size, rank)) @ rng.integers(-3, 4, (rank, size))
    b = rng.integers(-3, 4, (size, size)) + 7 * np.eye(size, dtype=int)
    a_, b_ = sympy.Matrix(a), sympy.Matrix(b)
    polynomial = b_.det() * (-b_.inv() * a_).charpoly(T).as_expr()
    assert_close(series(lambda t: linalg.det(a + t * b), at, 4), exact(polynomial, at, 4))


_GRADED = np.array([[1e-6], [1e12], [1], [1e-12], [1]])
_TINY_ROW = np.array([[1], [1e-30], [1], [1], [1]])


@pytest.mark.parametrize(
    ("scale", "scale_of_slope"),
    [(_GRADED, _GRADED), (_GRADED.T, _GRADED.T), (_GRADED, 1), (_GRADED.T, 1), (_TINY_ROW, 1)],
)
def test_determinant_of_a_badly_scaled_matrix(series, rng, scale, scale_of_slope):
    a, b = rng.normal(size=(5, 5)) * scale, rng.normal(size=(5, 5)) * scale_of_slope
    with mp.workdps(100):
        terms = mp.diffs(lambda t: mp.det(mp.matrix(a) + t * mp.matrix(b)), 0, 3)
        expected = [float(term) for term in terms]
    np.testing.assert_allclose(series(lambda t: linalg.det(a + t * b), 0, 3), expected, rtol=1e-9)


def test_the_hessian_of_a_determinant_beside_a_tiny_row(rng):
    a = rng.normal(size=(5, 5)) * _TINY_ROW
    without = gd.func.hessian(linalg.det)(a * (_TINY_ROW == 1)).numpy()
    assert without[0, 0, 1, 1] == pytest.approx(np.linalg.det(a[2:, 2:]))
    assert_close(gd.func.hessian(linalg.det)(a).numpy(), without)


def test_determinant_of_a_singular_complex_matrix(series):
    a = np.outer([1, 2j, -1], [1 + 1j, 2, 1])
    # With rank one, the determinant is t³ + trace(a) t².
    found = series(lambda t: linalg.det(a + t * np.eye(3)).imag, 0, 3)
    assert_close(found, [0, 0, 2 * np.trace(a).imag, 0])


def test_a_small_determinant_keeps_its_digits(mode):
    a = rotation(3) * [1, 1e-7, 1e-7] @ rotation(3).T
    with mp.workdps(50):
        expected = float(mp.det(mp.matrix(a)))
    assert mode(linalg.det)(a).item() == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize("size", [2, 5])
def test_factors_are_not_taken_for_constants(series, size):
    base = np.eye(size)
    base[:2, :2] = [[2, 1], [1, 3]]
    slope, volume = np.diag(np.arange(size) < 2) * 1.0, T**2 + 5 * T + 5
    cases = [
        (lambda a: linalg.slogdet(a).logabsdet, sympy.log(volume)),
        (lambda a: linalg.solve(a, np.ones(size))[:2].sum(), (3 + 2 * T) / volume),
        (lambda a: linalg.cholesky(a)[1, 1], sympy.sqrt(volume / (2 + T))),
    ]
    for f, expected in cases:
        assert_close(series(lambda t, f=f: f(base + t * slope), 0, 3), exact(expected, 0, 3))


_V = np.array([1.0, 2.0])
NORMS = {
    "2": (lambda t: linalg.vector_norm(t * _V) ** 2, 5 * T**2),
    "1": (lambda t: linalg.vector_norm(t * _V, ord=1) ** 2, 9 * T**2),
    "inf": (lambda t: linalg.vector_norm(t * _V, ord=math.inf) ** 2, 4 * T**2),
    "-inf": (lambda t: linalg.vector_norm(t * _V + [0, 1], ord=-math.inf) ** 2, T**2),
    "4": (lambda t: linalg.vector_norm(t * _V, ord=4) ** 2, sympy.sqrt(17) * T**2),
    "complex": (lambda t: gd.cos(linalg.vector_norm(t * np.array([3j, 4]))), sympy.cos(5 * T)),
    "one entry": (lambda t: linalg.vector_norm(t[None]) ** 2, T**2),
    "nuclear": (lambda t: linalg.matrix_norm(t * np.diag(_V), ord="nuc") ** 2, 9 * T**2),
    "std": (lambda t: gd.std(0.1 + t * np.arange(3)) ** 2, 2 * T**2 / 3),
    "cdist": (lambda t: gd.cdist(t * _V[None], np.zeros((1, 2))).sum() ** 2, 5 * T**2),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_at_zero_has_no_slope_and_no_wrong_curvature(series, name):
    f, expression = NORMS[name]
    found, expected = series(f, 0, 3), exact(expression, 0, 3)
    assert_close(found[:2], expected[:2])
    assert_right_or_nan(found, expected)


def test_the_laplacian_of_a_squared_norm_is_right_or_nan(mode):
    def laplacians(points):
        x = gd.to_tensor(points, stop_gradient=False)
        return gd.calculus.laplacian(linalg.vector_norm(x, axis=1) ** 2, x)

    found = mode(laplacians)(np.array([[0.0, 0.0], [0.0, 2.0], [1e-9, 3e-9]])).numpy()
    assert_right_or_nan(found, [4, 4, 4])
    assert_close(found[1:], [4, 4])


def test_an_even_norm_is_smooth_where_one_entry_is_zero(series):
    found = series(lambda t: linalg.vector_norm(t * np.array([1, 0]) + [0, 1], ord=4), 0, 4)
    assert_close(found, [1, 0, 0, 0, 6])


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e160, 1e300])
def test_norms_neither_overflow_nor_underflow(series, scale):
    def norms(t):
        x = t * np.array([3.0, 0]) + [0, 4 * scale]
        return linalg.vector_norm(x) + linalg.vector_norm(x, ord=3) + gd.std(x)

    cubic = 91 ** (1 / 3)
    expected = [(5.5 + cubic) * scale, 1.8 + 27 / cubic**2 - 1.5]
    np.testing.assert_allclose(series(norms, scale, 1), expected, rtol=1e-12)


def test_norms_of_extreme_entries(mode):
    x = np.array([[3e-45, 0], [2e38, 1e38], [np.inf, 1], [np.nan, 1], [5, 12]], "float32")
    found = mode(lambda x: linalg.vector_norm(x, axis=1))(x).numpy()
    np.testing.assert_allclose(found, np.hypot(*x.T), rtol=2e-7)
    assert found[-1] == 13


_SLOPE = np.array([[1.0, 1, 0], [1, 0, 2], [0, 2, -1]])
_VOLUME = (sympy.diag(1, 1, 2) + T * sympy.Matrix(_SLOPE.astype(int))).det()
SPECTRA = {
    "eigvalsh": linalg.eigvalsh,
    "eigh": lambda a: linalg.eigh(a).eigenvalues,
    "eigvals": linalg.eigvals,
    "svdvals": linalg.svdvals,
    "svd": lambda a: linalg.svd(a).S,
}


@pytest.mark.parametrize("q", [np.eye(3), rotation(3)], ids=["exactly", "but for rounding"])
@pytest.mark.parametrize("name", SPECTRA)
def test_repeated_values_have_a_right_slope_and_nothing_wrong_beyond(series, name, q):
    def log_volume(t):
        return gd.log(SPECTRA[name](q @ (np.diag([1, 1, 2]) + t * _SLOPE) @ q.T)).sum().real

    found, expected = series(log_volume, 0, 2), exact(sympy.log(_VOLUME), 0, 2)
    assert_close(found[:2], expected[:2])
    assert_right_or_nan(found, expected)


def _from_eigh(a):
    values, vectors = linalg.eigh(a)
    return vectors * values @ vectors.T


def _from_svd(a):
    u, values, vh = linalg.svd(a)
    return u * values @ vh


@pytest.mark.parametrize("rebuilt", [_from_eigh, _from_svd, lambda a: gd.matmul(*linalg.qr(a))])
def test_factors_that_are_not_unique_give_nothing_wrong(series, rebuilt):
    a = rotation(3) * [0, 0, 2] @ rotation(3).T
    assert_right_or_nan(series(lambda t: rebuilt(a + t * _SLOPE)[0, 1], 0, 2), [a[0, 1], 1, 0])


@pytest.mark.parametrize("q", [np.eye(2), rotation(2)], ids=["exactly", "but for rounding"])
def test_a_defective_eigenvalue_gives_no_wrong_slope(series, q):
    def volume(t):
        return linalg.eigvals(q @ ([[1, 1], [0, 1]] + t * np.eye(2, k=-1)) @ q.T).prod().real

    assert_right_or_nan(series(volume, 0, 1), [1, -1])


@pytest.mark.parametrize("rtol", [None, 1e-6])
def test_the_pseudoinverse_is_smooth_at_repeated_singular_values(series, rtol):
    found = series(
        lambda t: linalg.pinv(np.eye(3, 2) + t * np.eye(3, 2, -2), rtol=rtol)[0, 0], 0, 2
    )
    assert_close(found, [1, 0, -2])


def test_the_exponential_at_a_defective_matrix(series):
    # Its corner is cosh(sqrt(t)).
    found = series(lambda t: linalg.expm(np.eye(2, k=1) + t * np.eye(2, k=-1))[0, 0], 0, 4)
    assert_close(found, [math.factorial(n) / math.factorial(2 * n) for n in range(5)])


@pytest.mark.parametrize("name", ["max", "min"])
def test_ties_share_the_derivative(series, name):
    extreme, other = getattr(gd, name), -9 if name == "max" else 9
    assert_close(series(lambda t: extreme(t * np.array([1, 5, 7]) + [1, 1, other]), 0, 1), [1, 3])


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-13)])
def test_expm_of_a_badly_scaled_matrix(mode, dtype, rtol):
    a = np.array([[-0.1, -2e9, -1e19], [1e-12, 0, 0], [0, 1e-12, 0]])
    with mp.workdps(80):
        value = mp.expm(mp.matrix(a.tolist()))
        expected = [np.array(y.tolist(), float) for y in (value, mp.matrix(a.tolist()) * value)]

    def f(t):
        return gd.linalg.expm(t * a.astype(dtype))

    def derivatives(t):
        return *gd.func.jvp(f, [t], [gd.ones_like(t)]), gd.func.jacrev(f)(t)

    for found, right in zip(mode(derivatives)(np.ones((), dtype)), [0, 1, 1], strict=True):
        np.testing.assert_allclose(found.numpy(), expected[right], rtol=rtol)
