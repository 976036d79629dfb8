"""Work on each row alone stays in the native tiles, and in Taylor mode."""

import numpy as np
import pytest

import gradatim as gd
from gradatim import linalg

CENTRES = np.random.default_rng(1).normal(size=(5, 2))


def near_identity(h, size):
    return np.eye(size) + 0.3 * h[:, : size * size].reshape(-1, size, size)


ROW_WISE = {
    "extremes": lambda x, h: gd.max(h, axis=1) * gd.min(h, axis=1),
    "spread": lambda x, h: gd.var(h, axis=1) + gd.std(h, axis=1),
    "products": lambda x, h: gd.prod(h, axis=1) + gd.cumprod(gd.cumsum(h[:, :3], 1), 1)[:, -1],
    "norm": lambda x, h: linalg.vector_norm(h, axis=1),
    "einsum": lambda x, h: gd.einsum("ni,nij->nj", x, near_identity(h, 2))[:, 0],
    "rows last": lambda x, h: gd.sin(gd.einsum("fp,np->fn", CENTRES, x)).sum(0),
    "cross": lambda x, h: gd.vecdot(gd.cross(h[:, :3], h[:, 3:6]), h[:, 6:]),
    "cdist": lambda x, h: gd.exp(-gd.cdist(x, CENTRES)).sum(1),
    "det": lambda x, h: linalg.det(near_identity(h, 2)) * linalg.det(near_identity(h, 3)),
    "inv": lambda x, h: linalg.trace(linalg.inv(near_identity(h, 3))),
    "slogdet": lambda x, h: linalg.slogdet(near_identity(h, 2)).logabsdet,
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_training_step_stays_native_and_matches_eager(name, rng):
    def step(points, weights):
        x, w = (gd.to_tensor(a, stop_gradient=False) for a in (points, weights))
        (du,) = gd.grad(ROW_WISE[name](x, gd.tanh(x @ w)).sum(), x, create_graph=True)
        u_xx = gd.grad(du[:, 0].sum(), x, create_graph=True)[0][:, 0]
        return gd.grad(gd.mean((u_xx + w[0, 0]) ** 2), w)[0]

    args, compiled = (
        (rng.normal(size=(1030, 2)), rng.normal(size=(2, 9))),
        gd.jit(step, strict=True),
    )
    np.testing.assert_allclose(compiled(*args).numpy(), step(*args).numpy(), rtol=1e-9, atol=1e-12)
    report = compiled.explain(*args)
    assert "Taylor mode, order 2" in report
    assert report.count("in tiles of") == report.count("on 1030 rows") == 1


def test_the_trace_of_a_hessian_is_one_laplacian(rng):
    first, second = rng.normal(size=(16, 5)), rng.normal(size=(16, 16))
    hessian = gd.func.hessian(lambda point: (second @ gd.sin(first @ point))[0])
    laplacian = gd.jit(gd.func.vmap(lambda point: gd.trace(hessian(point))))
    x = rng.normal(size=(40, 5))
    expected = -np.sin(x @ first.T) @ (second[0] * (first**2).sum(1))
    np.testing.assert_allclose(laplacian(x).numpy(), expected)
    report = laplacian.explain(x)
    assert "Taylor mode, order 2, 6 derivatives carried" in report
    assert "on 40 rows" in report


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_extremes_and_sums_over_the_same_rows(rng, dtype):
    def reductions(x):
        y = -x * x - 1
        return y.T @ y, y.max(0), y.sum(0), (-y).min(0), y.max(), y.min(1)

    x = rng.integers(-9, 9, (37, 3)).astype(dtype)
    for found, expected in zip(gd.jit(reductions, strict=True)(x), reductions(x), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected)
