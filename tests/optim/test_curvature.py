import numpy as np
import pytest

from gradatim.compiler import curvature as native
from gradatim.optim.curvature import Dense, History


@pytest.fixture(autouse=True, params=["native", "numpy"])
def _each_engine(request, monkeypatch):
    monkeypatch.setattr(native, "may_run_generated_code", lambda: request.param == "native")


def steps(rng, size, count):
    """Steps on a convex quadratic, each with the change in the gradient, padded."""
    root = rng.normal(size=(size, size))
    hessian, padding = root @ root.T + np.eye(size), (0, native.padded(size) - size)
    for s in rng.normal(size=(count, size)):
        yield np.pad(s, padding), np.pad(hessian @ s, padding)


@pytest.mark.parametrize(("length", "share"), [(32, 2**20), (96, 2**20), (96, 1000)])
def test_the_triangle_acts_as_the_whole_matrix(length, share, rng, monkeypatch):
    monkeypatch.setattr(native, "_SHARE", share)
    triangle, matrix = native.identity(length), np.eye(length)
    for scale in (1.0, 0.3, 2.0):
        weights, vectors, operands = (rng.normal(size=s) for s in (3, (3, length), (2, length)))
        matrix = scale * matrix + vectors.T * weights @ vectors
        products = native.update_and_multiply(triangle, scale, weights, vectors, operands)
        np.testing.assert_allclose(products, operands @ matrix, rtol=0, atol=1e-11)
    with pytest.raises(TypeError, match="contiguous"):
        native.update_and_multiply(triangle[1:], 1.0, weights, vectors, operands)


def test_the_history_gives_the_bfgs_matrix_of_its_latest_steps(rng):
    history, pairs, eye = History(37, 4), list(steps(rng, 37, 7)), np.eye(64)
    gradient = pairs[0][1]
    for s, y in pairs:
        product = history.update(s, y, 1.0, gradient)
    matrix = eye * (s @ y) / (y @ y)
    for s, y in pairs[-4:]:
        away = eye - np.outer(y, s) / (y @ s)
        matrix = away.T @ matrix @ away + np.outer(s, s) / (y @ s)
    np.testing.assert_allclose(product, matrix @ gradient, rtol=1e-11)


def test_the_dense_matrix_stays_positive_and_meets_the_secant_equation(rng):
    dense, eye = Dense(5), np.eye(32)
    matrix = eye
    for s, y in steps(rng, 5, 8):
        np.testing.assert_allclose(dense.update(s, y, s @ np.linalg.solve(matrix, s), y), s)
        matrix = np.array([dense.times(column) for column in eye])
        np.testing.assert_allclose(matrix @ y, s)
        np.testing.assert_allclose(matrix, matrix.T, atol=1e-13)
        assert np.linalg.eigvalsh(matrix).min() > 0
