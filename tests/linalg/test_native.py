"""Small matrices in native code: in the lanes of a tile, one at a time, and in a loop."""

import re

import numpy as np
import pytest
import sympy

import gradatim as gd
from gradatim import linalg
from gradatim.backends.native import native_program
from gradatim.ir import graph_of


def eliminations(xp, a, b):
    positive = a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)
    solved = xp.solve(a, b), xp.solve(a.mT, b), xp.inv(a)
    return *solved, xp.det(a), *xp.slogdet(a), xp.cholesky(positive)


def natively(f, *args):
    compiled = gd.jit(f)
    assert "NumPy" not in compiled.explain(*args)
    return [x.numpy() for x in compiled(*args)]


def well_conditioned(rng, shape):
    """Random rotations, so that every matrix pivots in its own way."""
    return np.linalg.qr(rng.normal(size=shape)).Q * rng.uniform(0.5, 2, shape[-1])


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((4, 4), "float64", 1e-13),
        ((7, 7), "float32", 1e-5),
        ((37, 4, 4), "float32", 1e-5),
        ((19, 3, 5, 5), "float64", 1e-13),
        ((21, 16, 16), "float64", 1e-13),
    ],
)
def test_elimination_agrees_with_lapack(rng, shape, dtype, tolerance):
    a, b = well_conditioned(rng, shape), rng.normal(size=(*shape[:-1], 2))
    found = natively(lambda a, b: eliminations(linalg, a, b), a.astype(dtype), b.astype(dtype))
    for x, expected in zip(found, eliminations(np.linalg, a, b), strict=True):
        assert x.dtype == dtype
        np.testing.assert_allclose(x, expected, rtol=tolerance, atol=tolerance)


def test_a_matrix_without_factors_spoils_no_other_lane(rng):
    size = 5
    a = np.tile(np.eye(size) + 0.5, (2 * size * size + 2, 1, 1))
    for index in range(size * size):
        a[index].flat[index], a[size * size + index].flat[index] = np.inf, np.nan
    a[-2, 1] = 0
    inverse, lower, volume, sign, log = natively(
        lambda a: (linalg.inv(a), linalg.cholesky(a), linalg.det(a), *linalg.slogdet(a)), a
    )
    assert np.isnan(inverse[:-1]).all() and np.isnan(lower[:-1]).all()
    assert np.isnan([volume[:-2], sign[:-2], log[:-2]]).all()
    assert (volume[-2], sign[-2], log[-2]) == (0, 0, -np.inf)
    np.testing.assert_allclose(inverse[-1], np.linalg.inv(a[-1]))
    np.testing.assert_allclose(lower[-1], np.linalg.cholesky(a[-1]))


def test_a_determinant_overflows_only_if_its_value_does():
    pivots = [[1e30, 1e30, 1e-30, 2e-30], [1e-30, 1e-40, 1e30, 1e38], [1e30] * 4, [1e-20] * 4]
    pivots = np.array(pivots, "float32")
    (found,) = natively(lambda a: [linalg.det(a)], pivots[..., None] * np.eye(4, dtype="float32"))
    np.testing.assert_allclose(found, [*pivots[:2].prod(1, dtype="float64"), np.inf, 0], rtol=1e-6)


def test_a_value_and_its_derivatives_share_one_factorisation(rng):
    def loss(a, b):
        return (linalg.solve(a, b) ** 2).sum() + linalg.slogdet(a).logabsdet.sum()

    a, b = well_conditioned(rng, (40, 6, 6)), rng.normal(size=(40, 6, 1))
    compiled = gd.jit(gd.func.grad(loss))
    inverse, x = np.linalg.inv(a), np.linalg.solve(a, b)
    expected = inverse.mT - 2 * inverse.mT @ x @ x.mT
    np.testing.assert_allclose(compiled(a, b).numpy(), expected, atol=1e-12)
    assert str(native_program(graph_of(compiled.program(a, b)))).count("= lu of") == 1


@pytest.mark.parametrize(("size", "where"), [(6, "in registers"), (9, "as kernel calls")])
def test_a_solve_in_a_loop(rng, size, where):
    def implicit_euler(a, u):
        def step(_, u):
            return linalg.solve(np.eye(size) + 0.1 * (a + gd.diag(u * u)), u)

        return gd.func.fori_loop(0, 20, step, u)

    a, u = rng.normal(size=(size, size)), rng.normal(size=size)
    compiled = gd.jit(implicit_euler)
    assert f"a loop, {where}" in compiled.explain(a, u)
    found = compiled(a, u).numpy()
    for _ in range(20):
        u = np.linalg.solve(np.eye(size) + 0.1 * (a + np.diag(u * u)), u)
    np.testing.assert_allclose(found, u, rtol=1e-11)


@pytest.mark.parametrize("size", [3, 9])
def test_a_loop_factorises_a_constant_matrix_once(rng, size):
    def power(a, u):
        return gd.func.fori_loop(0, 10, lambda _, u: linalg.solve(a, u), u)

    a, u = well_conditioned(rng, (20, size, size)), rng.normal(size=(20, size))
    compiled = gd.jit(gd.func.vmap(power))
    expected = np.linalg.matrix_power(a, -10) @ u[..., None]
    np.testing.assert_allclose(compiled(a, u).numpy(), expected[..., 0], rtol=1e-10)
    before, after = str(native_program(graph_of(compiled.program(a, u)))).split("repeated")
    assert "= lu of" in before and not re.search(r"\blu\b", after)


def test_stacks_of_changing_length(rng):
    compiled = gd.jit(lambda a, b: (linalg.solve(a, b), linalg.solve(a[0], b[..., 0].T)))
    for rows in (17, 40, 23, 100, 1):
        a, b = well_conditioned(rng, (rows, 5, 5)), rng.normal(size=(rows, 5, 1))
        each, shared = compiled(a, b)
        np.testing.assert_allclose(each.numpy(), np.linalg.solve(a, b), atol=1e-13)
        np.testing.assert_allclose(shared.numpy(), np.linalg.solve(a[0], b[..., 0].T), atol=1e-13)


def exact_derivatives(a, b, order):
    """Those of det(a + t b) at zero, from the exact polynomial."""
    t = sympy.Symbol("t")
    exact = [sympy.Matrix(x).applyfunc(sympy.Rational) for x in (a, b)]
    polynomial = exact[1].det() * (-exact[1].inv() * exact[0]).charpoly(t).as_expr()
    return [float(polynomial.diff(t, k).subs(t, 0)) for k in range(order + 1)]


@pytest.mark.parametrize(("size", "order"), [(4, 5), (7, 3)])
def test_derivatives_of_determinants_of_every_rank(rng, size, order):
    def series(a, b):
        t = gd.variable(gd.zeros(len(a), "float64"))
        found = [linalg.det(a + t[:, None, None] * b)]
        for _ in range(order):
            found += gd.grad(found[-1].sum(), t, create_graph=True)
        return found

    def whole(*shape):
        return rng.integers(-3, 4, shape) * 1.0

    low = [whole(size, rank) @ whole(rank, size) for rank in range(size + 1)]
    graded = np.resize([2.0**-20, 2.0**40, 1, 2.0**-40], (size, 1))
    a = np.array([*low, low[-3] + 2.0**-40 * low[-1], low[-1] * graded, low[-1] * graded.T])
    b = whole(*a.shape) + 7 * np.eye(size)
    b[-2] *= graded
    found = np.array(natively(series, a, b)).T
    for x, *pair in zip(found, a, b, strict=True):
        exact = exact_derivatives(*pair, size + 1)
        # Where they are all zero, rounding is relative to the first that isn't.
        scale = np.abs(exact[: order + 1]).max() or abs(next(filter(None, exact)))
        np.testing.assert_allclose(x, exact[: order + 1], rtol=1e-10, atol=1e-13 * scale)


def hard_spectra(rng, size):
    """Values that are random, nearly equal, of very different sizes, zero, huge and tiny."""
    small = 10.0 ** rng.uniform(-18, 0, (200, size)) * rng.choice([-1, 1], (200, size))
    plain = rng.normal(size=(200, size))
    return np.concatenate([plain, 1 + small, small, plain.round(), 1e30 * plain, 1e-30 * plain])


@pytest.mark.parametrize(("size", "dtype"), [(2, "float32"), (3, "float32"), (3, "float64")])
def test_spectra_are_right_to_rounding(rng, size, dtype):
    values = hard_spectra(rng, size)
    q, r = np.linalg.qr(rng.normal(size=(2, len(values), size, size))).Q
    a, b = ((q * values[:, None] @ x).astype(dtype) for x in (q.mT, r))
    w, v, u, s, vh = natively(lambda a, b: (*linalg.eigh(a), *linalg.svd(b)), a, b)
    allowed = 20 * np.finfo(dtype).eps
    errors = [
        w - np.sort(values),
        s + np.sort(-np.abs(values)),
        *np.moveaxis(v * w[:, None] @ v.mT - a, 1, 0),
        *np.moveaxis(u * s[:, None] @ vh - b, 1, 0),
    ]
    assert (np.abs(errors) <= allowed * np.abs(values).max(1, keepdims=True)).all()
    assert np.abs([x @ x.mT - np.eye(size) for x in (v, u, vh)]).max() < allowed
    assert (np.diff(w) >= 0).all() and (np.diff(s) <= 0).all() and (s >= 0).all()


def test_vectors_have_the_signs_that_they_have_on_numpy(rng):
    def vectors(a):
        return linalg.eigh(a).eigenvectors, *linalg.svd(a)

    a = rng.normal(size=(50, 3, 3))
    a[0, 0, 1], a[1, 2, 2] = np.inf, np.nan
    for found, expected in zip(natively(vectors, a), vectors(a), strict=True):
        assert np.isnan(found[:2]).all()
        np.testing.assert_allclose(found, expected.numpy(), atol=1e-12)
