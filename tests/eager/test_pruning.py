"""A pass does only the work that was asked for. These tests count operations and memory."""

import gc
import itertools
import sys
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim.core.dispatch import Specialization
from gradatim.ir import toposort


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


def subsets(count):
    return [flags for flags in itertools.product([False, True], repeat=count) if any(flags)]


@pytest.fixture
def work(monkeypatch):
    """Counts the primitives that eager operators run, by name."""
    counts = Counter()
    make_runner = Specialization.run.func

    def counted(function):
        counts.update(node.op.name for node in toposort(function.graph.outputs))
        return make_runner(function)

    monkeypatch.setattr(Specialization, "run", property(counted))
    return counts


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("wanted", subsets(2))
def test_matmul_does_one_product_for_each_side_wanted(work, rng, wanted, frozen, create_graph):
    arrays = rng.normal(size=(2, 3, 3))
    sides = [gd.to_tensor(a, None, frozen and not w) for a, w in zip(arrays, wanted, strict=True)]
    y = sides[0] @ sides[1]
    work.clear()
    gd.grad(y, list(itertools.compress(sides, wanted)), create_graph=create_graph)
    assert work["contract_p"] == sum(wanted)


def test_each_order_does_only_the_products_that_it_needs(work, rng):
    a, b, *seeds = map(leaf, rng.normal(size=(4, 3, 3)))
    first = gd.grad(a @ b, [a, b], seeds[0], create_graph=True)
    work.clear()
    (second,) = gd.grad(first, b, [seeds[1], seeds[1]], create_graph=True)
    assert work["contract_p"] == 1
    gd.grad(second, seeds[0])
    assert work["contract_p"] == 2


@pytest.mark.parametrize("join", [gd.concat, gd.stack])
@pytest.mark.parametrize("wanted", subsets(3))
def test_a_list_input_is_pruned_element_by_element(work, rng, join, wanted):
    pieces = [leaf(array) for array in rng.normal(size=(3, 2))]
    y = join(pieces)
    seed = rng.normal(size=y.shape)
    work.clear()
    gradients = gd.grad(y, list(itertools.compress(pieces, wanted)), seed)
    assert work["slice_p"] == sum(wanted)
    assert_allclose(gradients, seed.reshape(3, 2)[list(wanted)])


def test_a_branch_that_leads_elsewhere_is_neither_run_nor_freed(work):
    x, w = leaf(0.5), leaf(0.25)
    aside, below = gd.cos(w), gd.tanh(x)
    y = gd.sin(below) * aside
    work.clear()
    gd.grad(y, below)
    assert (work["cos_p"], work["sin_p"], work["sech2_p"]) == (1, 0, 0)
    assert_allclose(gd.grad([aside, below], [w, x]), [-np.sin(0.25), np.cosh(0.5) ** -2])


def test_an_unused_result_costs_nothing(work):
    x = leaf([-1.0, 0.0])
    _, wave = gd.operator(lambda x: (gd.sqrt(x), gd.sin(x)))(x)
    work.clear()
    assert_allclose(gd.grad(wave, x)[0], np.cos([-1, 0]))
    assert {name for name in work if name.endswith("_p")} == {"cos_p", "mul_p"}


def test_a_compiled_gradient_is_pruned_too(rng):
    def f(a, b):
        a, b = leaf(a), leaf(b)
        return gd.grad(a @ b, a, a)

    program = gd.jit(f, backend="numpy").program(*rng.normal(size=(2, 3, 3)))
    assert [op.type for op in program.ops].count("contract_p") == 1


def is_kept(function):
    """Whether the history of `function(h)` holds on to the value of `h`."""
    h = leaf(np.ones((2, 2))) + 1
    value, result = weakref.ref(h._value), function(h)
    del h
    assert result.requires_grad
    return value() is not None


@pytest.mark.parametrize("product", [gd.multiply, gd.matmul])
def test_a_value_that_only_a_frozen_side_would_read_is_not_kept(no_collector, product):
    assert not is_kept(lambda h: product(h, gd.eye(2)))
    assert is_kept(lambda h: product(h, leaf(np.eye(2))))


@pytest.mark.parametrize("function", [gd.exp, gd.sum, lambda h: h + h, lambda h: gd.concat([h, h])])
def test_a_value_that_no_rule_reads_is_not_kept(no_collector, function):
    assert not is_kept(function)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_pass_frees_what_it_used(no_collector, retain_graph):
    x = leaf(np.ones(3))
    h = x + 1
    value, y = weakref.ref(h._value), gd.sin(h)
    del h
    gd.grad(y, x, retain_graph=retain_graph)
    assert (value() is not None) == retain_graph


class Exp(gd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        y = gd.exp(x)
        ctx.save_for_backward(y, x)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensor()[0]


def test_memory_is_flat_without_the_collector(no_collector):
    x, w = leaf(np.full((4, 4), 0.1)), leaf(np.full((4, 4), 0.2))

    def objects_after(steps):
        for _ in range(steps):
            h = gd.exp(gd.tanh(x @ w))
            h[0] = h[1] * 2
            h.retain_grads()
            h.register_hook(lambda g: g)
            (g,) = gd.grad(gd.where(h > 1, Exp.apply(h), h), x, create_graph=True)
            (g,) = gd.grad(g[:, 0] ** 2, w, create_graph=True)
            g.sum().backward(retain_graph=True)
        return len(gc.get_objects())

    objects_after(1)
    gc.collect()
    before = objects_after(2)
    assert objects_after(100) == before
    assert gc.collect() == 0


@pytest.mark.parametrize("link", [lambda y: -y, lambda y: y[::-1]])
def test_a_long_chain_is_differentiated_and_freed_without_recursion(no_collector, link):
    x = y = leaf([1.0, 2.0])
    for _ in range(100_000):
        y = link(y)
    assert_allclose(gd.grad(y, x, retain_graph=True)[0], 1)
    first = weakref.ref(x._value)
    del x, y
    assert first() is None


def test_threads_do_not_disturb_one_another():
    results, start = {}, threading.Barrier(4)

    def differentiate(n):
        start.wait()
        found = []
        for size in range(1, 25):
            x = leaf(np.full(size, 0.5))
            y = gd.exp(n * x)
            for _ in range(2):
                (y,) = gd.grad(y, x, create_graph=True)
            with gd.no_grad():
                assert (y * y).stop_gradient
            y.backward()
            found.append(x.grad.mean().item())
        results[n] = found

    threads = [threading.Thread(target=differentiate, args=(n,)) for n in (2, 3, 4, 5)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    for n in (2, 3, 4, 5):
        assert_allclose(results[n], n**3 * np.exp(n / 2))


def _batch_norm(xp, x, scale, offset):
    centred = x - x.sum(axis=0) / len(x)
    return centred / ((centred * centred).sum(axis=0) / len(x) + 1) ** 0.5 * scale + offset


TOWERS = {
    "tanh": (lambda xp, x: xp.tanh(x), [(2,)], 3),
    "multiply": (lambda xp, a, b: a * b, [(2,), (2,)], 3),
    "matmul": (lambda xp, a, b: a @ b, [(2, 2), (2, 1)], 3),
    "batch_norm": (_batch_norm, [(3, 1), (1,), (1,)], 2),
}


class Symbolic:
    tanh = staticmethod(np.vectorize(sympy.tanh))


@pytest.mark.parametrize("name", TOWERS)
def test_high_orders_are_right_whatever_is_frozen_or_unused(rng, name):
    """Each order differentiates the gradients before it, for the inputs and the first seed."""
    function, shapes, order = TOWERS[name]
    symbols = [sympy.symarray(f"s{i}", shape) for i, shape in enumerate(shapes)]
    symbolic = function(Symbolic, *symbols)
    symbols.append(sympy.symarray("seed", symbolic.shape))
    values = [rng.normal(size=array.shape) for array in symbols]
    weights = [rng.normal(size=array.shape) for array in symbols]
    point = {
        s: v
        for a, b in zip(symbols, values, strict=True)
        for s, v in zip(a.flat, b.flat, strict=True)
    }
    sums = {(): (symbolic * symbols[-1]).sum()}

    def exact(*path):
        # Weighting the gradient for variable i, and summing, is a directional derivative.
        if path not in sums:
            pairs = zip(symbols[path[-1]].flat, weights[path[-1]].flat, strict=True)
            sums[path] = sum(weight * sympy.diff(exact(*path[:-1]), s) for s, weight in pairs)
        return sums[path]

    numbers = {}

    def expected(paths, i):
        keys = [tuple(sorted((*path, i))) for path in paths]
        numbers.update(
            {k: float(sympy.sympify(exact(*k)).xreplace(point)) for k in keys if k not in numbers}
        )
        return sum(numbers[key] for key in keys)

    def descend(tensors, outputs, seeds, paths):
        live = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
        gradients = gd.grad(
            outputs, [tensors[i] for i in live], seeds, create_graph=True, allow_unused=True
        )
        found = {i: g for i, g in zip(live, gradients, strict=True) if g is not None}
        # The first seed is a factor of the first gradients, but not of the output itself.
        assert set(found) == set(live) - ({len(shapes)} if paths == [()] else set())
        for i, gradient in found.items():
            assert_allclose((gradient.numpy() * weights[i]).sum(), expected(paths, i), 1e-10, 1e-12)
        for used in subsets(len(found)) if len(paths[0]) + 1 < order else ():
            kept = list(itertools.compress(found, used))
            longer = [(*path, i) for path in paths for i in kept]
            descend(tensors, [found[i] for i in kept], [weights[i] for i in kept], longer)

    for live in subsets(len(symbols)):
        if any(live[:-1]):
            tensors = [
                gd.to_tensor(v, None, not flag) for v, flag in zip(values, live, strict=True)
            ]
            descend(tensors, [function(gd, *tensors[:-1])], [tensors[-1]], [()])
