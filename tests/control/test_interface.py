"""What the control flow functions accept, what they refuse, and what `gd.jit` guards in them."""

import numpy as np
import onnxruntime
import pytest
from unrolled import Python, assert_close

import gradatim as gd
from gradatim import func

X = gd.to_tensor([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: func.scan(lambda c, x: ({"a": c["a"] + X}, x), {"a": 0.0}, X),
            TypeError,
            r"carry\['a'\] is float64\[\]",
        ),
        (lambda: func.scan(lambda c, x: (c + x, x), 0, X), TypeError, "carry is int64"),
        (lambda: func.scan(lambda c, x: ((c, c), x), 0.0, X), TypeError, "must hold tensors"),
        (lambda: func.scan(lambda c, x: (c[0], x), (X, X), X), TypeError, "nested as"),
        (lambda: func.scan(lambda c, x: c, 0.0, X), TypeError, "must return a pair"),
        (lambda: func.scan(lambda c, x: (c, x), 0.0), ValueError, "give xs"),
        (lambda: func.scan(lambda c, x: (c, x), 0.0, X, 4), ValueError, "must agree"),
        (
            lambda: func.scan(lambda c, x: (c if x > 0 else -c, x), 0.0, X),
            TypeError,
            "gd.func.cond",
        ),
        (lambda: func.fori_loop(0, 2.5, lambda i, x: x, X), TypeError, "upper must be one integer"),
        (lambda: func.fori_loop(0, 4, lambda i, s: s + X[i], 0.0), IndexError, "3"),
        (lambda: func.fori_loop(0, 2, lambda i, x: gd.seed(0), None), TypeError, "seed"),
        (lambda: func.while_loop(lambda x: x < 9, gd.sin, X), TypeError, "one boolean"),
        (lambda: func.while_loop(lambda x: x < 9, gd.sin, 1.0, 5), RuntimeError, "max_steps = 5"),
        (lambda: func.cond(X > 0, gd.sin, gd.cos, X), TypeError, "one boolean"),
        (lambda: func.cond(True, gd.sum, gd.cos, X), TypeError, "same shapes"),
        (lambda: func.cond(True, lambda: (X, X), lambda: X), TypeError, "nested alike"),
        (lambda: func.switch(0, []), ValueError, "at least one"),
        (lambda: func.callback(np.sum, X, X), TypeError, r"like is float64\[3\], but sum"),
        (lambda: func.grad(lambda x: func.callback(np.sin, x, x))(1.0), TypeError, "custom_jvp"),
        (lambda: func.grad(func.custom_vjp(gd.sin))(1.0), TypeError, "defvjp"),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mistake_names_its_cause(call, error, message, compiled):
    with pytest.raises(error, match=message):
        (gd.jit(call) if compiled else call)()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_vjp_can_not_draw_twice(compiled):
    noisy = func.custom_vjp(lambda x: x * gd.random.normal(0, 1, ()))
    noisy.defvjp(lambda x: (y := noisy(x), y / x), lambda noise, g: (noise * g,))
    with pytest.raises(TypeError, match="Draw outside"):
        (gd.jit(func.grad(noisy)) if compiled else func.grad(noisy))(1.0)


def test_a_failed_loop_leaves_state_as_it_was():
    count = gd.zeros(())

    def step(x):
        count.copy_(count + 1)
        return x + 1

    run = gd.jit(lambda end: func.while_loop(lambda x: x < end, step, 0.0, max_steps=3))
    assert run(np.array(3.0)).item() == count.item() == 3
    with pytest.raises(RuntimeError, match="max_steps"):
        run(np.array(4.0))
    assert count.item() == 3


def test_a_python_float_takes_the_dtype_of_the_step():
    def step(carry, x):
        time, total = carry
        return (time + 0.5, total + time * x), 1.0

    (time, total), ones = func.scan(step, (0.0, 0.0), X.astype("float32"))
    assert (time.item(), total.item(), total.dtype, ones.tolist()) == (1.5, 4, "float32", [1, 1, 1])
    assert func.cond(False, gd.sum, lambda x: 0, X.astype("float32")).dtype == "float32"


def test_a_loop_may_take_no_step():
    carry, ys = func.scan(lambda c, x: (c * x, c), X, gd.zeros(0))
    assert carry.tolist() == X.tolist()
    assert ys.shape == (0, 3)
    assert func.grad(lambda x: func.fori_loop(3, 1, lambda i, y: y * x, x))(2.0).item() == 1
    assert (
        func.grad(lambda x: func.while_loop(lambda y: y < 0, lambda y: y * x, x))(2.0).item() == 1
    )


def test_branches_may_order_their_dictionaries_otherwise():
    found = func.cond(True, lambda: {"a": 1.0, "b": X}, lambda: {"b": -X, "a": 2.0})
    assert (found["a"].item(), found["b"].tolist()) == (1, X.tolist())


def test_each_function_runs_once_for_all_its_steps_and_derivatives():
    calls = []

    def noting(f):
        return lambda *args: calls.append(f) or f(*args)

    def f(x):
        step = func.checkpoint(noting(lambda y: y * x))
        return func.while_loop(noting(lambda y: y < 20), step, 1.0)

    assert func.grad(func.grad(f))(3.0).item() == 18
    assert len(calls) == 2


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def apply(self, x):
        return x * self.rate


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: func.fori_loop(0, 1, lambda _, x: f(x), x),
        lambda f, x: func.cond(x[0] > 0, f, gd.sin, x),
        lambda f, x: func.checkpoint(f)(x),
        lambda f, x: func.callback(f, x, x),
        lambda f, x: func.callback(lambda y: f(y), x, x),
    ],
)
def test_the_guards_follow_a_body(use):
    compiled, first = gd.jit(lambda model, x: use(model.apply, x), backend="numpy"), Decay(2.0)
    assert_close(compiled(first, X), 2 * X)
    first.rate = 3.0
    assert_close(compiled(first, X), 3 * X)
    assert_close(compiled(Decay(4.0), X), 4 * X)


def test_a_body_is_traced_once_while_what_it_reads_stays(capsys):
    net = gd.nn.Linear(3, 3)

    def step(x, _):
        print("traced")
        return net(x), None

    compiled = gd.jit(lambda x: func.scan(step, x, length=2)[0], backend="numpy")
    for _ in range(3):
        assert_close(compiled(X), net(net(X)))
        with gd.no_grad():
            net.weight *= 2
    assert capsys.readouterr().out.count("traced") == 1


def smoothed(flow, x):
    def step(level, row):
        return gd.tanh(level + row * x.mean() / x.shape[0]), level

    return gd.sum(flow.scan(step, gd.zeros(2), x)[1] ** 2) + flow.checkpoint(gd.std)(x)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_sizes_may_change(backend, rng):
    compiled = gd.jit(func.value_and_grad(lambda x: smoothed(func, x)), backend=backend)
    for rows in (5, 7, 9, 1):
        x = rng.normal(size=(rows, 2))
        assert_close(compiled(x), func.value_and_grad(lambda x: smoothed(Python, x))(x))


def test_a_size_may_be_unknown_in_a_program_a_file_and_onnx(rng, tmp_path):
    with gd.static.program_guard(gd.static.Program()) as program:
        x = gd.static.data("x", [None, 2], "float64")
        x.stop_gradient = False
        fetches = gd.static.gradients(smoothed(func, x), x)
    gd.static.save(program, tmp_path / "program", fetches)
    loaded, loaded_fetches = gd.static.load(tmp_path / "program")
    path = tmp_path / "model.onnx"
    gd.export.to_onnx(lambda x: func.grad(lambda x: smoothed(func, x))(x), (np.ones((5, 2)),), path)
    for rows in (3, 4):
        feed = {"x": rng.normal(size=(rows, 2))}
        expected = func.grad(lambda x: smoothed(Python, x))(feed["x"])
        assert_close(gd.static.Executor().run(program, feed, fetches), expected)
        assert_close(gd.static.Executor().run(loaded, feed, loaded_fetches), expected)
        assert_close(onnxruntime.InferenceSession(path).run(None, feed), expected)


def test_onnx_keeps_max_steps(tmp_path):
    def doubled(x):
        return func.while_loop(lambda x: x < 1, lambda x: 2 * x, x, max_steps=2)

    gd.export.to_onnx(doubled, (np.array(0.5),), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {"x": np.array(0.3)}), 1.2)
    with pytest.raises(Exception, match="more than 2 steps"):
        session.run(None, {"x": np.array(0.1)})


def test_an_operator_may_hold_a_loop():
    @gd.operator
    def power(x):
        return func.fori_loop(0, 3, lambda _, y: y * x, gd.ones_like(x))

    assert_close(func.grad(lambda x: power(x).sum())(X), 3 * X**2)


def test_a_hook_is_followed_in_a_checkpoint_and_refused_in_a_loop():
    def hooked(x):
        y = x * 1
        y.register_hook(lambda g: 5 * g)
        return y

    assert func.grad(func.checkpoint(hooked))(1.0).item() == 5
    with pytest.raises(TypeError, match="custom_vjp"):
        func.fori_loop(0, 2, lambda _, x: hooked(x), X)


def test_complex_values_pass_through_loops_and_custom_rules():
    square = func.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (z * z, z), lambda z, g: func.vjp(lambda z: z * z, z)[1](g))

    def f(flow, step, z):
        return gd.abs(flow.fori_loop(0, 2, lambda _, y: step(y) + 1j * z, z))

    z = np.array(0.3 + 0.4j)
    expected = func.grad(lambda z: f(Python, lambda z: z * z, z))(z)
    assert_close(func.grad(lambda z: f(func, square, z))(z), expected)


def test_python_s_own_control_flow_is_told_of_these():
    with pytest.raises(TypeError, match=r"gd\.func\.cond, loop with gd\.func\.while_loop"):
        gd.jit(lambda x: x if x[0] > 0 else -x)(X)
    unrolled = gd.jit(lambda x: Python.fori_loop(0, 2000, lambda _, x: -x, x), backend="numpy")
    assert "gd.func.scan would compile sooner" in unrolled.explain(X)


def test_a_long_loop_is_right_eagerly_too():
    def grown(x):
        return func.fori_loop(0, 1000, lambda _, y: y * x, 1.0)

    assert_close(func.value_and_grad(grown)(1.001), [1.001**1000, 1000 * 1.001**999])


def test_a_mapped_loop_in_a_file_in_onnx_and_on_each_backend(tmp_path):
    doubled = func.vmap(lambda x: func.while_loop(lambda y: y < 1, lambda y: 2 * y, x * x))
    slopes = func.grad(lambda x: doubled(x).sum())
    with gd.static.program_guard(gd.static.Program()) as program:
        fetches = [slopes(gd.static.data("x", [None], "float64"))]
    gd.static.save(program, tmp_path / "program", fetches)
    loaded, fetches = gd.static.load(tmp_path / "program")
    gd.export.to_onnx(lambda x: slopes(x), (np.ones(5),), tmp_path / "model.onnx")
    feed, expected = {"x": np.array([0.3, 2, 0.9])}, np.array([16 * 0.6, 4, 2 * 1.8])
    assert_close(gd.static.Executor().run(loaded, feed, fetches), expected)
    assert_close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed), expected)
    for backend in ("jax", "torch"):
        assert_close(gd.jit(slopes, backend=backend)(feed["x"]), expected)


def test_taylor_mode_passes_through_a_mapped_loop():
    def curvature(points):
        x = gd.variable(points)
        squared = func.vmap(lambda x: func.while_loop(lambda y: y[0] < 9, lambda y: y * y, x))
        (slope,) = gd.grad(squared(x), x, create_graph=True)
        return gd.grad(slope, x)[0]

    points, compiled = np.array([[2.0], [4.0], [10.0]]), gd.jit(curvature)
    assert_close(compiled(points), np.array([[12 * 2.0**2], [2], [0]]))
    assert "Taylor mode, order 2" in compiled.explain(points)
