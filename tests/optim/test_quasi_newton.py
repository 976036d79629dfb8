import math

import numpy as np
import pytest

import gradatim as gd
from gradatim.optim.line_search import Trial, strong_wolfe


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


def test_finds_the_minimum_of_rosenbrocks_function_and_says_why_it_stopped():
    x, seen = gd.nn.Parameter(np.full(10, -0.5)), []
    result = gd.optim.SSBroyden([x]).run(rosenbrock, x, callback=seen.append)
    np.testing.assert_allclose(x.numpy(), 1, atol=1e-10)
    assert "Rounding" in result.message and len(seen) == result.iterations < 200
    assert np.all(np.diff([progress.loss for progress in seen]) < 0)


def test_two_runs_continue_as_one():
    whole, split = gd.nn.Parameter(np.zeros(6)), gd.nn.Parameter(np.zeros(6))
    result = gd.optim.SSBroyden([whole]).run(rosenbrock, whole, max_iter=20)
    optimizer = gd.optim.SSBroyden([split])
    for _ in range(2):
        optimizer.run(rosenbrock, split, max_iter=10)
    assert np.array_equal(whole.numpy(), split.numpy())
    assert "max_iter" in result.message and result.loss == pytest.approx(rosenbrock(whole).item())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("float64", 1e-7)])
def test_recovers_from_trial_steps_where_the_loss_is_nan(dtype, tolerance):
    x = gd.nn.Parameter([0.5], dtype)
    gd.optim.SSBroyden([x]).run(lambda: gd.sum(100 * x - gd.log(x)))
    assert x.dtype == dtype and x.item() == pytest.approx(0.01, rel=tolerance)


def test_a_loss_that_starts_as_nan_leaves_the_parameters():
    x = gd.nn.Parameter([-1.0])
    result = gd.optim.SSBroyden([x]).run(lambda: gd.sum(gd.sqrt(x)))
    assert math.isnan(result.loss) and "not finite" in result.message and x.item() == -1


def test_an_interrupted_run_leaves_the_last_completed_iteration():
    x, losses = gd.nn.Parameter(np.zeros(4)), []

    def interrupt(progress):
        losses.append(progress.loss)
        if progress.iterations == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gd.optim.SSBroyden([x]).run(rosenbrock, x, callback=interrupt)
    assert rosenbrock(x).item() == pytest.approx(losses[-1], rel=1e-14)


def test_a_matrix_that_cannot_fit_and_a_loss_that_is_no_scalar_are_refused():
    x = gd.nn.Parameter(np.zeros(2_000_000))
    with pytest.raises(MemoryError, match="GiB"):
        gd.optim.SSBroyden([x]).run(rosenbrock, x)
    y = gd.nn.Parameter(np.zeros(2))
    with pytest.raises(ValueError, match="one entry"):
        gd.optim.SSBroyden([y]).run(lambda: y * y)
