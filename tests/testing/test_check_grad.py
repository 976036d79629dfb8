import numpy as np
import pytest

import gradatim as gd
from gradatim.testing import check_grad
from gradatim.testing.differences import differentiate

X = np.array([0.3, -1.2, 2.0])
MODES = ["forward", "reverse"]


def sine_with_slope(slope):
    sine = gd.func.custom_jvp(lambda x: gd.sin(x))
    sine.defjvp(lambda xs, ts: (sine(*xs), slope(*xs) * ts[0]))
    return sine


def cube_with_backward(rule):
    class Cube(gd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return rule(*ctx.saved_tensor(), g)

    return Cube.apply


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_right_rules_pass(dtype):
    check_grad(sine_with_slope(gd.cos), (X.astype(dtype),), order=3)
    check_grad(cube_with_backward(lambda x, g: 3 * x**2 * g), (X.astype(dtype),))
    check_grad(gd.nn.MLP([3, 8, 2], dtype=dtype), (X.astype(dtype)[None],))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("float64", 1 + 1e-8)])
def test_a_slightly_wrong_custom_jvp_is_caught(mode, dtype, factor):
    wrong = sine_with_slope(lambda x: factor * gd.cos(x))
    with pytest.raises(AssertionError, match=f"order 1 is wrong in {mode} mode"):
        check_grad(wrong, (X.astype(dtype),), modes=[mode])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", [lambda x, g: 2 * x**2 * g, lambda x, g: np.nan * g])
def test_a_wrong_pylayer_is_caught(mode, rule):
    with pytest.raises(AssertionError, match="order 1"):
        check_grad(cube_with_backward(rule), (X,), modes=mode)


def test_one_wrong_entry_among_many_is_caught():
    factors = np.ones(300)
    factors[170] = 1.001
    for mode in MODES:
        with pytest.raises(AssertionError):
            check_grad(sine_with_slope(lambda x: gd.cos(x) * factors), [np.ones(300)], 1, [mode])


@pytest.mark.parametrize("mode", MODES)
def test_a_rule_that_is_wrong_only_at_second_order_is_caught_there(mode):
    frozen = sine_with_slope(lambda x: gd.cos(x.detach()))
    check_grad(frozen, (X,), order=1, modes=[mode])
    with pytest.raises(AssertionError, match=f"order 2 is wrong in {mode} over {mode} mode"):
        check_grad(frozen, (X,), modes=[mode])


def test_a_backward_step_that_loses_its_cotangent_is_caught():
    cube = cube_with_backward(lambda x, g: 3 * x**2 * g.detach())
    check_grad(cube, (X,), order=1, modes=["reverse"])
    with pytest.raises(AssertionError, match="order 2"):
        check_grad(cube, (X,), modes=["reverse"])


def test_a_backward_step_in_numpy_is_checked_in_reverse():
    cube = cube_with_backward(lambda x, g: gd.to_tensor(3 * x.numpy() ** 2 * g.numpy()))
    check_grad(cube, (X,), order=1, modes=["reverse"])


def test_arguments_and_results_nest_and_may_hold_what_has_no_derivative():
    def f(params, count, label, unused):
        y = gd.tanh(params["w"] * params["b"]) ** count
        return {label: y, "sign": y > 0, "sum": [y.sum()]}

    check_grad(f, ({"w": gd.to_tensor(X), "b": 0.5}, 3, "y", np.ones((0, 2))))


@pytest.mark.parametrize(
    ("function", "x"), [(gd.log, 1e-5), (gd.sqrt, 1e9), (gd.abs, 1e-4), (gd.exp, 50.0)]
)
def test_the_step_adapts_to_poles_kinks_and_scales(function, x):
    check_grad(function, (x,))


@pytest.mark.parametrize(("function", "x"), [(gd.abs, 0.0), (gd.log, -1.0)])
def test_a_point_with_no_derivative_is_not_passed(function, x):
    with pytest.raises(AssertionError, match="not smooth"):
        check_grad(function, (x,))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="order must be at least 1"):
        check_grad(gd.sin, (X,), order=0)
    with pytest.raises(ValueError, match="modes must be among"):
        check_grad(gd.sin, (X,), modes=["rev"])
    with pytest.raises(TypeError, match=r"Write \(x,\)"):
        check_grad(gd.sin, X)
    with pytest.raises(TypeError, match="must both hold floats"):
        check_grad(lambda x: x > 0, (X,))


def test_differences_are_within_their_own_tight_bounds():
    derivatives, errors = differentiate(
        lambda t: np.array([np.exp(2 * t), 1 / (0.2 + t)]), 3, 2e-16
    )
    exact = np.array([[2, -25], [4, 250], [8, -3750]])
    assert np.all(np.abs(derivatives - exact) <= errors)
    assert np.all(errors < 1e-6 * np.abs(exact))
