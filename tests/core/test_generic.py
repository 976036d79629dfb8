"""Eager operators on sizes that keep changing: instances of one record, with the same bits."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.core import dispatch, operator, signatures, varying
from gradatim.ops import applying


def forces(x, senders, receivers, w):
    x, w = gd.variable(x), gd.variable(w)
    offsets = x[senders] - x[receivers]
    lengths = gd.sqrt(gd.sum(offsets * offsets, axis=1, keepdims=True) + 0.1)
    messages = gd.tanh((offsets / lengths) @ w)
    state = gd.index_add(gd.zeros((len(x), w.shape[1]), x.dtype), 0, receivers, messages)
    both = gd.concat([state, messages])[len(x) - 3 :]
    (force,) = gd.grad(gd.mean(gd.where(both > 0, both, 0.1 * both) ** 2), x, create_graph=True)
    return force, gd.grad(gd.sum(force[:, 0] ** 2) + gd.max(force), w)[0]


def at(atoms, edges):
    rng = np.random.default_rng(edges)
    args = rng.normal(size=(atoms, 3)), *rng.integers(0, atoms, (2, edges)), rng.normal(size=(3, 7))
    return [result.detach().numpy() for result in forces(*args)]


def forget_records():
    for queue in (signatures._oldest_first, signatures._on_probation):
        while queue:
            if owner := queue.pop()[0]():
                owner.clear()


def test_instances_give_the_bits_of_records_with_numbers(monkeypatch):
    # Across the size at which native code takes over, and with sizes that coincide.
    sizes = [(41, 201), (45, 207), (53, 213), (57, 331), (60, 60), (200, 3001), (17, 19), (5, 7)]
    forget_records()
    got = [at(*pair) for pair in sizes]
    forget_records()
    monkeypatch.setattr(varying, "_SMALLEST_SYMBOL", 10**9)
    for results, pair in zip(got, sizes, strict=True):
        for result, expected in zip(results, at(*pair), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)


def test_a_size_that_has_varied_records_and_compiles_nothing(monkeypatch):
    def step(n):
        x = gd.variable(np.linspace(0, 1, 3 * n).reshape(n, 3))
        (slope,) = gd.grad(gd.sum(gd.sin(x @ np.ones((3, 5)))[:, 1]), x, create_graph=True)
        return gd.grad(gd.mean(slope), x)[0], -np.sin(x.detach().numpy().sum(1)) / n

    for n in (3001, 3005, 3011):
        step(n)
    for module, name in [(operator, "specialize"), (applying, "specialize")]:
        monkeypatch.setattr(module, name, None)
    for name in ("generate_vjp", "eager_runner"):
        monkeypatch.setattr(dispatch, name, None)
    for n in (3017, 4441):
        got, want = step(n)
        np.testing.assert_allclose(got, np.repeat(want[:, None], 3, 1), atol=1e-15)


def test_errors_still_name_the_real_sizes():
    for n in (31, 37, 43, 47):
        assert gd.arange(n)[25].item() == 25
    with pytest.raises(IndexError, match=r"25.*23"):
        gd.arange(23)[25]
