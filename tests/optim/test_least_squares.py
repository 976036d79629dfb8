import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim.optim import LevenbergMarquardt, damped, linearization, residuals
from gradatim.optim.evaluation import UserFunction
from gradatim.optim.runs import Ranks

#: Limits that send a small problem down each of the ways for large ones.
WAYS = {
    "QR": {},
    "Gram": {"_CHEAP": 0},
    "streamed": {"_CHEAP": 0, "MOST_STORED": 300, "_CALL_MEMORY": 2000},
    "subspace": {"_FEWEST_DIRECTIONS": 4},
    "sketched": {"MOST_STORED": 0, "MOST_SIDE": 0, "_MOST_SKETCH_ROWS": 12},
    "products alone": {"MOST_STORED": 0, "_MOST_PASSES": 0},
}


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    for name, value in WAYS[request.param].items():
        (module,) = (x for x in (damped, linearization, residuals) if hasattr(x, name))
        monkeypatch.setattr(module, name, value)
    return request.param


def on_numpy(function):
    return gd.jit(function, backend="numpy")


def linear(rows, columns, rank=None):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(rows, rank or columns)) @ rng.normal(size=(rank or columns, columns))
    return matrix, rng.normal(size=rows), gd.nn.Parameter(np.zeros(columns))


@pytest.mark.parametrize("shape", [(90, 40), (37, 60)])
@pytest.mark.parametrize(("damping", "tolerance"), [(1, 1e-5), (1e-7, 1e-7), (1e-18, 1e-9)])
def test_each_solver_gives_the_damped_step(way, shape, damping, tolerance, monkeypatch):
    monkeypatch.setattr(damped, "_CG_PROGRESS", 1e-24)
    matrix, target, x = linear(*shape, rank=3 if way == "subspace" and damping > 1e-9 else None)
    function = UserFunction(on_numpy(lambda: gd.matmul(matrix, x) - target), has_aux=False)
    problem = residuals.Residuals(function, [x])
    jacobian = linearization.Linearization(problem, (), x.numpy(), Ranks(None, False))
    scales, gradient = np.linalg.norm(matrix, axis=0), -target @ matrix
    assert_allclose(jacobian.transposed(-target), gradient)
    solver = damped.solver_for(jacobian, scales, gradient, 0 if damping > 1e-9 else 99)
    damping = solver.factor(damping, scales)
    u, s, vt = np.linalg.svd(matrix / scales, full_matrices=False)
    expected = (s / (s * s + damping) * (target @ u)) @ vt / scales
    for start in (0 * expected, expected / 3):
        step = start + solver.correction(matrix @ start - target, start)
        # With little damping, rounding settles the part that J can't see.
        seen = np.eye(len(step)) if damping > 1e-3 else matrix
        assert np.linalg.norm(seen @ (step - expected)) < tolerance * np.linalg.norm(
            seen @ expected
        )


@pytest.mark.parametrize("shape", [(90, 40, 25), (37, 60, 25), (37, 60, None)])
def test_a_singular_system_gets_a_short_solution_of_least_loss(way, shape):
    matrix, target, x = linear(*shape)
    result = LevenbergMarquardt([x]).run(on_numpy(lambda: gd.matmul(matrix, x) - target))
    shortest = np.linalg.lstsq(matrix, target)[0]
    assert_allclose(matrix @ x.numpy(), matrix @ shortest, atol=1e-6)
    assert np.linalg.norm(x.numpy()) < 2 * np.linalg.norm(shortest) and "Rounding" in result.message


def oscillator(net, inside):
    """u'' = -u from u = 0 and u' = 1, in groups as users write them."""
    x, origin = gd.variable(inside), gd.variable(np.zeros((1, 1)))
    u, start = net(x), net(origin)
    (du,) = gd.grad(u, x, create_graph=True)
    (ddu,) = gd.grad(du, x, create_graph=True)
    return {"inside": ddu + u, "start": (start, gd.grad(start, origin, create_graph=True)[0] - 1)}


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-8), ("float32", 1e-5)])
def test_a_network_solves_an_equation_on_new_points_at_each_step(dtype, error):
    gd.seed(0)
    net = gd.nn.MLP([1, 8, 8, 1], dtype=dtype)
    optimizer = LevenbergMarquardt(net.parameters())

    def in_dtype(inside):
        return oscillator(lambda x: net(x.astype(dtype)), inside)

    for _ in range(40):
        optimizer.run(in_dtype, 3 * gd.random.sobol(256, 1), max_iter=1)
    x = np.linspace(0, 3, 50, dtype=dtype)[:, None]
    assert_allclose(net(x).numpy(), np.sin(x), atol=error)


TIMES = np.linspace(0, 2, 60)


class Decay(gd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.value = np.exp(-x.numpy())
        return gd.to_tensor(context.value)

    @staticmethod
    def backward(context, cotangent):
        return gd.to_tensor(-context.value * cotangent.numpy())


def hooked(x):
    x.register_hook(lambda cotangent: 1 * cotangent)
    return gd.exp(-x)


@pytest.mark.parametrize(
    "mix",
    [
        lambda r: r,
        gd.cumsum,
        lambda r: r - 2 * gd.mean(r),
        lambda r: gd.concat([r[:1], gd.diff(r)]),
        gd.fft.fft,
        list,
        lambda r: (r[:0], None, {"all": r}),
    ],
)
def test_rows_may_interact(mix):
    p = gd.nn.Parameter([1.0, 1.0])
    LevenbergMarquardt([p]).run(lambda: mix(p[0] * gd.exp(-p[1] * TIMES) - 3 * np.exp(-TIMES / 2)))
    assert_allclose(p.numpy(), [3, 0.5], rtol=1e-13)


@pytest.mark.parametrize(
    "decay", [Decay.apply, hooked, lambda x: gd.exp(-x) if x.max().item() < 50 else 0 * x]
)
def test_the_residuals_may_have_rules_of_their_own_or_run_only_eagerly(decay):
    p, t = gd.nn.Parameter([1.0, 1.0]), TIMES[::6]
    LevenbergMarquardt([p]).run(lambda: p[0] * decay(p[1] * t) - 3 * np.exp(-t / 2))
    assert_allclose(p.numpy(), [3, 0.5], rtol=1e-13)


def test_complex_frozen_unused_and_empty_parameters(way):
    z, frozen = gd.nn.Parameter([1 + 1j, -1j], "complex64"), gd.nn.Parameter(2.0)
    unused, empty, real = gd.nn.Parameter(5.0), gd.nn.Parameter(np.zeros(0)), gd.nn.Parameter(1.0)
    frozen.stop_gradient = True
    wave = np.exp(1j * TIMES)

    def misfit():
        return frozen * z[0] * wave + gd.conj(z[1]) * wave**2 + real - (2 - 4j + 3j * wave) * wave

    LevenbergMarquardt([z, frozen, unused, empty, real]).run(on_numpy(misfit))
    assert_allclose([*z.numpy(), real.item()], [1 - 2j, -3j, 0], atol=1e-6)
    assert (z.dtype, frozen.item(), unused.item()) == (np.complex64, 2, 5)


def test_a_detached_weight_is_a_constant_of_each_step():
    x = gd.nn.Parameter(3.0)
    LevenbergMarquardt([x]).run(lambda: [(x - 1) * x.detach(), x - 1], max_iter=30)
    assert x.item() == pytest.approx(1)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_the_scale_of_the_residuals_does_not_matter(scale):
    x = gd.nn.Parameter([-1.2, 1.0])
    LevenbergMarquardt([x]).run(on_numpy(lambda: [scale * r for r in valley(x)]))
    assert_allclose(x.numpy(), 1)


def valley(x):
    return 10 * (x[1] - x[0] ** 2), 1 - x[0]


@pytest.mark.parametrize(
    ("function", "options", "reason", "end"),
    [
        (lambda x: x - 3, {}, "Rounding", 3),
        (lambda x: x - 3, {"max_iter": 0}, "max_iter", 0),
        (lambda x: x - 3, {"tolerance_grad": 1e-5}, "tolerance_grad", 3),
        (lambda x: x - 3, {"tolerance_change": 1e-6}, "tolerance_change", 3),
        (lambda x: gd.log(x - 1), {}, "at the start", 0),
        (lambda x: gd.sqrt(x) - 1, {}, "Jacobian is not finite", 0),
        (lambda x: x - 3 + 0 * gd.log(2 - x), {"max_iter": 300}, "however short", 2),
        (lambda x: gd.log(x + 1) + 5, {}, "Rounding", np.exp(-5) - 1),
    ],
)
def test_it_says_why_it_stopped(function, options, reason, end):
    x = gd.nn.Parameter(0.0)
    result = LevenbergMarquardt([x]).run(on_numpy(function), x, **options)
    assert reason in result.message and x.item() == pytest.approx(end, rel=1e-5)
    assert result.loss == pytest.approx(function(x).item() ** 2, nan_ok=True)


def test_a_callback_may_clip_and_reweigh():
    x, weight = gd.nn.Parameter([0.0, 0.0]), [1.0]

    @gd.no_grad
    def change(progress):
        weight[0] = 3.0
        x[0] = min(x[0].item(), 0.25)

    result = LevenbergMarquardt([x]).run(lambda: (x - 1, weight[0] * x[1]), callback=change)
    assert_allclose(x.numpy(), [0.25, 0.1], rtol=1e-6)
    assert result.loss == pytest.approx(0.75**2 + 0.9)


def test_two_runs_and_a_copy_continue_as_one(way):
    gd.seed(0)
    net, points = gd.nn.MLP([1, 5, 5, 1]), np.linspace(0, 3, 50)[:, None]
    twin, function = copy.deepcopy(net), on_numpy(oscillator)
    whole = LevenbergMarquardt(net.parameters()).run(function, net, points, max_iter=6)
    first, second = (LevenbergMarquardt(twin.parameters()[::order]) for order in (1, -1))
    start = first.run(function, twin, points, max_iter=3)
    second.load_state_dict(first.state_dict())
    assert copy.deepcopy(second).state_dict()["damping"] == first.state_dict()["damping"]
    assert second.run(function, twin, points, max_iter=3).loss == whole.loss < start.loss


def test_a_plateau_is_left_by_quasi_newton_steps_within_one_iteration():
    gd.seed(0)
    net, points = gd.nn.MLP([1, 5, 5, 1]), np.linspace(0, 3, 50)[:, None]
    optimizer, function = LevenbergMarquardt(net.parameters()), on_numpy(oscillator)
    before = optimizer.run(function, net, points, max_iter=1)
    optimizer.load_state_dict(optimizer.state_dict() | {"stalls": 10})
    after = optimizer.run(function, net, points, max_iter=1)
    assert after.loss < before.loss / 10 and optimizer.state_dict()["stalls"] == 0
    assert after.loss == pytest.approx(optimizer.run(function, net, points, max_iter=0).loss)


def test_the_rows_may_change_from_run_to_run(monkeypatch):
    monkeypatch.setattr(residuals, "_rows_by_passes", None)
    p = gd.nn.Parameter([1.0, 1.0])
    optimizer = LevenbergMarquardt([p])
    misfit = on_numpy(lambda t: (p[0] * gd.exp(-p[1] * t) - 3 * gd.exp(-t / 2)) / len(t) ** 0.5)
    for rows in (50, 70, 60, 90):
        optimizer.run(misfit, np.linspace(0, 2, rows), max_iter=4)
    assert_allclose(p.numpy(), [3, 0.5], rtol=1e-12)


def test_bad_residuals_are_refused_and_change_nothing():
    x = gd.nn.Parameter([1.0, 2.0])
    stale = gd.exp(x)
    for function, error, message in [
        (lambda: x > 0, TypeError, "floating-point tensor, got bool"),
        (lambda: x.numpy(), TypeError, "floating-point tensor"),
        (lambda: None, ValueError, "no residuals"),
        (lambda: x.detach(), ValueError, "depend on none"),
        (lambda: x + stale, ValueError, "before the call"),
        (lambda: x + gd.random.normal(0, 1, 2), ValueError, "draws random"),
        (lambda: (x - 5)[x < 2.1], ValueError, "number of residuals"),
        (x, TypeError, "expected the function"),
    ]:
        with pytest.raises(error, match=message):
            LevenbergMarquardt([x]).run(function)
        assert x.tolist() == [1, 2] and x.is_leaf and x.requires_grad


def test_a_state_that_does_not_fit_changes_nothing():
    x = gd.nn.Parameter([-1.2, 1.0])
    optimizer = LevenbergMarquardt([x])
    optimizer.run(valley, x, max_iter=2)
    before = optimizer.state_dict()
    for key, value in [("damping", -1), ("norms", np.ones(3)), ("rank", np.nan)]:
        with pytest.raises(ValueError, match=key):
            optimizer.load_state_dict(before | {key: value})
        np.testing.assert_equal(optimizer.state_dict(), before)


def test_the_residuals_may_run_on_another_engine():
    pytest.importorskip("torch")
    p = gd.nn.Parameter([1.0, 1.0])
    misfit = gd.jit(lambda t: p[0] * gd.exp(-p[1] * t) - 3 * gd.exp(-t / 2), "torch")
    LevenbergMarquardt([p]).run(misfit, TIMES)
    assert_allclose(p.numpy(), [3, 0.5], rtol=1e-13)
