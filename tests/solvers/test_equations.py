"""`root`, `fixed_point` and `minimize`, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import gradatim as gd
from gradatim import func
from gradatim.solvers import fixed_point, minimize, root


@pytest.mark.parametrize(
    ("solver", "f"),
    [
        (root, lambda x, a: x * x - a),
        (fixed_point, lambda x, a: (x + a / x) / 2),
        (minimize, lambda x, a: (x * x - a) ** 2),
    ],
)
def test_derivatives_do_not_depend_on_the_start(solver, f):
    def square_root(a, x0=2.0):
        return solver(f, x0, (a,))

    assert_allclose(func.taylor(square_root, 4.0, 3), [2, 1 / 4, -1 / 32, 3 / 256], rtol=1e-10)
    assert_allclose(func.grad(func.grad(square_root))(4.0, 7.0), -1 / 32, rtol=1e-10)
    assert func.grad(square_root, 1)(4.0, 7.0) == 0


def test_a_nested_system_that_is_not_symmetric(mode):
    def solved(p):
        x = root(lambda x: [x["u"] * x["v"] - p[0], x["v"] ** 2 - p[1]], {"u": 1, "v": 1.0})
        return x["u"] + 2 * x["v"]

    def exact(p):
        return p[0] / gd.sqrt(p[1]) + 2 * gd.sqrt(p[1])

    p = np.array([[2.0, 3.0], [-1.0, 9.0]])
    found, expected = (func.vmap(func.hessian(f)) for f in (solved, exact))
    assert_allclose(mode(found)(p), expected(p), atol=1e-12)


@pytest.mark.parametrize(
    ("f", "x0", "expected"),
    [
        (gd.atan, 100.0, 0),
        (lambda x: 1e-30 * (x * x - 4), 1.0, 2),
        (lambda x: gd.sqrt(x) - 2, 1e-40, 4),
        (lambda x: 1 / x - 1, 1e-13, 1),
        (lambda x: gd.atan(1e9 * x - 5), 0.0, 5e-9),
        (lambda x: (x - 1) ** 2, 3.0, 1),
        (lambda z: z * z + 1, 1 + 1j, 1j),
        (lambda x: gd.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]), np.array([-1.2, 1]), 1),
        (lambda x: gd.concat([x[:-1] + x.sum() - 11, gd.prod(x)[None] - 1]), np.full(10, 0.5), 1),
    ],
)
def test_hard_roots(f, x0, expected):
    assert_allclose(root(f, x0), expected, rtol=2e-10, atol=1e-12)


def test_float32_stops_at_its_rounding():
    x = root(lambda x: gd.exp(x) - np.float32([1, 3]), np.ones(2, "float32"))
    assert x.dtype == "float32"
    assert_allclose(x, np.log([1, 3]), atol=2e-7)


def test_a_solver_of_ones_own_may_use_scipy(mode):
    def cube_root(a):
        def solver(x0, a):
            return func.callback(lambda a: brentq(lambda x: x**3 - a, 0, 9), x0, a)

        return root(lambda x, a: x**3 - a, 1.0, (a,), solver=solver)

    assert_allclose(mode(func.grad(func.grad(cube_root)))(np.array(8.0)), -1 / 144, rtol=1e-9)
    with pytest.raises(RuntimeError, match=r"no solution\. Its residual is 7,"):
        mode(lambda a: root(lambda x: x**3 - a, 1.0, solver=lambda x: x))(np.array(8.0))


def test_a_fixed_point_is_the_one_that_attracts():
    expected = brentq(lambda x: np.tanh(2 * x) - x, 0.5, 2)
    assert_allclose(fixed_point(lambda x: gd.tanh(2 * x), 0.1), expected, rtol=1e-10)
    assert_allclose(fixed_point(lambda x: 0.9999 * x + 1, 0.0), 1e4, rtol=1e-10)


def test_a_large_fixed_point_goes_by_gmres(rng):
    b = rng.normal(size=600)

    def total(b):
        return fixed_point(lambda x: gd.roll(x, 1) / 2 + b, np.zeros(600))[0]

    gradient = func.grad(total)(b).numpy()
    assert_allclose(gradient[[0, -1, -2, 1]], [1, 1 / 2, 1 / 4, 0], atol=1e-11)


def test_an_equilibrium_layer_in_float32(rng):
    w, z = (rng.normal(size=(20, 20)) / 6).astype("float32"), np.zeros((30, 20), "float32")
    found = fixed_point(lambda z: gd.tanh(z @ w + 1), z)
    for _ in range(200):
        z = np.tanh(z @ w + 1)
    assert_allclose(found, z, atol=1e-6)


@pytest.mark.parametrize(
    ("f", "x0", "expected"),
    [
        (lambda x: gd.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), np.zeros(5), 1),
        (lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, np.array([1.0, 0]), [0, 1]),
        (lambda x: 1e12 + gd.cosh(x - 1), 5.0, 1),
        (lambda x: gd.where(abs(x - 3) < 1, (x - 3) ** 2 / 2, abs(x - 3) - 0.5), -50.0, 3),
        (gd.cos, 0.01, np.pi),
    ],
    ids=["valley", "saddle", "offset", "straight", "nearest"],
)
def test_hard_minima(f, x0, expected):
    assert_allclose(abs(minimize(f, x0)), expected, atol=1e-10)


def test_the_units_of_a_minimum_do_not_matter():
    weights = np.float32([1e5, 1e-5, 1, 1e3])
    centre = np.float32([0.3, -1.1, 0.7, 2.2])
    x = minimize(lambda x: gd.sum(weights * gd.cosh(3 * x - centre)), np.zeros(4, "float32"))
    assert_allclose(x, centre / 3, atol=2e-7)


def test_failures_name_the_residual_and_the_example(mode):
    solve = mode(func.vmap(lambda a: root(lambda x: x * x - a, 1.3)))
    with pytest.raises(RuntimeError, match=r"root: .* residual is 1\. .* x0.* example 2 of vmap"):
        solve(np.array([4.0, 9.0, -1.0]))


def test_other_failures():
    with pytest.raises(RuntimeError, match=r"after 2 steps.*Raise max_steps"):
        root(lambda x: x * x - 2, 100.0, max_steps=2)
    with pytest.raises(RuntimeError, match="residual is 2"):
        root(lambda x: gd.sqrt(x) - 2, 0.0)
    with pytest.raises(RuntimeError, match=r"fixed_point: .* residual is 1\."):
        fixed_point(lambda x: x + 1, 0.0)
    with pytest.raises(RuntimeError, match=r"minimize: .* gradient is"):
        minimize(lambda x: -x * x, 0.0, max_steps=5)
    with pytest.raises(RuntimeError, match="singular"):
        func.grad(lambda a: root(lambda x: x * x - a, 0.0))(0.0)
    with pytest.raises(ValueError, match="1 real equations for 2"):
        root(gd.sum, np.ones(2))
    with pytest.raises(TypeError, match="one real number"):
        minimize(lambda x: x, np.ones(2))
