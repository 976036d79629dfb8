"""Graphs with symbolic sizes, against the same graphs with numbers in them, to the bit."""

import numpy as np
import pytest

import gradatim as gd
from gradatim import primitives as p
from gradatim.autodiff.transpose import Cotangent, pull_back
from gradatim.backends import binding
from gradatim.backends.choice import compiler_for
from gradatim.compiler.run import machine
from gradatim.core.operator import specialize
from gradatim.ir import Graph, array_type, placeholder, rebuild
from gradatim.ir.size_guards import SizeGuards
from gradatim.ir.sizes import new_symbol, size_of, substitute

SYMBOLS = new_symbol("n", 1003), new_symbol("m", 211)
N, M = map(size_of, SYMBOLS)
LAYERS = [(3, 20), (20, 50), (50, 1)]


def network(x, weights):
    return gd.tanh(gd.sin(x @ weights[0]) @ weights[1]) @ weights[2]


def two_sets(x, y, *w):
    return gd.mean(network(x, w) ** 2) + gd.mean(network(y, w) - 1) ** 2


def joined_and_sliced(x, y, *w):
    u, n = network(gd.concat([x, y]), w), x.shape[0]
    return gd.mean(u[:n] ** 2) + gd.sum(u[n:]) / n


def halves(x, y, *w):
    u, half = network(x, w), x.shape[0] // 2
    return gd.sum(u[:half] ** 2) - gd.sum(u[half:]) * gd.sum(y)


def atoms_and_edges(x, senders, receivers, *w):
    filters = gd.tanh((x[senders] - x[receivers]) @ w[0])
    messages = filters * gd.sin(x @ w[0])[senders]
    state = gd.index_add(gd.zeros((x.shape[0], 20), x.dtype), 0, receivers, messages)
    return gd.mean((gd.tanh(state @ w[1]) @ w[2]) ** 2)


def cut_by_numpy(x, y, *w):
    return gd.sum(gd.cumprod(1 + network(x, w) / x.shape[0], axis=0)) * gd.mean(network(y, w))


def counted(x, y, *w):
    ramp = gd.sin(gd.arange(x.shape[0]).astype(x.dtype) / y.shape[0])
    return gd.sum(network(x, w)[:, 0] * ramp) * gd.exp(gd.asarray(y.shape[0], dtype=x.dtype) / -99)


def kernel_matrix(x, y, *w):
    return gd.mean(gd.tanh(gd.sin(x @ w[0]) @ gd.cos(y @ w[0]).T) ** 2)


POINTS = [((N, 3), "f4"), ((M, 3), "f4")]
EDGES = [((M, 3), "f4"), ((N,), "i8"), ((N,), "i8")]
LOSSES = {
    two_sets: POINTS,
    joined_and_sliced: POINTS,
    halves: POINTS,
    atoms_and_edges: EDGES,
    cut_by_numpy: POINTS,
    counted: POINTS,
    kernel_matrix: POINTS,
}


def step_of(loss):
    """Return the graph of a loss and its gradients."""
    declared = [*LOSSES[loss], *[(shape, "f4") for shape in LAYERS]]
    types = [array_type(shape, np.dtype(dtype)) for shape, dtype in declared]

    def record():
        graph = specialize("loss", lambda *args: [loss(*args)], types).graph
        (value,), weights = graph.outputs, graph.inputs[-len(LAYERS) :]
        found = pull_back([value], [Cotangent(p.full(value.type, 1))], weights)
        return Graph(graph.inputs, (value, *[each.value for each in found if each]))

    return SizeGuards().run(record)


def with_numbers(graph, values):
    inputs = {
        x: placeholder(array_type(substitute(x.shape, values), x.dtype)) for x in graph.inputs
    }

    def replace(node, args):
        params = {key: substitute(value, values) for key, value in node.params.items()}
        return node.op(*args, **params) if isinstance(node.op, p.Primitive) else node

    return Graph(tuple(inputs.values()), tuple(rebuild(graph.outputs, replace, dict(inputs))))


def arguments(graph, sizes, rng):
    values = dict(zip(SYMBOLS, sizes, strict=True))
    return [
        rng.integers(-sizes[1], sizes[1], substitute(x.shape, values))
        if x.dtype.kind == "i"
        else (rng.normal(size=substitute(x.shape, values)) / 3).astype(x.dtype)
        for x in graph.inputs
    ]


def check(graph, backend, all_sizes, rng):
    compile = compiler_for(backend, None, False)
    run = compile(graph).run
    for sizes in all_sizes:
        fixed = with_numbers(graph, dict(zip(SYMBOLS, sizes, strict=True)))
        args = arguments(graph, sizes, rng)
        for got, want in zip(run(*args), compile(fixed).run(*args), strict=True):
            np.testing.assert_array_equal(got, want, strict=True, err_msg=str(sizes))


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("loss", LOSSES)
def test_other_sizes_give_the_bits_of_fixed_ones(loss, backend, rng):
    check(step_of(loss), backend, [(1501, 305), (4100, 77), (37, 9)], rng)


@pytest.mark.parametrize("loss", [joined_and_sliced, halves, atoms_and_edges])
def test_sizes_that_equal_each_other_or_a_width_or_one(loss, rng):
    check(step_of(loss), "native", [(300, 300), (302, 302), (50, 20), (1, 1), (0, 7)], rng)


@pytest.mark.parametrize("loss", [two_sets, joined_and_sliced, atoms_and_edges, cut_by_numpy])
def test_nearby_sizes_are_not_scheduled_again(loss, rng, monkeypatch):
    graph = step_of(loss)
    run, generated = compiler_for("native", None, False)(graph).run, machine.Module.generated
    monkeypatch.setattr(binding, "specialised", None)
    for sizes in zip(range(950, 2000, 31), range(160, 230, 2), strict=False):
        assert np.isfinite(run(*arguments(graph, sizes, rng))[0])
    assert machine.Module.generated == generated


def test_an_index_is_checked_against_the_size_of_this_call(rng):
    graph = step_of(atoms_and_edges)
    run, args = compiler_for("native", None, False)(graph).run, arguments(graph, (999, 200), rng)
    args[1][5] = 205
    with pytest.raises(IndexError, match="205 is out of range for an axis of size 200"):
        run(*args)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_shapes_that_disagree_are_refused(backend, rng):
    graph = step_of(atoms_and_edges)
    x, senders, receivers, *weights = arguments(graph, (999, 200), rng)
    with pytest.raises(ValueError, match="A program for the shapes"):
        compiler_for(backend, None, False)(graph).run(x, senders, receivers[1:], *weights)


def test_a_window_that_no_longer_fits_is_refused():
    x = placeholder(array_type((N,), np.dtype(float)))
    graph = Graph((x,), (p.exp(p.slice_(x, window=((40, 5, 1),))),))
    run = compiler_for("native", None, False)(graph).run
    assert run(np.zeros(45))[0].tolist() == [1] * 5
    with pytest.raises(ValueError, match="doesn't fit"):
        run(np.zeros(44))
