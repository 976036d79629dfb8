"""Many float32 terms add up to within a few roundings, whichever way they lie in memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

ROWS = 200_001
TENTHS = np.full((ROWS, 3), 0.1, np.float32)
TENTH = float(TENTHS[0, 0])


def test_the_gradient_of_a_bias_over_many_rows(mode, rng):
    x = rng.random((ROWS, 5), np.float32)

    def for_bias(x, b):
        x, b = gd.variable(x), gd.variable(b)
        return gd.grad(gd.mean(gd.sin(x + b)), [x, b])[1]

    expected = np.cos(x.astype(float)).sum(axis=0) / x.size
    assert_allclose(mode(for_bias)(x, np.zeros(5, np.float32)).numpy(), expected, rtol=1e-6)


def test_a_running_sum(mode):
    found = mode(gd.cumsum)(TENTHS[:, 0]).numpy()
    assert found.dtype == np.float32
    assert_allclose(found, TENTH * np.arange(1, ROWS + 1), rtol=1e-6)


def test_a_running_product(mode):
    factor = 1 + 2.0**-20
    found = mode(gd.cumprod)(np.full(ROWS, factor, np.float32)).numpy()
    assert_allclose(found, factor ** np.arange(1, ROWS + 1), rtol=1e-6)


@pytest.mark.parametrize(
    "total",
    [
        lambda x: x.sum(axis=0),
        lambda x: x.T.sum(axis=1),
        lambda x: x.astype("complex64").sum(axis=0).real,
        lambda x: gd.index_add(gd.zeros((2, 3), "float32"), 0, np.zeros(ROWS, int), x)[0],
        lambda x: x[:, 0] @ x / TENTH,
    ],
    ids=["columns", "transposed", "complex", "scattered", "product"],
)
def test_sums_on_numpy(total):
    found = gd.jit(total, backend="numpy")(TENTHS).numpy()
    assert found.dtype == np.float32
    assert_allclose(found, ROWS * TENTH, rtol=1e-6)
