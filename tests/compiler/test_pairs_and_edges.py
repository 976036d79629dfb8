"""Force fields and ensembles in native code, against the same function run by NumPy itself."""

import numpy as np
import pytest
from beside_numpy import check

import gradatim as gd
from gradatim.compiler.codegen.kernels.matmul import Product, RowProduct, WideRowProduct
from gradatim.compiler.codegen.kernels.row_major import RowLoop
from gradatim.compiler.codegen.kernels.transfer import KeyedRows, Spill
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.schedule import spills
from gradatim.compiler.target import host
from gradatim.ir import graph_of


def kernels_of(function, *args):
    graph = graph_of(gd.jit(lambda *args: function(gd, *args)).program(*args))
    return {type(call.kernel) for step in NativeProgram(graph).steps for call in step.calls()}


def added_up(xp, rows, targets, size):
    if xp is gd:
        return gd.index_add(gd.zeros((size, *rows.shape[1:]), rows.dtype), 0, targets, rows)
    total = np.zeros((size, *rows.shape[1:]), rows.dtype)
    np.add.at(total, targets, rows)
    return total


def messages(xp, x, w):
    """Three rounds over the edges. Some indices count from the end."""
    senders, receivers = np.random.default_rng(0).integers(-len(x), len(x), (2, 11 * len(x) + 2))
    filters = xp.tanh((x[senders] - x[receivers]) @ w)
    state = added_up(xp, filters, receivers, len(x))
    for _ in range(3):
        state = xp.sin(added_up(xp, filters * state[senders], receivers, len(x)) / 11)
    return state


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("width", [1, 3, 4, 7, 16, 37])
def test_messages_along_edges(width, dtype, rng):
    x, w = (rng.uniform(-1, 1, shape).astype(dtype) for shape in [(53, 3), (3, width)])
    check(messages, x, w)
    fills_the_lanes = 4 * width >= host().vector_bytes
    assert ({RowLoop} if fills_the_lanes else {KeyedRows, Spill}) <= kernels_of(messages, x, w)


def test_lanes_past_the_last_edge_add_nothing(rng):
    def infinite_at_zero(xp, x, w):
        return added_up(xp, xp.log(x * x) @ w, np.arange(len(x)) % 5, 5)

    check(infinite_at_zero, rng.uniform(1, 2, (131, 3)), rng.uniform(0, 1, (3, 21)))


def test_sums_over_edges_do_not_depend_on_the_threads(rng):
    x, w = rng.uniform(-1, 1, (900, 3)), rng.uniform(-1, 1, (3, 32))
    compiled, usual, results = gd.jit(lambda x, w: messages(gd, x, w)), gd.get_num_threads(), []
    try:
        for threads in (1, 3):
            gd.set_num_threads(threads)
            results.append(compiled(x, w).numpy())
    finally:
        gd.set_num_threads(usual)
    np.testing.assert_array_equal(*results)


def filters(xp, x, w):
    return xp.tanh((x[..., None, :] - x[..., None, :, :]) @ w)


ON_PAIRS = {
    "sums": lambda xp, f, h: xp.sum(f * h[..., None, :, :], axis=-2) + xp.sum(f * f, axis=-3),
    "einsum": lambda xp, f, h: xp.einsum("...ijf,...jf->...if", f, h),
    "outer": lambda xp, f, h: xp.einsum("...ijf,...ijd->...jfd", f, f[..., :2]),
    "scores": lambda xp, f, h: xp.einsum("...if,...jf->...ij", h, h) * xp.max(f, axis=-1),
    "joined": lambda xp, f, h: xp.concat([f[..., ::-2], xp.swapaxes(f, -2, -3)], axis=-1),
    "windows": lambda xp, f, h: xp.sum(f[..., 1:, :] * f[..., :0:-1, :], axis=(-1, -2)),
}


@pytest.mark.parametrize("name", ON_PAIRS)
@pytest.mark.parametrize("shape", [(9, 3), (3, 7, 3)])
def test_layers_on_pairs(name, shape, rng):
    def function(xp, x, w):
        return ON_PAIRS[name](xp, filters(xp, x, w), xp.mean(filters(xp, x, w), axis=-2))

    x, w = rng.uniform(-1, 1, shape), rng.uniform(-1, 1, (3, 5))
    check(function, x, w)
    assert KeyedRows in kernels_of(function, x, w)


@pytest.mark.parametrize("name", ON_PAIRS)
def test_the_pairs_of_one_large_system_go_in_tiles_of_particles(name, rng):
    def function(xp, x, w):
        x = xp.sin(x)
        return ON_PAIRS[name](xp, filters(xp, x, w), xp.mean(filters(xp, x, w), axis=-2))

    x, w = rng.uniform(-1, 1, (67, 3)), rng.uniform(-1, 1, (3, 5))
    check(function, x, w)
    assert "on 67 rows" in gd.jit(lambda x, w: function(gd, x, w)).explain(x, w)


def test_a_few_large_molecules_fill_tiles_of_one_vector(rng):
    def function(xp, x, w):
        pairs = xp.sin(filters(xp, x, w) @ w.T @ w)
        return xp.sum(pairs * xp.mean(pairs, axis=1, keepdims=True), axis=2)

    x, w = rng.uniform(-1, 1, (19, 24, 3)), rng.uniform(-0.3, 0.3, (3, 40))
    check(function, x, w)
    report = gd.jit(lambda x, w: function(gd, x, w)).explain(x, w)
    assert f"on 19 rows, in tiles of {host().vector_bytes // 8}" in report


@pytest.mark.parametrize(("width", "sums"), [(5, RowProduct), (99, WideRowProduct)])
def test_an_ensemble_uses_the_kernels_for_products(width, sums, rng):
    def function(xp, x, w):
        hidden = xp.tanh(x @ w)
        return hidden.mT @ xp.sin(hidden @ w)

    x, w = rng.uniform(-1, 1, (701, width)), rng.uniform(-0.2, 0.2, (3, width, width))
    check(function, x, w)
    assert {Product, sums} <= kernels_of(function, x, w)


@pytest.mark.parametrize("axes", ["iok", "kio", "oki"])
def test_weights_in_any_order_of_axes_use_the_kernels_for_products(axes, rng):
    def function(xp, x, w):
        basis = xp.sin(x[:, :, None] * np.arange(4.0))
        return xp.einsum(f"bik,bo->{axes}", basis, xp.einsum(f"bik,{axes}->bo", basis, w)) / 99

    x = rng.uniform(-1, 1, (301, 5))
    w = rng.uniform(-1, 1, [{"i": 5, "o": 7, "k": 4}[axis] for axis in axes])
    check(function, x, w)
    assert {Product, RowProduct} <= kernels_of(function, x, w)


def test_a_second_pass_reads_wide_layers_back_unless_they_are_too_many(rng, monkeypatch):
    def scaled(xp, x, w):
        hidden = xp.tanh(x @ w)
        return xp.sin(hidden * xp.mean(hidden)) @ w

    x, w = rng.uniform(-1, 1, (203, 70)), rng.uniform(-0.1, 0.1, (70, 70))
    check(scaled, x, w)
    assert Spill in kernels_of(scaled, x, w)
    monkeypatch.setattr(spills, "_MOST_BYTES", 1000)
    assert Spill not in kernels_of(scaled, x, w)
