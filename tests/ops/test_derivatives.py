"""Derivatives of every operator, against mpmath's differences at high precision."""

import functools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from old_operator_table import SMOOTH

import gradatim as gd

ORDER = 3


class Precise:
    """NumPy on arrays of mpmath's numbers."""

    def __getattr__(self, name):
        if name in ("exp", "log", "sqrt", "sin", "cos", "tanh"):
            return np.vectorize(getattr(mpmath, name), otypes=[object])
        return getattr(np, name)


def tower(y, inputs, directions):
    """Return each order's gradients. The next differentiates their product with `directions`."""
    found = []
    for _ in range(ORDER):
        gradients = gd.grad(y, inputs, create_graph=True)
        y = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
        found.append([gradient.detach() for gradient in gradients])
    return found


@functools.cache
def exact_tower(case):
    rng = np.random.default_rng(1)
    arrays, directions, function = case.arrays(rng), case.arrays(rng), case.function
    weights = rng.normal(size=np.shape(function(np, *arrays)))

    def loss(which, index, nudge, distance):
        distance = mpmath.mpf(distance)
        pairs = zip(arrays, directions, strict=True)
        moved = [np.array(a.astype(object) + d.astype(object) * distance) for a, d in pairs]
        moved[which][index] += nudge
        # The cube makes the higher derivatives of a linear operator pass through its rules too.
        return mpmath.mpf(np.sum(function(Precise(), *moved) ** 3 * weights.astype(object)))

    entries = [(k, index) for k, array in enumerate(arrays) for index in np.ndindex(array.shape)]
    expected = [
        [float(mpmath.diff(functools.partial(loss, *entry), (0, 0), (1, n))) for entry in entries]
        for n in range(ORDER)
    ]
    return arrays, directions, weights, expected


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_three_orders_of_gradients_match_mpmath(mode, case):
    arrays, directions, weights, expected = exact_tower(case)

    def f(*arrays):
        inputs = [gd.to_tensor(array, stop_gradient=False) for array in arrays]
        return tower((case.function(gd, *inputs) ** 3 * weights).sum(), inputs, directions)

    for gradients, exact in zip(mode(f)(*arrays), expected, strict=True):
        assert [g.shape for g in gradients] == [array.shape for array in arrays]
        flat = np.concatenate([g.numpy().ravel() for g in gradients])
        assert_allclose(flat, exact, rtol=1e-11, atol=1e-12)


def derivatives(mode, function, points, order):
    def f(x):
        x = gd.to_tensor(x, stop_gradient=False)
        found = [function(x)]
        for _ in range(order):
            found += gd.grad(found[-1].sum(), x, create_graph=True)
        return gd.stack(found[1:]).detach()

    return mode(f)(np.array(points)).numpy()


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "tanh"])
def test_six_orders_of_a_function_match_mpmath(mode, name):
    points = [0.01, 0.7, 3.0, 25.0]
    with mpmath.workdps(60):
        exact = [
            [float(mpmath.diff(getattr(mpmath, name), x, n)) for x in points] for n in range(1, 7)
        ]
    assert_allclose(derivatives(mode, getattr(gd, name), points, 6), exact, rtol=1e-11)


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
