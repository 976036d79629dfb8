"""`jacrev` of residuals, against central differences and counted in work."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim.func.recording import Recording
from gradatim.func.rowwise import Rowwise


@gd.func.custom_jvp
def softened(x):
    return gd.sin(x)


softened.defjvp(lambda primals, tangents: (softened(*primals), gd.cos(primals[0]) * tangents[0]))


def net(w, x):
    return gd.tanh(x @ w[0] + w[1]) @ w[2]


def heat(w, points):
    x = gd.variable(points)
    u = net(w, x)[:, 0]
    (du,) = gd.grad(u, x, create_graph=True)
    return du[:, 1] + u * du[:, 0] - gd.grad(du[:, 0], x, create_graph=True)[0][:, 0]


def padded(w, x):
    result = gd.zeros(2 * len(x))
    result[1::2] = net(w, x)[:, 0]
    return gd.exp(result)


def on_a_grid(w, x):
    side = int(len(x) ** 0.5)
    u = net(w, x[: side * side]).reshape(side, side, 2)[..., 0]
    return u[1:, 1:] * u[:-1, 1:] - u[1:, :-1]


#: Each row of these needs a few rows of the points.
LOCAL = {
    "nested": heat,
    "columns": net,
    "flattened": lambda w, x: 2 * net(w, x).reshape(-1),
    "rows last": lambda w, x: 2 * net(w, x).T.reshape(-1),
    "joined": lambda w, x: gd.concat([heat(w, x[5:]), net(w, x[:5])[:, 1], w[1]]),
    "joined and scaled": lambda w, x: gd.concat([heat(w, x[5:]), net(w, x[:5])[:, 1]]) ** 2,
    "differences": lambda w, x: gd.diff(net(w, x)[::-1, 0], n=2),
    "looked up": lambda w, x: net(w, x)[np.arange(len(x)) ** 2 % len(x)] * net(w, x),
    "padded": padded,
    "centred": lambda w, x: (u := net(w, x)) / gd.std(u, axis=0) - gd.max(u),
    "pooled": lambda w, x: gd.max(net(w, x).reshape(-1, 4, 2), axis=(1, 2)),
    "grid": on_a_grid,
    "custom rule": lambda w, x: softened(net(w, x)),
    "solved": lambda w, x: gd.linalg.solve(9 * gd.eye(2) + net(w, x)[:, None], x[..., None]),
    "branches": lambda w, x: gd.where(x > 0, gd.sqrt(x * gd.exp(net(w, x))), net(w, x)),
    "complex inside": lambda w, x: abs(1 + gd.exp(1j * net(w, x))),
    "pairs": lambda w, x: net(w, x) @ net(w, x[:20] ** 2).T,
}
MIXING = {
    "running sum": lambda w, x: gd.cumsum(net(w, x), axis=0),
    "transformed": lambda w, x: gd.fft.fft(net(w, x)[:, 0]).real,
    "constant": lambda w, x: 1 * x,
}


def given(rows):
    rng = np.random.default_rng(0)
    weights = [gd.to_tensor(rng.normal(size=shape)) for shape in [(2, 7), (7,), (7, 2), (3,)]]
    return weights, gd.to_tensor(rng.normal(size=(rows, 2)))


def rowwise(f, w, x):
    return Rowwise.of(Recording("test", lambda w: f(w, x), w))


def differences(f, w, x):
    flat, unravel = gd.tree.ravel(w)
    steps = 1e-6 * np.eye(flat.size)
    slopes = [(f(unravel(flat + h), x) - f(unravel(flat - h), x)).numpy() / 2e-6 for h in steps]
    return np.reshape(slopes, (flat.size, -1)).T


def as_matrix(blocks, w):
    return np.hstack([b.numpy().reshape(-1, x.size) for b, x in zip(blocks, w, strict=True)])


@pytest.mark.parametrize("name", LOCAL | MIXING)
def test_the_rows_are_right_whole_and_in_chunks(name):
    f, (w, x) = (LOCAL | MIXING)[name], given(40)
    expected = differences(f, w, x)
    for chunk_size in (None, 29):
        found = as_matrix(rowwise(f, w, x).blocks(0, chunk_size), w)
        assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", LOCAL)
def test_the_work_for_a_row_does_not_grow_with_the_rows(name):
    few, many = (rowwise(LOCAL[name], *given(rows)) for rows in (400, 4000))
    work = [max(cost.work for cost in found.jacobians[0].row_costs) for found in (few, many)]
    assert many.pays and work[1] <= 1.1 * work[0]


def test_jacrev_takes_that_way_in_every_mode():
    w, x = given(40)
    expected = differences(heat, w, x)
    assert_allclose(as_matrix(gd.jit(gd.func.jacrev(heat))(w, x), w), expected, atol=1e-7)
    mapped = gd.func.vmap(gd.func.jacrev(heat), (None, 0))(w, gd.stack([2 * x, x]))
    assert_allclose(as_matrix([block[1] for block in mapped], w), expected, atol=1e-7)
    # With a pass over all rows for each, this would hold a hundred gigabytes.
    assert gd.func.jacrev(net)(*given(30_000))[1].shape == (30_000, 2, 7)


def test_the_rows_have_derivatives_in_turn():
    def trace_of_kernel(w, x):
        return sum(gd.sum(block**2) for block in gd.func.jacrev(LOCAL["custom rule"])(w, x))

    w, x = given(40)
    found = as_matrix(gd.func.grad(trace_of_kernel)(w, x), w)
    assert_allclose(found, differences(trace_of_kernel, w, x), rtol=1e-6, atol=1e-6)


def test_a_cut_is_respected():
    w, x = given(40)
    scaled = gd.func.jacrev(lambda w: net(w, x) * net(w, x).detach())(w)
    expected = differences(net, w, x) * net(w, x).numpy().reshape(-1, 1)
    assert_allclose(as_matrix(scaled, w), expected, atol=1e-7)
