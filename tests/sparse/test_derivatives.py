"""Sparse derivatives against closed forms and finite differences."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

import gradatim as gd
from gradatim.sparse import _loops, _passes

F = gd.func
RNG = np.random.default_rng(0)
X, OTHER = RNG.uniform(0.5, 1.5, (2, 12))
EDGES = RNG.integers(0, 12, (2, 15))
WEIGHTS = RNG.normal(size=(3, 3))
GRID, POINTS = np.linspace(0, 1, 12), RNG.uniform(0, 1, 7)


def differences(f, x, step=1e-3):
    """Return the dense Jacobian by a rule of fourth order. What has no effect gives exact zeros."""
    compiled = gd.jit(f, backend="numpy")

    def change(h):
        return np.ravel(compiled(x + h).numpy() - compiled(x - h).numpy())

    return np.stack([8 * change(h) - change(2 * h) for h in step * np.eye(len(x))], 1) / (12 * step)


def stored(matrix):
    ones = np.ones(matrix.nnz, bool)
    return scipy.sparse.csr_array((ones, matrix.indices, matrix.indptr), matrix.shape).toarray()


def passes(derivative, *args):
    words = derivative.explain(*args).split()
    return int(words[-6]), int(words[-3])


def written(x):
    y = gd.zeros(14)
    y[EDGES[0, :4]] = x[:4] ** 2
    y[5:8] += gd.sin(x[-3:])
    y[EDGES[1, :1] % 3 + 5] = 1.0
    return y


def stencil(u):
    return u + 0.1 * gd.sin(gd.roll(u, 1)) * u


def counted(x):
    def step(i, y):
        y = y.copy()
        y[i] = x[i] * x[i + 1] ** 2
        return y

    return F.fori_loop(0, 11, step, gd.zeros(11))


def nested(x):
    def outer(before, row):
        return row, before * F.fori_loop(0, 2, lambda i, v: v * gd.sin(v[i]), row)

    return F.scan(outer, gd.ones(3), x.reshape(4, 3), reverse=True)[1]


def guarded(x):
    def step(_, i):
        return None, F.cond(i < 11, lambda: x[i + 1] ** 2, lambda: x[0] * x[1])

    return F.scan(step, None, gd.arange(12))[1]


def until(x):
    def step(state):
        return state[0] + 1, gd.sin(state[1] + gd.roll(state[1], 1, axis=1) / 4)

    return F.while_loop(lambda state: state[0] < 3, step, (0, x.reshape(3, 4)))[1]


def settled(row):
    return F.while_loop(lambda v: v[0] < 4, lambda v: v + gd.roll(v, 1) ** 2, row) / 20


@F.custom_jvp
def cube_root(x):
    return F.callback(np.cbrt, x, x)


cube_root.defjvp(lambda xs, ts: (cube_root(*xs), ts[0] / (3 * cube_root(*xs) ** 2)))


@F.custom_vjp
def neighbours(x):
    return x[1:] * x[:-1]


neighbours.defvjp(
    lambda x: (x[1:] * x[:-1], x),
    lambda x, c: (gd.concat([c * x[1:], gd.zeros(1)]) + gd.concat([gd.zeros(1), c * x[:-1]]),),
)


class Cube(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, c):
        return 3 * ctx.saved_tensor()[0] ** 2 * c


#: Every entry of their Jacobians' patterns is other than zero at X.
EXACT = {
    "slices": lambda x: x[2:] * x[:-2] - gd.sin(x[1:-1]),
    "axes": lambda x: gd.sum(x.reshape(2, 3, 2).transpose(2, 0, 1) ** 2, axis=1) * x[:3],
    "products": lambda x: gd.tanh(x.reshape(4, 3) @ WEIGHTS),
    "edges": lambda x: gd.index_add(gd.zeros(12), 0, EDGES[0], gd.exp(x[EDGES[1]])),
    "writes": written,
    "triangles": lambda x: gd.triu(x[:9].reshape(3, 3) ** 2) + gd.diag(x[9:]),
    "running": lambda x: gd.cumsum(x.reshape(3, 4), axis=0) + gd.cumprod(x.reshape(3, 4), axis=1),
    "solves": lambda x: gd.linalg.solve(x.reshape(3, 2, 2) + 2 * np.eye(2), WEIGHTS[0, :2]),
    "factors": lambda x: gd.linalg.qr(x.reshape(2, 3, 2))[1][:, 1, 1],
    "spectra": lambda x: gd.abs(gd.fft.fft(x.reshape(4, 3))) ** 2,
    "table": lambda x: gd.interp(POINTS, GRID, x**2),
    "arrow": lambda x: gd.concat([x[1:] ** 2 * x[0], gd.var(x)[None]]),
    "steps": lambda x: F.fori_loop(0, 3, lambda i, u: stencil(u), x),
    "history": lambda x: F.scan(lambda u, _: (gd.sin(u[::-1]) * u, u), x, None, 4)[1],
    "controls": lambda x: F.scan(lambda s, u: (gd.sin(s) * u, s), x[:2], x[2:].reshape(5, 2))[1],
    "counted": counted,
    "nested": nested,
    "until": until,
    "mapped": lambda x: F.vmap(settled)(x.reshape(4, 3)),
    "checkpoint": lambda x: F.checkpoint(stencil)(x),
    "custom_jvp": lambda x: cube_root(x[1:] + x[:-1]),
    "custom_vjp": neighbours,
    "layer": lambda x: Cube.apply(x[1:] - 2 * x[:-1]),
    "gradient": F.grad(lambda x: gd.sum(gd.sin(x[1:] * x[:-1]))),
}
#: With the number of entries that some values make other than zero.
WIDER = {
    "where": (lambda x: gd.where(x[1:-1] > 1, x[2:] ** 2, x[:-2] ** 3), 20),
    "cond": (lambda x: F.cond(x[0] > x[1], lambda: x[1:] ** 2, lambda: x[:-1] ** 3), 22),
    "max": (lambda x: gd.max(x.reshape(4, 3), axis=1) ** 2, 12),
    "sort": (lambda x: gd.sort(x.reshape(4, 3), axis=1) ** 2, 36),
    "argmax": (lambda x: x[gd.argmax(x)] ** 2, 12),
    "guarded": (guarded, 13),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_jacobian_has_just_the_entries_that_are_not_zero(name):
    found, expected = gd.sparse.jacobian(EXACT[name])(X), differences(EXACT[name], X)
    assert type(found) is scipy.sparse.csr_array
    np.testing.assert_allclose(found.toarray(), expected, rtol=1e-7, atol=1e-9)
    np.testing.assert_array_equal(stored(found), expected != 0)


@pytest.mark.parametrize("name", WIDER)
def test_a_pattern_holds_for_all_values(name):
    f, entries = WIDER[name]
    jacobian = gd.sparse.jacobian(f)
    for x in (X, X[::-1], OTHER):
        found = jacobian(x)
        np.testing.assert_allclose(found.toarray(), differences(f, x, 1e-4), rtol=1e-7, atol=1e-9)
        np.testing.assert_array_equal(stored(found), stored(jacobian(X)))
    assert found.nnz == entries


@pytest.mark.parametrize("name", [*EXACT, *WIDER])
def test_hessians(name):
    f = EXACT.get(name) or WIDER[name][0]

    def total(x):
        return gd.sum(gd.sin(f(x)))

    found, expected = gd.sparse.hessian(total)(X), differences(F.grad(total), X, 1e-4)
    np.testing.assert_allclose(found.toarray(), expected, rtol=1e-6, atol=1e-8)
    assert not (found != found.T).nnz
    if name in EXACT and name not in ("triangles", "table", "controls"):
        np.testing.assert_array_equal(stored(found), abs(expected) > 1e-10)


@pytest.mark.parametrize("name", ["controls", "counted", "nested"])
def test_steps_and_colours_may_come_in_several_batches(name, monkeypatch):
    def total(x):
        return gd.sum(gd.sin(EXACT[name](x)))

    monkeypatch.setattr(_loops, "_BATCH_ENTRIES", 24)
    monkeypatch.setattr(_passes, "_BATCH_ENTRIES", 30)
    found = gd.sparse.hessian(total)(X).toarray()
    np.testing.assert_allclose(found, differences(F.grad(total), X, 1e-4), rtol=1e-6, atol=1e-8)


def test_a_dense_row_and_a_dense_column_cost_a_pass_each():
    x = RNG.uniform(1, 2, 50_000)
    size, arrow = len(x), gd.sparse.jacobian(EXACT["arrow"])
    blocks = [[x[1:, None] ** 2, scipy.sparse.diags_array(2 * x[1:] * x[0])]]
    expected = scipy.sparse.vstack([scipy.sparse.block_array(blocks), [2 * (x - x.mean()) / size]])
    assert abs(arrow(x) - expected).max() < 1e-13 and arrow(x).nnz == 3 * size - 2
    assert passes(arrow, x) == (2, 1)

    hessian = gd.sparse.hessian(lambda x: x[0] ** 2 * gd.sum(x[1:] ** 3))
    side = 6 * x[0] * x[None, 1:] ** 2
    corner, diagonal = [[2 * np.sum(x[1:] ** 3)]], scipy.sparse.diags_array(6 * x[0] ** 2 * x[1:])
    expected = scipy.sparse.block_array([[corner, side], [side.T, diagonal]])
    assert abs(hessian(x) - expected).max() < 1e-8 and passes(hessian, x) == (2, 0)


def test_long_rows_that_share_a_column_are_still_one_pass():
    x = RNG.normal(size=2001)
    jacobian = gd.sparse.jacobian(lambda x: x[0] * gd.sum(x[1:].reshape(20, 100), axis=1))
    blocks = x[0] * np.kron(np.eye(20), np.ones(100))
    expected = np.column_stack([x[1:].reshape(20, 100).sum(axis=1), blocks])
    np.testing.assert_allclose(jacobian(x).toarray(), expected, atol=1e-13)
    assert passes(jacobian, x) == (1, 1)


@pytest.mark.parametrize("seed", range(6))
def test_any_pattern_is_recovered(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(20, 80, 2)
    chances = 0.03 + sum(np.ix_(*[(rng.random(n) < 0.05) * rng.random(n) for n in shape]))
    a = scipy.sparse.csr_array((rng.random(shape) < chances) * rng.normal(size=shape))
    ours, x = gd.sparse.matrix(a), np.ones(shape[1])
    assert not (gd.sparse.jacobian(lambda x: ours @ x)(x) != a).nnz
    n = min(shape)
    hessian = gd.sparse.hessian(lambda x: x[:n] @ (ours @ gd.pad(x, (0, shape[1] - n)))[:n])
    assert abs(hessian(np.ones(n)) - a[:n, :n] - a[:n, :n].T).max() < 1e-15


def test_a_dense_matrix_is_refused_at_once():
    with pytest.raises(ValueError, match="not sparse: its pattern has at least 10,000,000,000"):
        gd.sparse.jacobian(lambda x: x - gd.mean(x))(np.ones(100_000))


def test_an_infinite_slope_spoils_no_other_entry():
    x = np.array([0.0, 1.0, 4.0, np.nan])
    found = gd.sparse.jacobian(lambda x: gd.sqrt(x) + 3 * gd.roll(x, 1))(x).toarray()
    np.testing.assert_array_equal(
        found, np.diag([np.inf, 0.5, 0.25, np.nan]) + 3 * np.eye(4)[[3, 0, 1, 2]]
    )
    rows = gd.sparse.jacobian(lambda x: gd.stack([gd.sqrt(gd.sum(x[:9])), gd.sum(x)]))
    expected = [[np.inf] * 9 + [0] * 3, [1] * 12]
    np.testing.assert_array_equal(rows(np.zeros(12)).toarray(), expected)


def test_the_matrix_follows_the_values_and_the_indices_that_the_function_reads():
    weights, own = gd.zeros(3), np.array([0, 1, 1])
    jacobian = gd.sparse.jacobian(lambda x, given, shift: weights * x[own] + shift * x[given])

    def check(given, shift):
        found = jacobian(X, np.array(given), shift)
        unit = np.eye(12)
        expected = weights.numpy()[:, None] * unit[own] + shift * unit[given]
        np.testing.assert_array_equal(found.toarray(), expected)
        assert found.nnz == 6
        # Nothing that is done to one result reaches the next.
        found.eliminate_zeros()

    check([5, 7, 4], 0.0)
    weights += 2
    check([5, 7, 4], 3.0)
    check([9, 2, -1], 3.0)
    own[0] = 3
    check([9, 2, -1], 3.0)
    with pytest.raises(IndexError, match="12 is out of range"):
        jacobian(X, np.array([0, 1, 12]), 1.0)


def test_nested_values_are_flattened_in_order():
    def f(scale, state, t):
        return {"v": scale * state["v"] * t, "q": state["q"] ** 2}

    state = {"q": np.float32([[1, 2]]), "v": np.float32([3])}
    found = gd.sparse.jacobian(f, (2, 1))(5, state, np.float32(7))
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found.toarray(), [[15, 0, 0, 35], [0, 2, 0, 0], [0, 0, 4, 0]])


def test_sizes_may_change():
    def rosenbrock(x):
        return gd.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    hessian = gd.sparse.hessian(rosenbrock)
    for size in (20, 30, 40, 50, 30, 2):
        x = RNG.normal(size=size)
        np.testing.assert_allclose(hessian(x).toarray(), scipy.optimize.rosen_hess(x), rtol=1e-13)
    assert passes(hessian, np.ones(40)) == (3, 0)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: gd.ones(2), X, np.zeros((2, 12))),
        (lambda x: gd.floor(x), X, np.zeros((12, 12))),
        (lambda x: x, X, np.eye(12)),
        (lambda x: x[:0], X, np.zeros((0, 12))),
        (gd.sum, X[:0], np.zeros((1, 0))),
        (lambda x: x**2, 3.0, [[6]]),
        (lambda x: 2j * x, X, 2j * np.eye(12)),
        (lambda x: F.scan(lambda c, _: (c**2, c), x, None, 0)[0], X, np.eye(12)),
    ],
)
def test_plain_cases(f, x, expected):
    np.testing.assert_array_equal(gd.sparse.jacobian(f)(x).toarray(), expected)


def test_a_rule_for_reverse_mode_alone():
    clipped = F.custom_vjp(lambda x: x[1:])
    clipped.defvjp(lambda x: (x[1:], None), lambda _, c: (gd.pad(gd.clip(c, -1, 0.5), (1, 0)),))
    jacobian = gd.sparse.jacobian(lambda x: clipped(3 * x))
    np.testing.assert_array_equal(jacobian(X).toarray(), 1.5 * np.eye(12)[1:])
    assert passes(jacobian, X) == (0, 1)


def test_solvers_keep_their_rules_in_reverse_passes():
    def ends(rates):
        y = gd.solvers.odeint(lambda t, y: rates[0] * y, np.ones(1), np.arange(2.0), rtol=1e-9)
        roots = gd.solvers.root(lambda r: r**2 - rates, np.ones(12))
        return gd.stack([y[-1, 0], gd.sum(roots[1:])])

    jacobian = gd.sparse.jacobian(ends)
    expected = scipy.linalg.block_diag(np.exp(X[:1]), 0.5 / np.sqrt(X[1:]))
    np.testing.assert_allclose(jacobian(X).toarray(), expected, rtol=1e-7)
    assert passes(jacobian, X) == (0, 1)


def test_errors():
    jacobian = gd.sparse.jacobian(gd.sin)
    with pytest.raises(TypeError, match="must be floating-point"):
        jacobian(np.arange(3))
    with pytest.raises(TypeError, match="must be real"):
        jacobian(1j * X)
    with pytest.raises(TypeError, match=r"sparse\.hessian: .* scalar"):
        gd.sparse.hessian(gd.sin)(X)
    with pytest.raises(TypeError, match="has none"):
        gd.sparse.jacobian(lambda x: F.callback(np.sin, x, x))(X)
    for transform in (gd.jit, F.vmap):
        with pytest.raises(TypeError, match="Call it outside"):
            transform(jacobian)(X)
    with gd.detect_anomaly():
        np.testing.assert_allclose(jacobian(X).diagonal(), np.cos(X))


def test_a_pattern_may_rest_on_a_function_of_a_constant_matrix():
    def f(x):
        root = gd.linalg.sqrtm([[5.0, 4.0], [4.0, 5.0]])[0]
        return (root * x)[gd.argsort(root)]

    found = gd.sparse.jacobian(f)(np.ones(2))
    assert found.nnz == 2
    np.testing.assert_allclose(found.toarray(), [[0, 1], [2, 0]], rtol=1e-6)
