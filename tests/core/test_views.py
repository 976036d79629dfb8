"""A view shows later writes to its base, and what NumPy copies is a copy."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd

X = np.arange(1.0, 7.0).reshape(2, 3)


def leapfrog(state, q, p):
    for _ in range(20):
        state[:, 1] -= 0.025 * q
        state[:, 0] += 0.05 * p
        state[:, 1] -= 0.025 * q


@pytest.mark.parametrize("views", ["inside", "arguments", "captured"])
def test_a_leapfrog_that_writes_to_the_state(mode, views):
    expected, state = np.array([[1.0, 0.0]]), gd.to_tensor([[1.0, 0.0]])
    leapfrog(expected, expected[:, 0], expected[:, 1])
    q, p = state[:, 0], state[:, 1]
    if views == "arguments":
        mode(leapfrog)(state, q, p)
    else:
        mode(lambda: leapfrog(state, *((q, p) if views == "captured" else state.T)))()
    assert_allclose(state, expected)
    assert_allclose([q.item(), p.item()], [np.cos(1), -np.sin(1)], atol=1e-3)


@pytest.mark.parametrize(
    "source",
    [
        "x.T.reshape(-1)",
        "x[:, :2].reshape(4)",
        "x[:, ::2].T.reshape(2, 1, 2)",
        "x[0, ::2].ravel()",
        "x[0, ::2].reshape(-1)",
        "x[1].ravel()",
        "x[0, 0]",
        "x[0, 0, ...]",
        "x[np.int64(1)]",
        "x[np.array(1)]",
        "x[[1]]",
        "x.flatten()",
        "x.real",
        "xp.unstack(x)[1]",
        "xp.unstack(x[0])[1]",
        "xp.broadcast_to(x, (2, 2, 3))",
        "xp.broadcast_to(x, (2, 2, 3)).reshape(2, 6)",
        "xp.broadcast_to(x, (2, 2, 3)).reshape(4, 3)",
        "xp.broadcast_arrays(x[0], x)[0]",
        "xp.diag(x, 1)",
        "xp.diag(x[0])",
        "xp.linalg.diagonal(x)",
        "xp.einsum('ij->ji', x)",
        "xp.einsum('ij->i', x)",
        "xp.meshgrid(x[0], x[1])[0]",
        "xp.full((2, 3), x)",
        "xp.roll(x, 0)",
        "xp.concat([x])",
        "xp.astype(x, 'float64', copy=False)",
    ],
)
def test_it_shows_a_later_write_if_it_does_in_numpy(mode, source):
    def taken_and_written(x, xp):
        taken = eval(source, {"x": x, "xp": xp, "np": np})
        x *= 10
        return taken

    expected = taken_and_written(X.copy(), np)
    assert_array_equal(mode(lambda x: taken_and_written(x, gd))(X), expected)


def test_two_entries_are_swapped(mode):
    def swap(x):
        x[0], x[1] = x[1], x[0]
        return x

    assert mode(swap)(np.arange(40.0))[:3].tolist() == [1, 0, 2]


def test_the_parts_of_a_complex_tensor():
    z = gd.to_tensor([1 + 2j, 3 + 4j])
    real, imag = z.real, z.imag[1:]
    z *= 1j
    imag += 1
    assert (real.tolist(), imag.tolist(), z.tolist()) == ([-2, -4], [4], [-2 + 1j, -4 + 4j])


@pytest.mark.parametrize("take", [gd.diagonal, lambda x: gd.broadcast_to(x, (2, 2, 3))[0]])
def test_a_read_only_view_refuses_a_write(mode, take):
    x, other = gd.to_tensor(X), gd.zeros(2)

    def write(view):
        view[0] = 5
        other[0] = 5

    with pytest.raises(ValueError, match=r"read-only.*copy\(\)"):
        mode(write)(take(x))
    assert_array_equal(x, X)
    assert not other.any()


def test_reshape_refuses_to_copy_if_told_not_to():
    with pytest.raises(ValueError, match="needs a copy"):
        gd.to_tensor(X).T.reshape(-1, copy=False)


def test_what_a_view_had_stays_whole_for_a_gradient(mode):
    def f(x):
        x = gd.variable(x)
        h = x * 1
        row = h[0]
        before = gd.sin(row)
        h[0] = h[1] ** 2
        return gd.grad((before + row).sum(), x)[0]

    points = np.linspace(0, 1, 80).reshape(40, 2)
    expected = np.zeros_like(points)
    expected[:2] = np.cos(points[0]), 2 * points[1]
    assert_allclose(mode(f)(points), expected)


def test_a_write_in_place_changes_nothing_else_that_has_the_array():
    u = gd.zeros((100, 2))
    u[0] = 1
    kept = [u.detach(), u.copy(), np.asarray(u, copy=False), np.asarray(u[1:], copy=False)]
    u[1] = 2
    assert [float(np.sum(array)) for array in kept] == [2, 2, 2, 0]


@pytest.mark.parametrize("optimizer", ["SGD", "LBFGS"])
def test_a_view_of_a_parameter_follows_training(mode, optimizer):
    w = gd.nn.Parameter([[1.0, 2.0], [3.0, 4.0]])
    row = w[1]
    assert row.tolist() == [3, 4]

    def loss():
        return ((w[1] - 5) ** 2).sum()

    if optimizer == "LBFGS":
        gd.optim.LBFGS([w]).run(loss)
    else:
        sgd = gd.optim.SGD([w], 0.25)
        step = mode(lambda: (sgd.zero_grad(), loss().backward(), sgd.step()))
        for _ in range(40):
            step()
    assert_allclose(row.numpy(), [5, 5], 1e-6)
    assert_allclose(gd.grad((row**2).sum(), w)[0], [[0, 0], [10, 10]], 1e-6)


def test_a_view_that_is_made_a_leaf_stays_one_and_stays_a_view(mode):
    points = gd.to_tensor(X)
    x = points[:, 0].requires_grad_()
    first = x[:1]

    def f():
        points[...] = points * 2
        return (x**2).sum() + first.sum()

    assert gd.grad(mode(f)(), x)[0].tolist() == [5, 16]
    with pytest.raises(RuntimeError, match="no_grad"):
        first[0] = 0
    with gd.no_grad():
        first[0] = 0
    assert x.is_leaf and points[0, 0].item() == 0


def test_a_view_taken_without_history_gets_one_only_when_it_is_written_to(mode):
    w = gd.variable(X)
    h = w * 1
    with gd.no_grad():
        top, bottom = h
    mode(lambda view: view.__imul__(3))(top)
    assert top.requires_grad and not bottom.requires_grad
    assert gd.grad(h.sum(), w)[0].tolist() == [[3] * 3, [1] * 3]


def test_a_stale_view_is_a_tensor_like_any_other():
    x = gd.to_tensor(X)
    double = gd.jit(lambda x: 2 * x)
    for use in (copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v)), lambda v: double(v) / 2):
        row = x[0]
        x += 1
        found = use(row)
        assert type(found) is gd.Tensor and found.tolist() == x[0].tolist()


def test_one_trace_serves_rows_that_do_not_overlap():
    traces = []

    @gd.jit(strict=True)
    def advance(new, old):
        traces.append(None)
        new[...] = 2 * old

    u = gd.ones((12, 2))
    for i in range(1, 12):
        advance(u[i], u[i - 1])
    assert u[:, 0].tolist() == [2**i for i in range(12)] and len(traces) == 1


def test_each_call_is_right_as_its_arguments_overlap_or_not():
    def f(a, b):
        a += 1
        return a + b

    compiled, tensor, array = gd.jit(f, "numpy", strict=True), gd.arange(6.0), np.arange(6.0)
    for i, j in [(0, 3), (0, 1), (1, 0), (3, 0), (0, 1), (2, 2)]:
        found = compiled(tensor[i : i + 3], tensor[j : j + 3])
        assert_array_equal(found, f(array[i : i + 3], array[j : j + 3]))
        assert_array_equal(tensor, array)
    assert_array_equal(compiled(gd.zeros(3), gd.zeros(3)), [1, 1, 1])


def test_whether_a_reshape_of_an_argument_is_a_copy_is_as_outside():
    def clear(x):
        x.reshape(-1)[0] = 0

    compiled = gd.jit(clear, "numpy", strict=True)
    for take in (lambda x: x[:2], lambda x: x[::2], lambda x: x[1:]):
        tensor, array = gd.ones((3, 3)), np.ones((3, 3))
        compiled(take(tensor))
        clear(take(array))
        assert_array_equal(tensor, array)


def test_a_returned_view_at_a_traced_index():
    x = gd.to_tensor(X)
    row = gd.jit(lambda x, scores: x[gd.argmax(scores)])(x, np.array([0.0, 1.0]))
    x += 1
    row[0] = 0
    assert row.tolist() == x[1].tolist() == [0, 6, 7]


def test_a_static_program_that_reaches_a_view_and_writes_to_its_base():
    state = gd.to_tensor(X)
    row = state[0]
    with gd.static.program_guard(program := gd.static.Program()):
        x = gd.static.data("x", [None, 3]) * 1
        before, column = row * 1, x.T[0]
        state += x.sum()
        x *= 2
    for run, runs in enumerate([program, program.clone()]):
        found = gd.static.Executor().run(runs, {"x": np.ones((2, 3))}, [before, row, column])
        assert_array_equal(found[:2], [X[0] + 6 * run, X[0] + 6 * run + 6])
        assert found[2].tolist() == [2, 2] and row.tolist() == found[1].tolist()


def test_functional_call_reaches_views_of_the_parameters(mode):
    class Tied(gd.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = gd.nn.Parameter(X)
            self.row = self.w[0]

        def forward(self):
            return (self.row**2).sum(), self.w[1]

    net = Tied()

    def call(w):
        return gd.func.functional_call(net, {"w": w})

    gradient, row = mode(gd.func.grad(call, has_aux=True))(2 * X)
    assert_array_equal(gradient, [4 * X[0], 0 * X[1]])
    assert_array_equal(row, 2 * X[1])
    assert_array_equal(net.row.numpy(), X[0])


TURNS = [
    "u.T",
    "u[1:]",
    "u.T[::-1]",
    "u[None].T[1:, ::-1, 0]",
    "u.reshape(-1)[::-1].reshape(u.shape)",
    "u.reshape(-1)[6:].reshape(-1, 6)[:, ::-1][:, ::-1]",
]


@pytest.mark.parametrize("turn", TURNS)
def test_a_view_of_many_views_is_found_in_a_few_steps(turn):
    def loop(base):
        u = base
        for step in range(24):
            u[0, 1] += step
            u = eval(turn, {"u": u})
        return u

    array = np.arange(900.0).reshape(30, 30)
    tensor = gd.to_tensor(array)
    found, expected = loop(tensor), loop(array)
    assert_array_equal(tensor, array)
    assert_array_equal(found, expected)
    assert len(found._view.path) <= 6


def allocated(work):
    """Return the bytes that `work` leaves allocated while its result is held, and its peak."""
    tracemalloc.start()
    try:
        _held = work()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "u[0, :5].copy()",
        "u[0, 0]",
        "u[0, :5].detach()",
        "u[0, :5].flatten()",
        "u[0, :5].astype(float)",
        "gd.to_tensor(u[0, :5])",
        "+u[0, :5]",
        "gd.concat([u[0, :5]])",
    ],
)
def test_a_copy_does_not_keep_what_it_was_taken_from(source):
    def work():
        return eval(source, {"gd": gd, "u": gd.to_tensor(np.ones((1000, 1000)))})

    work()
    assert allocated(work)[0] < 100_000


@pytest.mark.parametrize("through", ["u", "u.T.T", "u[::-1]"])
def test_a_recurrence_over_rows_keeps_a_few_copies_and_has_its_derivatives(through):
    rows, start = 100, np.linspace(0.1, 1, 1000)
    x = gd.variable(start)

    def work():
        scope = {"u": gd.zeros((rows, start.size))}
        eval(through, scope)[0] = x
        for i in range(1, rows):
            eval(through, scope)[i] = gd.sin(eval(through, scope)[i - 1])
        (first,) = gd.grad(eval(through, scope)[-1].sum(), x, create_graph=True)
        found.extend([first, gd.grad(first.sum(), x)[0]])

    found = []
    assert allocated(work)[1] < 25 * rows * start.nbytes
    u, first, second = start, 1, 0
    for _ in range(1, rows):
        u, first, second = np.sin(u), np.cos(u) * first, np.cos(u) * second - np.sin(u) * first**2
    assert_allclose([gradient.numpy() for gradient in found], [first, second])


@pytest.mark.parametrize("inner", [np.array([1, 2, 2]), np.array([False, True, True, False])])
def test_an_index_array_within_one_row(inner):
    def loop(u, xp):
        for i in range(1, 20):
            u[i, inner] = xp.sin(u[i - 1, inner]) + u[i, 0]
        return (u * u).sum()

    start, direction = np.random.default_rng(0).normal(size=(2, 20, 4))
    x = gd.variable(start)
    expected = loop(start + 1e-30j * direction, np).imag / 1e-30
    assert_allclose((gd.grad(loop(x * 1, gd), x)[0] * direction).sum(), expected)


def test_an_entry_overwritten_in_place_gives_no_nan():
    x = gd.variable(np.r_[-1.0, np.full(99, 4.0)])
    root = gd.sqrt(x)
    kept = root[1]
    root[0] = 0.0
    assert_allclose(gd.grad(root.sum() + kept, x)[0], np.r_[0, 0.5, np.full(98, 0.25)])
