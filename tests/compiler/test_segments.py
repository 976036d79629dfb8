"""What a native part repeats, where work on NumPy cuts a program in two."""

import re
import tracemalloc

import numpy as np
import pytest

import gradatim as gd
from gradatim import primitives as p
from gradatim.backends.native import native_program
from gradatim.compiler.schedule.segments import cut_in_segments
from gradatim.ir import Graph, array_type, graph_of, placeholder, toposort


def is_stored(rows, width, ending):
    """Whether a layer's values are handed to the part that reads them after a host turn."""
    x, weights = (placeholder(array_type((n, width), np.dtype(float))) for n in (rows, width))
    layer = p.tanh(p.contract(x, weights, left=(0, -1), right=(-1, 1)))
    on_host = p.exp(p.reduce_sum(layer, axes=(0, 1)))
    repeated = p.broadcast(on_host, shape=layer.shape)
    result = p.mul(p.sin(p.cos(repeated)), p.convert(ending(layer, repeated), dtype=x.dtype))
    graph = Graph((x, weights), (result,))
    parts = cut_in_segments(graph, toposort(graph.outputs), {on_host}, recompute=True)
    return layer in parts[-1].reads


def test_a_narrow_layer_on_many_rows_is_computed_again():
    assert not is_stored(10_000, 16, p.add)


@pytest.mark.parametrize(("rows", "width"), [(10_000, 1024), (10, 16)])
def test_a_wide_layer_or_a_few_rows_are_stored(rows, width):
    assert is_stored(rows, width, p.add)


def test_a_value_that_is_compared_with_a_result_of_the_host_is_stored():
    assert is_stored(10_000, 16, p.equal)


def test_a_step_that_eigenvalues_cut_in_two_has_the_eager_gradients(rng):
    net, points = gd.nn.MLP([3, 32, 32, 9]), rng.normal(size=(1500, 3))

    def step(points):
        out = net(gd.to_tensor(points))
        matrices = (out / gd.max(out)).reshape(-1, 3, 3)
        loss = gd.mean(gd.linalg.eigvalsh(matrices + matrices.mT) ** 3)
        return loss, *gd.grad(loss, net.parameters())

    for actual, expected in zip(gd.jit(step)(points), step(points), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-9, atol=1e-13)


def test_the_schedule_prints_its_tiles_and_its_host_calls():
    def function(x, w):
        return gd.linalg.eigvalsh(gd.tanh(x @ w).T @ gd.sin(x @ w)) * 2

    graph = graph_of(gd.jit(function).program(np.ones((1000, 2)), np.ones((2, 16))))
    text = str(native_program(graph))
    order = ["in 1000 rows", "    v0 = contract of in0, in1", "tanh", "add up", "host call", "mul"]
    assert re.search(".*".join(order), text, re.DOTALL)


def test_a_value_is_freed_after_the_last_segment_that_reads_it():
    @gd.jit
    def halved(u):
        for _ in range(30):
            u = gd.fft.irfft(gd.fft.rfft(u)) / 2
        return u

    u = np.ones(2**15)
    np.testing.assert_allclose(halved(u).numpy(), 2.0**-30, rtol=1e-12)
    tracemalloc.start()
    try:
        halved(u)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * u.nbytes
