"""`odeint` and `odeint_event`, against closed forms and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import gradatim as gd
from gradatim import func
from gradatim.solvers import odeint, odeint_event

UNIT = np.array([0.0, 1.0])
WAVE = np.sin(50) / 50


def forward(f):
    return lambda x: func.jvp(f, (x,), (gd.ones_like(x),))[1]


both_modes = pytest.mark.parametrize("derivative", [func.grad, forward], ids=["reverse", "forward"])


def predators(t, y, p):
    return gd.stack([p[0] * y[0] - y[0] * y[1], y[0] * y[1] - p[1] * y[1] + gd.sin(t)])


@pytest.mark.parametrize(
    "options", [{}, {"method": "rodas4"}, {"method": "rk4", "step_size": 0.004}], ids=str
)
def test_values_agree_with_scipy_in_both_directions(options):
    solve = gd.jit(lambda y0, t, p: odeint(predators, y0, t, (p,), rtol=1e-9, **options))
    for t in (np.linspace(0, 3, 40), np.linspace(1, -1, 40)):
        y0, p = np.array([1.0, 2.0]), np.array([1.5, 1.0])
        reference = solve_ivp(
            lambda t, y: [1.5 * y[0] - y[0] * y[1], y[0] * y[1] - y[1] + np.sin(t)],
            t[[0, -1]], y0, "DOP853", t, rtol=1e-13, atol=1e-13,
        )  # fmt: skip
        assert_allclose(solve(y0, t, p), reference.y.T, rtol=2e-8, atol=2e-8)


def test_rk4_takes_the_steps_of_t():
    def growth(h):
        return 1 + h + h**2 / 2 + h**3 / 6 + h**4 / 24

    def final(k):
        return odeint(lambda t, y: k * y, 1.0, [0, 0.5, 2], method="rk4")[-1]

    exact = func.taylor(lambda k: growth(0.5 * k) * growth(1.5 * k), 0.7, 2)
    assert_allclose(func.taylor(final, 0.7, 2), exact, rtol=1e-13)


def test_robertson_takes_under_5000_steps():
    def rates(y):
        return 1e4 * y[1] * y[2] - 0.04 * y[0], 3e7 * y[1] ** 2

    def f(t, y, stack):
        first, last = rates(y)
        return stack([first, -first - last, last])

    t, y0 = np.array([0, 0.4, 400, 4e5]), np.array([1.0, 0, 0])
    found = gd.jit(lambda y: odeint(f, y, t, (gd.stack,), "rodas4", 1e-8, 1e-14, None, 5000))(y0)
    reference = solve_ivp(f, (0, 4e5), y0, "LSODA", t, args=(np.array,), rtol=1e-12, atol=1e-18)
    assert_allclose(found, reference.y.T, rtol=5e-8)


def test_a_stiff_solution_is_right_between_the_steps_and_so_is_its_slope():
    def solve(t):
        return odeint(lambda t, y: -1e6 * (y - gd.cos(t)) - gd.sin(t), 1.0, t, method="rodas4")

    t, moved = np.linspace(0, 1, 30), np.arange(30) > 0
    values, slopes = func.jvp(solve, (t,), (1.0 * moved,))
    assert_allclose(values, np.cos(t), atol=3e-6)
    assert_allclose(slopes, -np.sin(t), atol=3e-6)


def test_many_outputs_cost_no_steps_and_f_stays_inside():
    def calls(t):
        times = []

        def f(t, y):
            return func.callback(lambda t, y: times.append(float(t)) or -y, y, t, y)

        assert_allclose(odeint(f, 1.0, t), np.exp(t[0] - t), rtol=3e-6)
        return times

    few = calls(np.array([0.1, 0.7]))
    assert few == calls(np.linspace(0.1, 0.7, 50)) and (min(few), max(few)) == (0.1, 0.7)
    assert calls(np.array([1e-9, 0, 0]))[-1] == 0


def test_nests_complex_numbers_and_float32():
    y0 = {"psi": np.ones((2, 1), "complex64"), "rest": (1, 0.0)}

    def f(t, y):
        return {"psi": -1j * y["psi"], "rest": (t * y["rest"][0], 1)}

    y = odeint(f, y0, [0, 0, 1], atol={"psi": 1e-8, "rest": (1e-7, 1e-7)})
    assert y["psi"].dtype == "complex64" and y["rest"][0].dtype == "float32"
    assert_allclose(y["psi"], np.exp([0, 0, -1j])[:, None, None] * y0["psi"], rtol=1e-5)
    assert_allclose(y["rest"], [np.exp([0, 0, 0.5]), [0, 0, 1]], rtol=1e-5)
    assert odeint(f, y0, [3.0])["rest"][0].tolist() == [1]


def test_the_state_is_not_solved_backwards():
    def final(p):
        return odeint(lambda t, y: (-60 * y[0], p * y[0] ** 2), (1.0, 0.0), UNIT)[1][-1]

    assert_allclose(func.grad(final)(1.0), 1 / 120, rtol=1e-5)


@both_modes
def test_step_control_sees_the_derivative(derivative):
    def final(p):
        return 1e-20 * odeint(lambda t, y: p * gd.cos(50 * t), 0.0, UNIT)[-1]

    assert_allclose(gd.jit(derivative(final))(np.array(0.0)), 1e-20 * WAVE, rtol=1e-5)


def test_step_control_sees_a_mixed_second_derivative():
    def final(p, q):
        return odeint(lambda t, y: p * q * gd.cos(50 * t), 0.0, UNIT)[-1]

    mixed = func.grad(lambda p: func.grad(final, 1)(p, 0.0))(gd.asarray(0.0))
    assert_allclose(mixed, WAVE, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 50])
def test_no_derivative_hides_behind_another(size):
    def final(p):
        def f(t, y):
            return gd.ones_like(y) * ((p[0] - p[1]) * gd.cos(50 * t) + 1e9 * p[2])

        return odeint(f, np.zeros(size), UNIT)[-1, 0]

    assert_allclose(func.grad(final)(np.zeros(3)), [WAVE, -WAVE, 1e9], rtol=1e-5, atol=1e-6)


def test_each_entry_of_a_table_is_seen():
    def final(table):
        return odeint(lambda t, y: gd.interp(t, np.arange(10.0), table), 0.0, [0, 9])[-1]

    # Steps are of low order across a kink, in the values too.
    assert_allclose(func.grad(final)(np.zeros(10)), [0.5, *[1] * 8, 0.5], rtol=2e-4)


def test_a_state_at_rest_has_the_flow_as_its_jacobian():
    a = np.random.default_rng(0).normal(size=(10, 10))
    jacobian = func.jacrev(lambda y0: odeint(lambda t, y: a @ y, y0, UNIT)[-1])(np.zeros(10))
    assert_allclose(jacobian, expm(a), atol=1e-5)


def test_derivatives_for_the_times_and_a_parameter_together():
    def solved(v):
        return odeint(lambda t, y: v[0] * t * y, 1.0, gd.stack([v[1], v[2], gd.asarray(2.0)]))[1]

    def exact(v):
        return gd.exp(v[0] * (v[2] ** 2 - v[1] ** 2) / 2)

    v, w = np.array([0.5, 0.3, 1.2]), np.array([0.7, 1.0, -0.4])
    assert_allclose(*[func.taylor(f, v, 2, w)[2] for f in (solved, exact)], rtol=1e-5)


def test_a_derivative_for_a_time_is_not_the_interpolants():
    def solved(x):
        return odeint(lambda t, y: -y, 1.0, [0.0, gd.sin(x)])[1]

    exact = func.derivative(lambda x: gd.exp(-gd.sin(x)), 3)(0.5)
    assert_allclose(func.derivative(solved, 3)(0.5), exact, rtol=2e-6)


def test_an_end_at_which_f_has_no_slope():
    def final(v):
        return odeint(lambda t, y: v[0] * gd.sqrt(t), 0.0, [0.0, v[1]])[1]

    both = func.jvp(func.grad(final), (np.ones(2),), (np.array([0.0, 1.0]),))
    assert_allclose(both, [[2 / 3, 1], [1, 1 / 2]], rtol=1e-5)


def test_backward_reaches_a_module():
    layer = gd.nn.Linear(2, 2, bias=False)
    odeint(lambda t, y: layer(y), np.ones(2), UNIT)[-1].sum().backward()
    found, layer.weight.grad = layer.weight.grad, None
    gd.sum(gd.linalg.expm(layer(np.eye(2)))).backward()
    assert_allclose(found, layer.weight.grad, rtol=1e-5)


def test_each_example_has_its_own_steps_and_times():
    def final(k, end):
        return odeint(lambda t, y: -k * y * y, 1.0, [0.0, end])[1]

    k, end = np.array([0.1, 50, 3]), np.array([1.0, 2, -0.2])
    slopes = gd.jit(func.grad(lambda k: func.vmap(final)(k, end).sum()))(k)
    assert_allclose(slopes, -end / (1 + k * end) ** 2, rtol=2e-5)


def test_failures_name_the_time_and_the_example():
    def solve(y0, t, steps):
        return func.vmap(lambda y: odeint(lambda t, y: y * y, y, t, max_steps=steps))(y0)

    solve, y0 = gd.jit(solve), np.array([0.1, 2.0])
    with pytest.raises(RuntimeError, match=r"fell to nothing at t = 0\.50000.*example 1 of"):
        solve(y0, UNIT, 10_000)
    with pytest.raises(
        RuntimeError, match=r"max_steps = 9 steps reached only t = 0\.\d+ of 1.*rodas4"
    ):
        solve(y0, UNIT, 9)
    with pytest.raises(RuntimeError, match="all rise or all fall"):
        solve(y0, np.array([0, np.nan]), 9)


def test_a_gradient_alone_fails_too():
    with pytest.raises(RuntimeError, match="fell to nothing"):
        gd.jit(func.grad(lambda y: odeint(lambda t, y: y * y, y, UNIT)[1]), backend="numpy")(2.0)


@pytest.mark.parametrize("step_size", [None, 0.25])
def test_fixed_steps_fail_too(step_size):
    with pytest.raises(RuntimeError, match=r"no longer finite after t = 0\.5\."):
        odeint(lambda t, y: gd.sqrt(0.6 - t), 0.0, np.arange(5) / 4, (), "rk4", step_size=step_size)
    with pytest.raises(RuntimeError, match="1 is out of place"):
        odeint(lambda t, y: y, 0.0, [0, 2, 1, 3], method="rk4", step_size=step_size)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"method": "euler"}, ValueError, "dopri5"),
        ({"t": 1.0}, ValueError, r"write \[0, end\]"),
        ({"rtol": -1}, ValueError, "rtol must not be negative"),
        ({"step_size": 0}, ValueError, "must be positive"),
        ({"args": 2.0}, TypeError, r"Write \(x,\)"),
        ({"f": lambda t, y: gd.stack(y), "y0": [1, 2]}, TypeError, "for a vector, use an array"),
        ({"f": lambda t, y: y[0]}, ValueError, r"has \(\) in place of \(2,\)"),
        ({"f": lambda t, y: 1j * y}, TypeError, "make y0 complex"),
        ({"f": lambda t, y: y if t > 0 else -y}, TypeError, "gd.where"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        odeint(**{"f": lambda t, y: y, "y0": np.ones(2), "t": UNIT, **change})


def fall(t, y):
    return y[1], -1.0


def height(t, y):
    return y[0]


def test_an_event_has_higher_derivatives():
    def landing(h):
        return odeint_event(fall, (h, 0.0), 0.0, np.inf, height)

    times, speeds = zip(*[(t, y[1]) for t, y in func.taylor(landing, 2.0, 2)], strict=True)
    assert_allclose([times, speeds], [[2, 0.5, -0.125], [-2, -0.5, 0.125]], rtol=1e-9)


def test_an_example_with_no_event_ends_at_t1():
    def time(v):
        return odeint_event(lambda t, y, c: -y, 1.0, v[0], v[1], lambda t, y, c: y - c, (v[2],))[0]

    v = np.array([[1.0, 5, 0.5], [1, 1.5, 0.5], [1, -5, 2]])
    times, slopes = func.vmap(func.value_and_grad(time))(v)
    assert_allclose(times, [1 + np.log(2), 1.5, 1 - np.log(2)], rtol=1e-5)
    assert_allclose(slopes, [[1, 0, -2], [0, 1, 0], [1, 0, -0.5]], rtol=1e-5)


def test_two_crossings_within_a_long_step_are_seen():
    time, _ = odeint_event(fall, (0.0, 10.0), 0.0, 1000.0, lambda t, y: y[0] - 49.999)
    assert_allclose(time, 10 - np.sqrt(0.002), rtol=1e-9)
    time, _ = odeint_event(lambda t, y: 0.0, 1.0, 0.0, 100.0, lambda t, y: t * gd.sin(5 * t) - 2)
    assert 2 < time < 2.83 and abs(time * gd.sin(5 * time) - 2) < 1e-12


def test_a_restart_from_an_event_goes_on_to_the_next():
    time, (y, v) = odeint_event(fall, (0.0, 1.1), 0.0, 10.0, height)
    assert_allclose(time, 2.2, rtol=1e-12)
    assert_allclose(odeint_event(fall, (y, -v / 2), time, 10.0, height)[0], 3.3, rtol=1e-12)
    assert odeint_event(fall, (y, v), time, 10.0, height)[0] == 10


def test_an_event_that_jumps_or_is_no_number():
    def level(t, y):
        return gd.where(t < 1, 5.0, gd.where(t < 2, 0.1, -1.0))

    assert_allclose(odeint_event(fall, (0.0, 0.0), 0.0, 9.0, level)[0], 2, rtol=1e-14)
    with pytest.raises(RuntimeError, match="at t = 1"):
        odeint_event(fall, (0.0, 0.0), 0.0, 9.0, lambda t, y: 1 + gd.sqrt(1 - t))
    with pytest.raises(TypeError, match="a - b for a < b"):
        odeint_event(fall, (0.0, 0.0), 0.0, 9.0, lambda t, y: y[0] < 0)
