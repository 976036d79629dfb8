"""Derivatives at the points that the table of operators keeps away from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd


def derivatives(mode, function, points, order):
    def f(x):
        x = gd.to_tensor(x, stop_gradient=False)
        found = [function(x)]
        for _ in range(order):
            found += gd.grad(found[-1].sum(), x, create_graph=True)
        return gd.stack(found[1:]).detach()

    return mode(f)(np.array(points)).numpy()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x**2, [0, 2, 0, 0]),
        (lambda x: x**3.0, [0, 0, 6, 0]),
        (lambda x: x**0, [0, 0, 0, 0]),
        (lambda x: x ** gd.to_tensor(2.0), [0, 2, 0, 0]),
        (lambda x: x**10, [0, 0, 0, 0]),
        (lambda x: 0.0 ** (x + 1), [0, 0, 0, 0]),
        (gd.abs, [0, 0, 0, 0]),
    ],
)
def test_derivatives_at_zero_are_finite_where_they_exist(mode, function, expected):
    assert_allclose(derivatives(mode, function, [0.0], 4)[:, 0], expected)


def test_a_gradient_passes_through_a_change_of_precision(mode):
    found = derivatives(mode, lambda x: x.astype("float32") ** 3, [0.5, 2.0], 2)
    assert_allclose(found, np.array([[0.75, 12], [3, 12]]), strict=True)


def test_a_batch_with_no_rows_gives_zero_gradients(mode):
    net = gd.nn.MLP([2, 3, 1])

    def f(x):
        x.stop_gradient = False
        (slope,) = gd.grad(net(x), x, create_graph=True)
        return gd.grad((slope[:, 0] ** 2).sum(), [x, *net.parameters()])

    for gradient, tensor in zip(
        mode(f)(np.ones((0, 2))), [np.ones((0, 2)), *net.parameters()], strict=True
    ):
        assert_allclose(gradient.numpy(), np.zeros(tensor.shape), strict=True)
