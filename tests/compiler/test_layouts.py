"""Dense work in row-major tiles, against the NumPy backend."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.backends.native import native_program
from gradatim.compiler.schedule import layouts
from gradatim.compiler.schedule.tree import Tiles
from gradatim.ir import graph_of
from gradatim.nn import functional


def laplacian(x, w):
    x = gd.variable(x[:, :2])
    u = gd.tanh(gd.tanh(x @ w[:2]) @ w) @ w[:, 0]
    return gd.var(gd.calculus.laplacian(u, x))


def gates(x, w):
    z = x @ gd.concat([w, w.T], axis=1)
    return gd.var(gd.sum(gd.concat([gd.sin(z[:, :32]) * z[:, 32:], x], axis=1) ** 2, axis=1))


LOSSES = {
    "softmax": lambda x, w: gd.var(gd.sum(functional.softmax(x, -1) * w[0], axis=1)),
    "centred layer": lambda x, w: gd.sum(gd.cos(x @ w - gd.mean(x @ w, axis=0))),
    "gates": gates,
    "variance of a Laplacian": laplacian,
}


@pytest.mark.parametrize("dtype, rtol", [("float64", 1e-11), ("float32", 1e-3)])
@pytest.mark.parametrize("name", LOSSES)
def test_layers_whose_width_fills_the_vectors(name, dtype, rtol, rng, monkeypatch):
    # Whether it pays depends on the processor.
    monkeypatch.setattr(layouts, "_wasted", lambda *args: -(10**6))
    step = gd.func.value_and_grad(LOSSES[name], (0, 1))
    native, plain = gd.jit(step), gd.jit(step, backend="numpy")
    w = (rng.normal(size=(32, 32)) / 6).astype(dtype)
    for rows in (301, 3, 1000, 77):
        x = rng.normal(size=(rows, 32)).astype(dtype)
        results = [gd.tree.leaves(f(x, w)) for f in (native, plain)]
        for found, expected in zip(*results, strict=True):
            error = np.linalg.norm(found.numpy() - expected.numpy())
            assert error <= rtol * np.linalg.norm(expected.numpy())
    (program,) = native_program(graph_of(gd.jit(step).program(x, w))).programs
    assert any(part.row_major for part in program.schedule.body if isinstance(part, Tiles))
