import copy
import math

import numpy as np
import pytest

import gradatim as gd
from gradatim.optim.line_search import Trial, strong_wolfe


@pytest.fixture(params=["LBFGS", "SSBroyden"])
def method(request):
    return getattr(gd.optim, request.param)


def rosenbrock(x):
    return gd.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("first_step", [1e-6, 1.0, 1e6])
def test_the_line_search_meets_both_conditions(first_step):
    def evaluate(a):
        # Moré and Thuente's first test function.
        return Trial(a, -a / (a * a + 2), (a * a - 2) / (a * a + 2) ** 2, np.zeros(1))

    start = evaluate(0.0)
    found = strong_wolfe(evaluate, start, first_step)
    assert found.loss <= start.loss + 1e-4 * found.step * start.slope
    assert abs(found.slope) <= 0.9 * abs(start.slope)


def test_finds_the_minimum_of_rosenbrocks_function_and_says_why_it_stopped(method):
    x, seen = gd.nn.Parameter(np.full(10, -0.5)), []
    result = method([x]).run(rosenbrock, x, callback=seen.append)
    np.testing.assert_allclose(x.numpy(), 1, atol=1e-10)
    assert "Rounding" in result.message and len(seen) == result.iterations < 200
    assert np.all(np.diff([progress.loss for progress in seen]) < 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_runs_continue_as_one(method, dtype):
    whole, split = gd.nn.Parameter(np.zeros(6), dtype), gd.nn.Parameter(np.zeros(6), dtype)
    result = method([whole]).run(rosenbrock, whole, max_iter=20)
    optimizer = method([split])
    for _ in range(2):
        optimizer.run(rosenbrock, split, max_iter=10)
    assert np.array_equal(whole.numpy(), split.numpy())
    assert "max_iter" in result.message and result.loss == pytest.approx(
        rosenbrock(whole).item(), 1e-5
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("float64", 1e-7)])
def test_recovers_from_trial_steps_where_the_loss_is_nan(method, dtype, tolerance):
    x = gd.nn.Parameter([0.5], dtype)
    method([x]).run(lambda: gd.sum(100 * x - gd.log(x)))
    assert x.dtype == dtype and x.item() == pytest.approx(0.01, rel=tolerance)


def test_a_loss_that_starts_as_nan_leaves_the_parameters(method):
    x = gd.nn.Parameter([-1.0])
    result = method([x]).run(lambda: gd.sum(gd.sqrt(x)))
    assert math.isnan(result.loss) and "not finite" in result.message and x.item() == -1


def test_an_interrupted_run_leaves_the_last_completed_iteration(method):
    x, losses = gd.nn.Parameter(np.zeros(4)), []

    def interrupt(progress):
        losses.append(progress.loss)
        if progress.iterations == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        method([x]).run(rosenbrock, x, callback=interrupt)
    assert rosenbrock(x).item() == pytest.approx(losses[-1], rel=1e-14)


def test_a_matrix_that_cannot_fit_and_a_loss_that_is_no_scalar_are_refused(method):
    x = gd.nn.Parameter(np.zeros(2_000_000))
    with pytest.raises(MemoryError, match=r"GiB.*Use LBFGS"):
        gd.optim.SSBroyden([x]).run(rosenbrock, x)
    y = gd.nn.Parameter(np.zeros(2))
    with pytest.raises(ValueError, match="one entry"):
        method([y]).run(lambda: y * y)


@pytest.mark.parametrize(("scale", "unit"), [(1e-30, 1.0), (1e30, 1.0), (1.0, 1e20), (1.0, 1e-12)])
def test_the_scale_of_the_loss_or_of_the_parameters_causes_no_early_stop(method, scale, unit):
    x = gd.nn.Parameter(np.full(4, -0.5 * unit))
    method([x]).run(lambda: scale * rosenbrock(x / unit))
    np.testing.assert_allclose(x.numpy() / unit, 1, atol=1e-9)


def test_a_loss_that_turns_nan_stops_at_the_last_good_parameters(method):
    x, offset, good = gd.nn.Parameter(np.zeros(4)), np.zeros(()), []

    def spoil(progress):
        good[:] = progress.loss, x.numpy()
        offset[...] = np.nan if progress.iterations == 5 else 0

    result = method([x]).run(lambda: rosenbrock(x) + offset, callback=spoil)
    assert (result.iterations, result.loss) == (5, good[0]) and "NaN" in result.message
    assert np.array_equal(x.numpy(), good[1])


def test_a_wall_of_nan_is_told_from_a_minimum_near_one(method):
    x = gd.nn.Parameter([0.0])
    result = method([x]).run(lambda: gd.sum((x - 3) ** 2 + 0 * gd.log(2 - x)))
    assert "NaN" in result.message and 2 - 1e-9 < x.item() < 2
    x = gd.nn.Parameter([0.5])
    assert "Rounding" in method([x]).run(lambda: gd.sum(100 * x - gd.log(x))).message


def test_a_loss_with_no_lower_bound_leaves_finite_parameters(method):
    x = gd.nn.Parameter([1.0, 2.0])
    result = method([x]).run(lambda: -gd.sum(x * x), max_iter=5)
    assert result.message and -np.inf < result.loss < -1e50 and np.isfinite(x.numpy()).all()


@pytest.mark.parametrize("tolerance", ["tolerance_grad", "tolerance_change"])
def test_a_tolerance_stops_the_run_and_is_named(method, tolerance):
    x = gd.nn.Parameter(np.zeros(4))
    result = method([x]).run(rosenbrock, x, **{tolerance: 1e-4})
    assert tolerance in result.message and 1e-20 < result.loss < 1e-2


def test_complex_frozen_and_unused_parameters(method):
    z, frozen, unused = gd.nn.Parameter([1 + 1j, 2j]), gd.nn.Parameter(2.0), gd.nn.Parameter(5.0)
    frozen.stop_gradient = True
    method([z, frozen, unused]).run(lambda: gd.sum(abs(frozen * z - (2 - 4j)) ** 2))
    np.testing.assert_allclose(z.numpy(), 1 - 2j)
    assert (frozen.item(), unused.item()) == (2, 5)


def test_a_deep_copy_goes_on_alone(method):
    x = gd.nn.Parameter(np.zeros(6))
    optimizer = method([x])
    optimizer.run(rosenbrock, x, max_iter=10)
    y, twin = copy.deepcopy((x, optimizer))
    optimizer.run(rosenbrock, x, max_iter=10)
    del optimizer
    twin.run(rosenbrock, y, max_iter=10)
    assert np.array_equal(x.numpy(), y.numpy())


def test_a_state_that_does_not_fit_changes_nothing(method):
    def started(size):
        x = gd.nn.Parameter(np.zeros(size))
        optimizer = method([x])
        optimizer.run(rosenbrock, x, max_iter=size // 2)
        return optimizer

    optimizer, other = started(6), started(40).state_dict()
    before = optimizer.state_dict()
    for state, message in [
        (other, r"parameter 0 has the shape \(40,\), not \(6,\)"),
        (before | {"curvature": other["curvature"]}, "has the shape"),
        (before | {"curvature": {}}, "is missing"),
        (before | {"version": 3}, "newer"),
        (gd.optim.Adam(optimizer.params).state_dict(), "saved by Adam"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        np.testing.assert_equal(optimizer.state_dict(), before)


@pytest.mark.parametrize("method", [gd.optim.LBFGS, gd.optim.SSBroyden])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_gradient_whose_square_is_out_of_range_is_still_followed(method, scale):
    x = gd.nn.Parameter([3.0, -2.0])
    method([x]).run(lambda: scale * ((x[0] - 1) ** 2 + 2 * (x[1] - x[0]) ** 2))
    np.testing.assert_allclose(x.numpy(), 1, rtol=1e-6)
