"""The traps of loops and branches, with values worked out by hand."""

import cProfile
import tracemalloc

import numpy as np
import pytest
from unrolled import Python, assert_close

import gradatim as gd
from gradatim import func
from gradatim.control import passes, running


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return (lambda f: f) if request.param == "eager" else (lambda f: gd.jit(f, backend="numpy"))


def rounds(count, step, init):
    return func.fori_loop(0, count, lambda _, x: step(x), init)


def test_steps_past_the_end_do_not_poison_the_gradient(mode):
    def f(x):
        return rounds(3, lambda x: func.cond(x > 0, lambda x: gd.sqrt(x) - 2, lambda x: x, x), x)

    points = np.array([1.0, 9.0, -1.0])
    assert_close(mode(func.grad(f))(1.0), 0.5)
    assert_close(mode(func.vmap(func.grad(f)))(points), [np.array([1 / 2, 1 / 12, 1])])
    assert_close(
        mode(func.grad(lambda x: func.vmap(f)(x).sum()))(points), [np.array([6, 1, 12]) / 12]
    )


def test_a_branch_not_taken_does_not_run_for_ever(mode):
    def f(x):
        return func.cond(
            x > 0, lambda: func.while_loop(lambda x: x < 1, lambda x: 2 * x, x), lambda: x
        )

    points = np.array([0.3, -1])
    assert_close(
        mode(func.vmap(func.value_and_grad(f)))(points), (np.array([1.2, -1]), np.array([4.0, 1]))
    )
    assert_close(mode(func.grad(lambda x: func.vmap(f)(x).sum()))(points), np.array([4.0, 1]))
    assert_close(mode(func.vmap(f))(-(points**2)), -(points**2))


def test_a_finished_example_reads_nothing_out_of_range(mode):
    table = gd.to_tensor([1.0, 2.0, 4.0])
    total = func.vmap(lambda first: func.fori_loop(first, 3, lambda i, s: s + table[i], 0.0))
    assert_close(mode(total)(np.array([0, 2, 3])), np.array([7.0, 4, 0]))


def test_which_carries_have_a_derivative_is_a_fixed_point(mode):
    def f(t):
        return rounds(2, lambda c: (c[0] + c[1], c[0]), (t, 1.0))[0]

    assert_close(mode(func.grad(f))(0.5), 2.0)
    assert_close(mode(func.derivative(f))(0.5), 2.0)


@func.custom_jvp
def cube(x):
    return func.callback(lambda x: x**3, x, x)


cube.defjvp(lambda xs, ts: (cube(xs[0]), 3 * xs[0] ** 2 * ts[0]))


@func.custom_vjp
def reversed_cube(x):
    return x.detach() ** 3


reversed_cube.defvjp(lambda x: (reversed_cube(x), x), lambda x, g: (3 * x**2 * g,))


@pytest.mark.parametrize("function", [cube, reversed_cube])
def test_a_custom_rule_in_a_body_holds_at_every_order(mode, function):
    def f(x):
        return rounds(2, function, x)

    assert_close(mode(func.grad(func.grad(f)))(1.0), 72.0)
    assert_close(mode(func.derivative(f, 3))(1.0), 504.0)
    assert_close(mode(func.vmap(func.grad(f)))(np.array([1.0, 2])), np.array([9.0, 9 * 256]))


def test_a_backward_function_that_is_not_linear_serves_reverse_mode(mode):
    clipped = func.custom_vjp(lambda limit, x: x, nondiff_argnums=(0,))
    clipped.defvjp(lambda _, x: (x, x), lambda limit, x, g: (gd.clip(g, -limit, limit) * x,))

    def f(x):
        return 5 * rounds(1, lambda x: clipped(2, x), x)

    assert_close(mode(func.grad(f))(3.0), 6.0)
    assert_close(mode(func.grad(lambda x: 5 * clipped(2, x)))(3.0), 6.0)
    assert_close(mode(func.grad(lambda x: func.vmap(f)(x).sum()))(np.ones(2)), np.full(2, 2.0))
    assert_close(mode(func.grad(func.grad(lambda x: 5 * clipped(2, x))))(3.0), 2.0)
    with pytest.raises(TypeError, match="linear in the cotangent"):
        mode(lambda x: func.jvp(f, (x,), (1.0,)))(3.0)


def test_recomputing_sees_the_values_of_the_first_time(mode):
    def f(y):
        for k in (2, 3):
            y = func.checkpoint(lambda y: y * k)(y)  # noqa: B023
        return y

    assert_close(mode(func.grad(f))(1.0), 6.0)


@pytest.mark.parametrize(
    ("wrap", "updates"),
    [
        (lambda flow, f, x: flow.checkpoint(f)(x), 1),
        (lambda flow, f, x: flow.fori_loop(0, 3, lambda _, x: f(x), x), 3),
        (lambda flow, f, x: flow.cond(x[0, 0] > 0, f, gd.sin, x), 1),
        (lambda flow, f, x: flow.cond(x[0, 0] < 0, f, gd.sin, x), 0),
    ],
)
def test_state_is_written_as_python_would_write_it(mode, wrap, updates, rng):
    x = np.abs(rng.normal(size=(5, 2)))

    def outcome(flow, mode):
        norm = gd.nn.BatchNorm(2)
        gradient = mode(func.grad(lambda x: gd.sum(wrap(flow, lambda x: norm(x) ** 3, x))))(x)
        assert norm.running_mean.numpy().any() == bool(updates)
        return gradient, norm.running_mean, norm.running_var

    assert_close(outcome(func, mode), outcome(Python, lambda f: f), rtol=1e-8)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: gd.random.normal(0, 1, 50),
        lambda: gd.random.uniform(0, 1, 50),
        lambda: gd.random.permutation(50) / 50,
        lambda: func.vmap(lambda _: gd.random.uniform(0, 1, ()))(gd.zeros(50)),
        lambda: rounds(2, lambda x: x + gd.random.normal(0, 1, 50), gd.zeros(50)),
    ],
)
def test_each_step_draws_anew_and_the_backward_pass_draws_the_same(mode, draw):
    def f(x):
        def step(y, _):
            noise = func.checkpoint(draw)()
            return y * noise, noise

        y, noise = func.scan(step, x, length=3)
        return y.sum(), noise

    run = mode(func.grad(f, has_aux=True))
    gd.seed(0)
    (gradient, noise), (_, later) = run(np.ones(50)), run(np.ones(50))
    assert_close(gradient, noise.numpy().prod(0))
    assert len(np.unique(np.concatenate([noise.numpy(), later.numpy()]), axis=0)) == 6
    gd.seed(0)
    assert_close(func.grad(f, has_aux=True)(np.ones(50))[1], noise)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_in_a_loop_have_their_distribution(dtype):
    from scipy import stats

    def step(*_):
        return None, (gd.random.normal(0, 1, 100, dtype), gd.random.uniform(0, 1, 100, dtype))

    gd.seed(1)
    normal, uniform = (x.numpy() for x in func.scan(step, None, length=100)[1])
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.01
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    for a, b in [(normal[1:], normal[:-1]), (normal[:, 1:], normal[:, :-1]), (normal, uniform)]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.04


def test_what_is_not_taken_lets_no_nan_across_a_body(mode):
    x = np.array([4.0, -1.0])
    outside = func.grad(lambda x: gd.where(x > 0, func.checkpoint(gd.sqrt)(x), 0).sum())
    inside = func.grad(lambda x: rounds(1, lambda y: gd.where(x > 0, y, 0), gd.sqrt(x)).sum())
    for gradient in (outside, inside):
        assert_close(mode(gradient)(x), np.array([0.25, 0]))

    def captured(x):
        root = gd.sqrt(x)
        return func.cond(x > 0, lambda: root, lambda: x)

    assert_close(mode(func.grad(captured))(-1.0), 1.0)
    unused = func.grad(lambda x: func.scan(lambda c, _: (gd.sqrt(c - 1), c), x, length=2)[1].sum())
    assert_close(mode(unused)(2.0), 1.5)
    flat = mode(lambda x: func.jvp(lambda x: rounds(1, gd.sqrt, gd.maximum(x, 0)), (x,), (x,))[1])
    assert_close(flat(x), np.array([1.0, 0]))


def test_taylor_mode_passes_through_a_loop_on_rows(rng):
    net, points = gd.nn.MLP([2, 8, 2]), rng.normal(size=(20, 2))

    def step(flow, points):
        x = gd.variable(points)
        u = flow.fori_loop(0, 3, lambda _, y: y + net(y) / 2, x)[:, 0]
        (du,) = gd.grad(u, x, gd.ones(20), create_graph=True)
        terms = [gd.grad(du[:, i], x, gd.ones(20), create_graph=True)[0][:, i] for i in (0, 1)]
        return gd.grad(gd.mean(sum(terms) ** 2), net.parameters(), allow_unused=True)

    compiled = gd.jit(lambda points: step(func, points))
    assert_close(compiled(points), step(Python, points))
    assert "Taylor mode, order 2, 3 derivatives carried" in compiled.explain(points)


def test_a_loop_that_mixes_rows_is_not_taken_for_one_on_rows(rng):
    def curvature(flow, points):
        x = gd.variable(points)
        u = flow.fori_loop(0, 2, lambda _, c: (gd.sin(c[1]), gd.roll(c[0], 1, 0) * x), (x, x))[0]
        return gd.grad(gd.grad((u**3).sum(), x, create_graph=True)[0].sum(), x)

    x = rng.normal(size=(5, 1))
    assert_close(gd.jit(lambda x: curvature(func, x), backend="numpy")(x), curvature(Python, x))


@pytest.mark.parametrize("bounded", [True, False])
def test_reverse_mode_keeps_few_of_the_states(monkeypatch, bounded):
    monkeypatch.setattr(passes, "BUDGET_BYTES", 2**16)
    monkeypatch.setattr(running, "BUDGET_BYTES", 2**16)
    steps, x = 2000, np.linspace(0.5, 1, 1000)

    def f(x):
        def step(c):
            return c[0] + 1, c[1] / (1 + c[1] / steps)

        if bounded:
            return rounds(steps, step, (0, x))[1].sum()
        return func.while_loop(lambda c: c[0] < steps, step, (0, x))[1].sum()

    gradient = gd.jit(func.grad(f), backend="numpy")
    gradient(x)
    tracemalloc.start()
    found, peak = gradient(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(found, (1 + x) ** -2)
    assert peak < steps * x.nbytes / 10


def test_a_checkpoint_keeps_nothing_of_its_inside(mode):
    def block(x):
        for _ in range(10):
            x = gd.sin(x)
        return x

    def peak(wrap):
        def f(x):
            for _ in range(10):
                x = wrap(block)(x)
            return x.sum()

        gradient, x = mode(func.grad(f)), np.ones(8000)
        gradient(x)
        tracemalloc.start()
        gradient(x)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(func.checkpoint) < peak(lambda f: f) / 2


def test_a_backward_function_may_take_and_give_nests(mode):
    def plain(pair, count, unused):
        return {"ratio": pair[0] / pair[1] * count, "index": gd.argmax(pair[0])}

    def backward(saved, g):
        (a, b), count = saved
        share = g["ratio"] * count / b
        return (share, -gd.sum(share * a) / b), None, None

    ruled = func.custom_vjp(plain)
    ruled.defvjp(lambda *args: (ruled(*args), args[:2]), backward)

    def derivatives(function):
        def f(x):
            return gd.sum(gd.sin(function((x[:2], x[2]), gd.to_tensor(3), x)["ratio"]))

        return mode(lambda x: (func.grad(f)(x), func.hessian(f)(x)))(np.array([0.3, 0.5, 2]))

    assert_close(derivatives(ruled), derivatives(plain))


@pytest.mark.parametrize("calls_itself", [False, True])
def test_the_fwd_of_a_custom_vjp_repeats_no_write(mode, calls_itself):
    total = gd.zeros(())

    def counted(x):
        y = gd.zeros(2)
        y[0] = 2 * x
        total.copy_(total + 1)
        return y[0]

    doubled = func.custom_vjp(counted)
    forward = doubled if calls_itself else counted
    doubled.defvjp(lambda x: (forward(x), None), lambda _, g: (2 * g,))
    with pytest.raises(TypeError, match="written twice"):
        mode(func.grad(doubled))(1.0)
    assert total.item() <= 1


def halved(x):
    return func.while_loop(lambda x: x > 1, lambda x: x / 2, x)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: func.vmap(halved)(gd.arange(4.0)).sum(), 2.75),
        (lambda: gd.solvers.root(lambda u: u**3 + u - 10, gd.zeros(())), 2),
        (lambda: gd.linalg.sqrtm(9 * gd.eye(2))[0, 0], 3),
        (lambda: gd.linalg.logm(2 * gd.eye(2))[0, 0], np.log(2)),
    ],
)
def test_python_can_read_any_value_that_a_traced_function_makes_of_constants(make, expected):
    assert gd.jit(lambda x: x * float(make()))(1.0).item() == pytest.approx(expected, rel=1e-6)


def test_a_shape_can_depend_on_a_mapped_loop_over_constants():
    def chosen(x):
        return x * gd.arange(4.0)[func.vmap(halved)(gd.arange(4.0)) > 0.8]

    assert gd.jit(chosen)(2.0).tolist() == [2, 4]


def test_recording_a_step_takes_work_in_proportion_to_its_carries():
    def step(values):
        total = sum(values)
        return [value / total for value in values]

    def calls(count):
        with cProfile.Profile() as profile:
            values = rounds(2, step, [np.array(1.0)] * count)
        assert values[-1].item() == pytest.approx(1 / count)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)
    assert calls(200) < 12 * calls(20)
