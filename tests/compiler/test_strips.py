"""Tiles that go along a second axis in strips, and products of matrices that differ in each row."""

import numpy as np
import pytest
from beside_numpy import check

import gradatim as gd
from gradatim.compiler.codegen.kernels.batched_products import BatchedProduct
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.schedule import strips
from gradatim.compiler.target import host
from gradatim.ir import graph_of


def native(function, *args):
    return NativeProgram(graph_of(gd.jit(lambda *args: function(gd, *args)).program(*args)))


def layers(xp, x, w):
    """As for tangents, one matrix takes each row, and each of a stack of copies of it."""
    slopes = xp.cos(x[:, 0] @ w)[:, None]
    return slopes * ((slopes * (x @ w)) @ w)


def squares(xp, x, w):
    t = layers(xp, x, w)
    return xp.sum(t * t, axis=1) + xp.max(t, axis=(1, 3))[..., None] + t[:, 2]


def two_turns(xp, x, w):
    t = layers(xp, x, w)
    return xp.reshape((t - xp.mean(t, axis=1, keepdims=True)) @ w, (len(x), 6, -1))[:, :, ::3]


def over_rows(xp, x, w):
    t = layers(xp, x, w)
    return xp.einsum("bkif,bkig->fg", t, xp.tanh(t @ w)) / 99


def into_one_line(xp, x, w):
    t = xp.swapaxes(xp.sin(xp.sum(x, axis=2) @ w) @ w, 0, 1)
    if xp is np:
        return t.sum(axis=0, keepdims=True)
    return gd.index_add(gd.zeros_like(t[:1]), 0, [0] * 6, t)


@pytest.mark.parametrize("function", [squares, two_turns, over_rows, into_one_line])
def test_strips_give_what_whole_values_do(function, rng, monkeypatch):
    x, w = rng.uniform(-1, 1, (37, 6, 3, 5)), rng.uniform(-1, 1, (5, 5))
    whole = native(function, x, w)
    monkeypatch.setattr(strips, "_LARGE", host().l2_bytes // 4096)
    monkeypatch.setattr(strips, "_STRIP", host().l2_bytes // 4096)
    in_strips = native(function, x, w)
    assert "strip" not in str(whole) and "for each strip of" in str(in_strips)
    check(function, x, w)
    if function is not over_rows:
        np.testing.assert_array_equal(whole.bind({})(x, w), in_strips.bind({})(x, w))


def test_the_tangents_of_a_wave_function_are_never_whole():
    def energies(xp, x, w):
        def log_psi(x):
            h = xp.tanh(x @ w[:3])
            return xp.sum(xp.tanh(xp.tanh((h - xp.mean(h, axis=0)) @ w) @ w))

        return gd.func.vmap(gd.func.laplacian(log_psi))(x)

    program = native(energies, np.ones((32, 32, 3)), np.ones((64, 64)))
    scratch = [b.size for step in program.steps for call in step.body for b in call.buffers()]
    assert "on 32 rows" in " ".join(program.schedule.summary())
    assert max(scratch) < 96 * 32 * 64 * host().vector_bytes / 4


@pytest.mark.parametrize(("tokens", "dtype"), [(5, "f8"), (7, "f4")])
def test_attention_in_each_row_keeps_its_sums_in_registers(tokens, dtype, rng):
    def attention(xp, x, w):
        scores = xp.einsum("bihf,bjhf->bhij", xp.sin(x), x * w)
        return xp.einsum("bhij,bjhf->bihf", xp.tanh(scores), x)

    x, w = (rng.uniform(-1, 1, shape).astype(dtype) for shape in [(131, tokens, 2, 6), 6])
    check(attention, x, w)
    calls = [call for step in native(attention, x, w).steps for call in step.body]
    assert sum(isinstance(call.kernel, BatchedProduct) for call in calls) == 2
