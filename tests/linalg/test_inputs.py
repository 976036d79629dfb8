"""Bad input, matrices that have no factors, and sizes that aren't known until a program is fed."""

import numpy as np
import pytest
from numpy.exceptions import AxisError
from numpy.linalg import LinAlgError

import gradatim as gd
from gradatim import linalg

WIDE, SQUARE = np.ones((2, 3)), np.eye(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gd.einsum("ij,jk", WIDE, WIDE), ValueError, r"einsum.*sizes 3 and 2"),
        (lambda: gd.einsum("ii", WIDE), ValueError, "repeats 'i'"),
        (lambda: gd.einsum("i", WIDE), ValueError, "each axis"),
        (lambda: gd.einsum("ij->k", WIDE), ValueError, "new one"),
        (lambda: gd.einsum("...j->j", WIDE), ValueError, "needs a '...'"),
        (lambda: gd.einsum("i,j", WIDE), ValueError, "2 operands, got 1"),
        (lambda: gd.einsum("i1", WIDE), ValueError, "letters"),
        (lambda: gd.dot(WIDE, WIDE), ValueError, r"dot.*\(2, 3\)"),
        (lambda: gd.tensordot(WIDE, WIDE[:1]), ValueError, "tensordot"),
        (lambda: gd.vecdot(WIDE, WIDE[:, :1]), ValueError, "vecdot"),
        (lambda: gd.cross(WIDE.T, WIDE.T), ValueError, "size 3"),
        (lambda: gd.trace(WIDE[0]), ValueError, "two axes"),
        (lambda: gd.cumulative_sum(WIDE), ValueError, "axis="),
        (lambda: gd.prod(WIDE, axis=2), AxisError, "prod"),
        (lambda: gd.diff(WIDE, n=-1), ValueError, "negative"),
        (lambda: gd.trapezoid(WIDE, WIDE[:, 0]), ValueError, "trapezoid"),
        (lambda: gd.max(WIDE[:0], axis=0), ValueError, "no entries"),
        (lambda: gd.cdist(WIDE, WIDE.T), ValueError, "cdist"),
        (lambda: linalg.det(WIDE), LinAlgError, r"det.*\(2, 3\)"),
        (lambda: linalg.svd(WIDE[0]), LinAlgError, r"svd.*\(3,\)"),
        (lambda: linalg.solve(SQUARE, WIDE), ValueError, "solve"),
        (lambda: linalg.qr(WIDE, mode="raw"), ValueError, "'raw'"),
        (lambda: linalg.matrix_norm(WIDE, ord=3), ValueError, "got 3"),
        (lambda: linalg.vector_norm(WIDE, ord="fro"), ValueError, "'fro'"),
        (lambda: linalg.matrix_power(SQUARE, 0.5), TypeError, "integer"),
        (lambda: linalg.pinv(WIDE, rtol=np.ones(2)), ValueError, "rtol"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "bad"), [("inv", 0), ("cholesky", -1), ("svdvals", np.inf), ("eigvalsh", np.nan)]
)
@pytest.mark.parametrize("size", [2, 4])
def test_a_bad_matrix_spoils_no_other(mode, name, bad, size):
    good = np.eye(size) + 0.5
    found = mode(getattr(linalg, name))(np.stack([np.full_like(good, bad), good])).numpy()
    assert not np.isfinite(found[0]).any()
    np.testing.assert_allclose(found[1], getattr(np.linalg, name)(good))


@pytest.mark.parametrize("lower", [False, True])
def test_a_large_triangle_is_solved_and_differentiated(rng, lower):
    a, b = rng.normal(size=(40, 40)) + 9 * np.eye(40), rng.normal(size=40)
    inverse = np.linalg.inv(np.tril(a) if lower else np.triu(a))
    x, pull_back = gd.func.vjp(lambda b: linalg.solve_triangular(a, b, lower=lower), b)
    np.testing.assert_allclose(x.numpy(), inverse @ b)
    np.testing.assert_allclose(pull_back(b)[0].numpy(), b @ inverse)


@pytest.mark.parametrize("respelled", [False, True])
def test_a_product_over_rows_that_are_not_known_yet(respelled):
    with gd.static.program_guard(gd.static.Program()) as program:
        x = gd.static.data("x", [None, 1], "float64")
        x.stop_gradient = False
        (slope,) = gd.static.gradients([gd.prod(x, axis=0)], [x])
        (curvature,) = gd.static.gradients([slope], [x])
    if respelled:
        gd.prim.orig2prim(program)
        gd.prim.prim2orig(program)
    found = gd.static.Executor().run(program, {"x": np.c_[[2.0, 0, 3]]}, [slope, curvature])
    np.testing.assert_array_equal(np.hstack(found), [[0, 3], [6, 5], [0, 2]])
