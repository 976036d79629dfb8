import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import calculus

X = sympy.symbols("x y z")


def field(m, x, y, z):
    return [m.sin(x * y) * z, m.exp(x) * y**3, x * z * z]


U = sympy.Matrix(field(sympy, *X))
J = U.jacobian(X)

CASES = {
    "partial": (lambda u, x: calculus.partial(u, x, 0, 1, -2), list(U.diff(X[0], X[1], X[1]))),
    "partial of a column": (lambda u, x: calculus.partial(u[:, 0], x, 2), J[0, 2]),
    "no partial": (calculus.partial, list(U)),
    "laplacian": (calculus.laplacian, [sum(u.diff(x, 2) for x in X) for u in U]),
    "part of a laplacian": (
        lambda u, x: calculus.laplacian(u[:, :1], x, (0, 2)),
        [U[0].diff(X[0], 2) + U[0].diff(X[2], 2)],
    ),
    "gradient": (lambda u, x: calculus.gradient(u[:, 1], x), list(J[1, :])),
    "hessian": (lambda u, x: calculus.hessian(u[:, 2:], x), sympy.hessian(U[2], X).tolist()),
    "jacobian": (lambda u, x: calculus.jacobian(u[:, :2], x), J[:2, :].tolist()),
    "divergence": (calculus.divergence, J.trace()),
    "curl": (calculus.curl, [J[2, 1] - J[1, 2], J[0, 2] - J[2, 0], J[1, 0] - J[0, 1]]),
    "div(k grad u)": (
        lambda u, x: calculus.divergence(u[:, 2:] * calculus.gradient(u[:, 0], x), x),
        sum((U[2] * U[0].diff(x)).diff(x) for x in X),
    ),
}


def leaf(x):
    return gd.to_tensor(x, stop_gradient=False)


@pytest.mark.parametrize(("rows", "apart"), [(3, False), (4, True), (1, False), (0, False)])
def test_operators_match_sympy(rows, apart, mode, rng):
    points = rng.normal(size=(rows, 3))

    def run(points):
        x = [leaf(points[:, i : i + 1]) for i in range(3)] if apart else leaf(points)
        u = gd.concat(field(gd, *(x if apart else [x[:, i : i + 1] for i in range(3)])), axis=1)
        return [operator(u, x) for operator, _ in CASES.values()]

    for result, (name, (_, formula)) in zip(mode(run)(points), CASES.items(), strict=True):
        values = [sympy.lambdify(X, formula, "math")(*point) for point in points]
        expected = np.array(values, float).reshape(rows, *np.shape(formula))
        assert_allclose(result.numpy(), expected, rtol=1e-12, strict=True, err_msg=name)


def test_the_curl_in_the_plane_is_a_scalar_and_keeps_float32(mode):
    def run(points):
        x = leaf(points)
        return calculus.curl(gd.stack([-x[:, 1], x[:, 0] ** 2], axis=1), x)

    result = mode(run)(np.array([[1, 2], [3, 4]], np.float32))
    assert_allclose(result.numpy(), np.array([3, 7], np.float32), strict=True)


def test_an_unused_coordinate_gives_zeros_again_and_again(mode):
    def run(points):
        x = [leaf(points), leaf(points)]
        return calculus.laplacian(calculus.partial(x[0] ** 3, x, 1), x)

    assert mode(run)(np.ones((2, 1))).tolist() == [[0], [0]]


def test_results_have_gradients_for_parameters(mode, rng):
    k, points = leaf(2.0), rng.normal(size=(4, 1))

    def run(points):
        x = leaf(points)
        return gd.grad(calculus.laplacian(gd.exp(k * x), x).sum(), k)[0]

    assert_allclose(mode(run)(points).item(), np.sum((4 + 4 * points) * np.exp(2 * points)))


def custom(f, slope):
    wrapped = gd.func.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), slope(*primals, *tangents)))
    return wrapped


def centred(x):
    return x - x.mean(axis=0)


@pytest.mark.parametrize(
    "f",
    [
        centred,
        lambda x: gd.concat([x[1:], x[:1]]),
        lambda x: x @ x.T,
        lambda x: x.T,
        lambda x: x.T.reshape(-1).reshape(x.shape),
        lambda x: x + 1e-200 * x.sum(axis=0),
        custom(centred, lambda x, t: centred(t)),
        gd.jit(centred, backend="numpy"),
    ],
)
def test_rows_that_interact_raise(f, mode, rng):
    def run(points):
        x = leaf(points)
        return calculus.laplacian(gd.sin(f(x)), x)

    with pytest.raises(ValueError, match="rows interact"):
        mode(run)(rng.normal(size=(3, 3)))


@pytest.mark.parametrize(
    "f",
    [
        custom(gd.sin, lambda x, t: gd.cos(x) * t),
        gd.jit(gd.sin, backend="numpy"),
        lambda x: gd.sin(x.T).T,
        lambda x: gd.sin(x.reshape(-1)).reshape(x.shape),
        lambda x: gd.sin(x.T.reshape(-1, 1)).reshape(2, -1).T,
        lambda x: gd.func.vmap(gd.sin)(x),
        lambda x: -gd.grad(gd.cos(x).sum(), x, create_graph=True)[0],
    ],
)
def test_rows_that_stay_apart_pass(f, mode, rng):
    points = rng.normal(size=(70, 2))

    def run(points):
        x = leaf(points)
        return calculus.laplacian(f(x), x)

    assert_allclose(mode(run)(points).numpy(), -np.sin(points))


def test_one_pair_of_rows_that_interact_is_found_among_many():
    x = leaf(np.ones((150, 1)))
    for source in range(1, 150):
        leak = np.arange(150)[:, None] == 0
        with pytest.raises(ValueError, match="rows interact"):
            calculus.gradient(x + leak * x[np.array(source)], x)


def test_rows_that_are_moved_and_put_back_pass_eagerly():
    x = leaf(np.arange(70.0)[:, None])
    u = gd.concat([x[:30] ** 2, x[30:] ** 3])
    assert calculus.laplacian(u, x)[:, 0].tolist() == [2] * 30 + [6 * k for k in range(30, 70)]


def test_the_eager_proof_takes_no_backward_pass(monkeypatch):
    monkeypatch.delattr("gradatim.calculus.independence._backward")
    x = leaf(np.ones((70, 2)))
    assert calculus.divergence(calculus.gradient((x**3).sum(axis=1), x), x).tolist() == [12] * 70


def test_a_complex_field_has_complex_derivatives(mode, rng):
    points, k = rng.normal(size=(4, 2)), np.array([2.0, 3.0])

    def wave(x):
        return gd.exp(1j * (x * k).sum(axis=-1))

    def run(points):
        x = leaf(points)
        per_point = [gd.func.vmap(t(wave))(points) for t in (gd.func.laplacian, gd.func.hessian)]
        return calculus.laplacian(wave(x), x), per_point[0], per_point[1][:, 0, 1]

    for result, factor in zip(mode(run)(points), [-13, -13, -6], strict=True):
        assert_allclose(result.numpy(), factor * np.exp(1j * points @ k))
    for transform in (gd.func.grad, gd.func.jacrev, gd.func.jacfwd, gd.func.laplacian):
        with pytest.raises(TypeError, match="real"):
            transform(wave)(1j * k)


def test_a_static_program_may_leave_the_rows_open(rng):
    program, points = gd.static.Program(), rng.normal(size=(5, 2))
    with gd.static.program_guard(program):
        x = gd.static.data("x", [None, 2], "float64")
        x.stop_gradient = False
        on_rows = calculus.laplacian(gd.sin(x).sum(axis=1), x)
        per_point = gd.func.vmap(gd.func.laplacian(lambda p: gd.sin(p).sum()))(x)
    for result in gd.static.Executor().run(program, {"x": points}, [on_rows, per_point]):
        assert_allclose(result, -np.sin(points).sum(axis=1))


def test_a_laplacian_is_planned_as_one_quantity():
    net = gd.nn.MLP([3, 8, 1])

    def run(points):
        x = leaf(points)
        return calculus.laplacian(net(x), x)

    report = gd.jit(run, strict=True).explain(np.ones((64, 3)))
    assert "Taylor mode, order 2, 4 derivatives carried" in report


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: calculus.gradient(x * x, x), r"one output, got the shape \(3, 2\)"),
        (lambda x: calculus.partial(x * x, x, 2), "2 coordinates, got the axis 2"),
        (lambda x: calculus.divergence(x[:, 0], x), "each of the 2 coordinates"),
        (lambda x: calculus.laplacian(x[1:], x), r"shape \(3,\) or \(3, m\)"),
        (lambda x: calculus.laplacian(x, x[:, 0]), r"got \(3,\)"),
        (lambda x: calculus.laplacian(x, x.detach()), "stop_gradient=True"),
        (lambda x: calculus.laplacian(x * x, [x[:, :1], x[:, 1:]]), "not computed from x"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(leaf(np.ones((3, 2))))


def test_a_velocity_and_a_stress_depend_on_time_too(mode, rng):
    points, (t, x, y) = rng.normal(size=(4, 3)), X

    def stress(m, t, x, y):
        return [field(m, t, x, y)[:2], field(m, y, t, x)[1:], field(m, x, y, t)[::2]]

    def run(points):
        txy = leaf(points)
        sigma = gd.stack([gd.stack(row, axis=1) for row in stress(gd, *txy.T)], axis=1)
        return [
            calculus.divergence(sigma, txy, axes=[1, 2]),
            calculus.divergence(sigma[:, 0], txy, axes=(-1, -2)),
            calculus.curl(sigma[:, 0], txy, axes=[1, 2]),
            calculus.jacobian(sigma, txy)[..., 0],
        ]

    rows = stress(sympy, *X)
    u, v = rows[0]
    formulas = [[a.diff(x) + b.diff(y) for a, b in rows], u.diff(y) + v.diff(x)]
    formulas += [v.diff(x) - u.diff(y), sympy.Matrix(rows).diff(t).tolist()]
    for result, formula in zip(mode(run)(points), formulas, strict=True):
        expected = np.array([sympy.lambdify(X, formula, "math")(*at) for at in points], float)
        assert_allclose(result.numpy(), expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize(("rows", "apart"), [((2, 3), False), ((2, 1, 2), True)])
def test_any_leading_axes_are_rows(rows, apart, mode, rng):
    points = rng.normal(size=(*rows, 3))
    names = ["partial", "laplacian", "divergence", "curl"]

    def run(points):
        x = [leaf(points[..., i : i + 1]) for i in range(3)] if apart else leaf(points)
        u = gd.concat(field(gd, *(x if apart else gd.split(x, 3, axis=-1))), axis=-1)
        return [*[CASES[name][0](u, x) for name in names], calculus.hessian(u[..., 2], x)]

    for result, name in zip(mode(run)(points), [*names, "hessian"], strict=True):
        formula = CASES[name][1]
        values = [sympy.lambdify(X, formula, "math")(*at) for at in points.reshape(-1, 3)]
        expected = np.array(values, float).reshape(*rows, *np.shape(formula))
        assert_allclose(result.numpy(), expected, rtol=1e-12, strict=True, err_msg=name)


@pytest.mark.parametrize(
    "f", [centred, lambda x: x - x.mean(axis=1, keepdims=True), lambda x: gd.moveaxis(x, 0, 1)]
)
def test_rows_may_interact_along_no_leading_axis(f, mode, rng):
    def run(points):
        x = leaf(points)
        return calculus.laplacian(gd.sin(f(x)), x)

    with pytest.raises(ValueError, match="rows interact"):
        mode(run)(rng.normal(size=(3, 3, 2)))


def test_an_operator_network_is_planned_in_taylor_mode(rng):
    trunk, codes = gd.nn.MLP([2, 8, 4]), rng.normal(size=(5, 1, 4))

    def run(points):
        x = leaf(points)
        return calculus.laplacian(gd.sum(codes * trunk(x), axis=-1), x)

    points, compiled = rng.normal(size=(5, 20, 2)), gd.jit(run, strict=True)
    assert "Taylor mode, order 2, 3 derivatives carried" in compiled.explain(points)
    each = gd.func.vmap(gd.func.laplacian(lambda x, code: gd.sum(code * trunk(x))), (0, None))
    expected = gd.func.vmap(each)(points, codes)
    assert_allclose(compiled(points).numpy(), expected.numpy(), rtol=1e-10)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_simulation_under_no_grad_keeps_no_history(compiled):
    stiffness, traces = gd.nn.Parameter(4.0), []

    def force(x):
        traces.append(1)
        x = gd.variable(x)
        return -calculus.gradient(stiffness / 2 * gd.sum(x * x, axis=1), x)

    def step(x, v):
        v = v + 0.1 * (force if compiled else gd.enable_grad(force))(x)
        return x + 0.1 * v, v

    run = gd.jit(step, strict=True) if compiled else step
    for rows in range(5, 15):
        x, v = gd.ones((rows, 1)), gd.zeros((rows, 1))
        with gd.no_grad():
            for _ in range(3):
                x, v = run(x, v)
        assert not x.requires_grad and not v.requires_grad
        expected = np.linalg.matrix_power([[0.96, 0.1], [-0.4, 1]], 3)[:, 0]
        assert_allclose([x[-1].item(), v[-1].item()], expected)
    assert not compiled or len(traces) < 8
    with gd.no_grad(), pytest.raises(ValueError, match="enable_grad"):
        force(x)
