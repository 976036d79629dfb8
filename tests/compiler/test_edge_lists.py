"""Training on forces in native code, against eager mode, which rewrites and schedules nothing."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.backends.native import native_program
from gradatim.compiler.codegen.kernels.row_major import PanelProduct, RowLoop
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.run import machine
from gradatim.compiler.schedule import edge_passes
from gradatim.compiler.schedule.tree import Tiles
from gradatim.compiler.target import Target, host
from gradatim.ir import graph_of, toposort
from gradatim.primitives import contract


def halves(x):
    return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]


def vectors(h, i, j, f, d, w):
    a, b = halves((h @ gd.concat([w, w.T], axis=1))[j] * (f @ gd.concat([w, -w], axis=1)))
    v = gd.segment_sum(d[:, :, None] * b[:, None], i, len(h)) @ w
    return a + gd.sum(v[j] * v[i], axis=1) / 9


def heads(h, i, j, f, d, w):
    scores = gd.sum((h[i] * h[j] * f)[:, 1:].reshape(len(i), 2, -1), axis=2)
    weights = gd.exp(scores - gd.segment_max(scores, i, len(h))[i])
    return f * weights[:, :1] + h[:, ::-1][j] * weights[:, 1:]


# From the atoms' features, the edges' two ends, their filters and directions, and a square matrix.
MESSAGES = {
    "filters": lambda h, i, j, f, d, w: (h @ w)[j] * f,
    "vectors": vectors,
    "heads": heads,
    "layer on both ends": lambda h, i, j, f, d, w: gd.tanh(
        gd.concat([h[i], d, f, h[j]], axis=1) @ gd.concat([w, w[:3], w.T, w])
    ),
    "vectors last": lambda h, i, j, f, d, w: gd.sum(
        gd.sin(h[j][:, :, None] * f[:, :, None] * d[:, None]), axis=2
    ),
    "products in a row": lambda h, i, j, f, d, w: gd.einsum(
        "ekf,ek->ef", gd.stack([h[i], f, h[j]], axis=1), d * gd.einsum("ef,ef->e", f, h[j])[:, None]
    ),
    "narrow gate": lambda h, i, j, f, d, w: (
        gd.where(f > 0, h[j], 0.1) * gd.tanh(f @ w[:, :1]) + gd.max(f, axis=1, keepdims=True)
    ),
    "reshaped table": lambda h, i, j, f, d, w: (
        f * gd.sum(gd.concat([h, h * h, h], axis=1)[:, h.shape[1] :][j].reshape(len(j), 2, -1), 1)
    ),
}


def training_step(message, layers=2):
    def energy(x, weights, i, j):
        h, first, second, w = weights
        offsets = x[j] - x[i]
        r = gd.sqrt(gd.sum(offsets**2, axis=1, keepdims=True))
        filters = gd.tanh(gd.exp(-((r - gd.arange(5, dtype=x.dtype)) ** 2)) @ first) @ second
        h = h[gd.arange(x.shape[0]) % 3]
        for _ in range(layers):
            messages = message(h, i, j, filters * gd.cos(r), offsets / r, w)
            h = gd.tanh(h + gd.segment_sum(messages, i, x.shape[0]) / 8)
        return gd.sum(h * h)

    def loss(weights, x, i, j):
        value, slope = gd.func.value_and_grad(energy)(x, weights, i, j)
        return value / x.shape[0] + gd.mean(slope**2)

    return gd.func.grad(loss)


def batch(rng, width, atoms=37, edges=301, dtype="f8"):
    shapes = (3, width), (5, width), (width, width), (width, width)
    weights = [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(dtype) for shape in shapes]
    # The last atom has no edge, and the edges are in no order.
    i = rng.integers(0, atoms - 1, edges)
    j = (i + rng.integers(1, atoms - 1, edges)) % (atoms - 1)
    return gd.tree.map(gd.to_tensor, (weights, rng.normal(size=(atoms, 3)).astype(dtype), i, j))


def assert_close(got, want):
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=500 * np.finfo(b.dtype).eps * abs(b).max())


@pytest.mark.parametrize("name", MESSAGES)
def test_gradients_of_a_loss_on_forces(name, rng):
    step, args = training_step(MESSAGES[name], layers=1), batch(rng, 35)
    assert_close(gd.jit(step, strict=True)(*args), step(*args))


@pytest.mark.parametrize(("features", "width"), [(None, 80), ("+avx,+avx2,+fma", 33), ("", 20)])
def test_single_precision_on_each_width_of_vectors(features, width, rng):
    target = host() if features is None else Target(host().triple, "x86-64", features)
    if features is not None and not (host().has("avx2") and host().has("fma")):
        pytest.skip("This processor can't run that code.")
    step, args = training_step(MESSAGES["filters"]), batch(rng, width, dtype="f4")
    program = NativeProgram(graph_of(gd.jit(step).program(*args)), target)
    assert {RowLoop, PanelProduct} <= {type(c.kernel) for s in program.steps for c in s.calls()}
    # A program takes its inputs in the order of their first use.
    weights, x, i, j = args
    assert_close(program.bind({})(*map(np.asarray, [*weights, x, j, i])), step(*args))


def test_other_sizes_and_threads_compile_nothing_and_change_no_bit(rng, monkeypatch):
    step, usual = training_step(MESSAGES["filters"]), gd.get_num_threads()
    compiled = gd.jit(step)
    for atoms, edges in [(337, 6011), (351, 6500)]:
        compiled(*batch(rng, 32, atoms, edges))
    monkeypatch.setattr(machine, "modules_for", lambda *_: pytest.fail("It generated code."))
    monkeypatch.setattr(NativeProgram, "__init__", lambda *_: pytest.fail("It was scheduled."))
    try:
        for atoms, edges in [(321, 6401), (250, 4999), (401, 8011)]:
            args = batch(rng, 32, atoms, edges)
            gd.set_num_threads(1)
            alone = compiled(*args)
            gd.set_num_threads(3)
            for a, b in zip(alone, compiled(*args), strict=True):
                np.testing.assert_array_equal(a, b)
    finally:
        gd.set_num_threads(usual)
    assert_close(alone, gd.jit(step, backend="numpy")(*args))


def test_a_large_system_keeps_no_hidden_layer_of_the_filters(rng, monkeypatch):
    monkeypatch.setattr(edge_passes, "_MOST_BYTES", 10_000)
    graph = graph_of(gd.jit(training_step(MESSAGES["filters"])).program(*batch(rng, 64)))
    (program,) = native_program(graph).programs
    loops = [x for x in program.schedule.body if isinstance(x, Tiles)]
    kept = {node for x in loops for node in x.materialised | x.spilled if node.shape == (301, 64)}
    # The filters, and their slopes.
    assert len(kept) == 2


def test_a_layer_on_gathered_rows_runs_on_their_table(rng):
    def layer(h, w, i, j):
        return gd.concat([h[i], h[j]], axis=1) @ w

    h, w, (i, j) = (
        rng.normal(size=(20, 16)),
        rng.normal(size=(32, 24)),
        rng.integers(0, 20, (2, 99)),
    )
    nodes = toposort(graph_of(gd.jit(layer).program(h, w, i, j)).outputs)
    assert {node.shape for node in nodes if node.op is contract} == {(20, 24)}
    assert_close([gd.jit(layer)(h, w, i, j)], [np.hstack([h[i], h[j]]) @ w])


def test_an_edge_that_a_mask_leaves_out_may_have_no_length(rng):
    def energy(x, w, i, j):
        squares = gd.sum((x[j] - x[i]) ** 2, axis=1, keepdims=True)
        filters = gd.tanh(gd.sqrt(squares) * w[0]) @ w
        return gd.sum(gd.sin(gd.segment_sum(gd.where(squares > 0, filters, 0), i, len(x))))

    def step(w, *args):
        return gd.func.grad(lambda w: gd.sum(gd.func.grad(energy)(args[0], w, *args[1:]) ** 2))(w)

    w, x, (i, j) = rng.normal(size=(16, 16)), rng.normal(size=(9, 3)), rng.integers(0, 9, (2, 70))
    assert (i == j).any()
    assert_close([gd.jit(step)(w, x, i, j)], [step(w, x, i[i != j], j[i != j])])


def test_distances_may_have_less_precision_than_their_network(rng):
    force = gd.func.grad(lambda x, w: gd.sum(gd.sin(gd.sum(gd.tanh(x * w[0]) @ w, axis=0))))
    x, w = rng.normal(size=(9, 1)).astype("f4"), rng.normal(size=(4, 4))
    assert_close([gd.jit(force)(x, w)], [force(x, w)])
