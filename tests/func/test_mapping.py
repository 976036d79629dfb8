from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd
from gradatim.func import functional_call, grad, vjp, vmap
from gradatim.ir import graph_of, toposort


def test_axes_in_and_out(mode, rng):
    a, b, c = rng.normal(size=(3, 4, 5)), rng.normal(size=(3, 2, 4)), rng.normal(size=2)
    f = vmap(lambda a, b, c: {"y": a.T @ b + c, "c": 2 * c}, (1, -1, None), {"c": None, "y": 1})
    result = mode(f)(a, b, c)
    assert_allclose(result["y"].numpy(), np.einsum("inj,ikn->jnk", a, b) + c)
    assert_allclose(result["c"].numpy(), 2 * c)


def test_nested_arguments_and_keywords():
    @dataclass
    class Line:
        slope: object
        offset: object

    x = np.arange(3.0)

    def f(line, options, *, power):
        return (line.slope * options["x"] + line.offset) ** power * len(options["name"])

    axes = (Line(0, None), {"name": None, "x": 0})
    result = vmap(f, axes)(Line(x, 1.0), {"x": x, "name": "ab"}, power=x)
    assert_allclose(result.numpy(), 2 * (x * x + 1) ** x)


def test_nested_maps_close_over_each_other(mode):
    x, y = np.arange(3.0), np.arange(3.0) ** 2
    result = mode(lambda x, y: vmap(lambda a: vmap(lambda b: a - b)(y))(x))(x, y)
    assert_array_equal(result.numpy(), x[:, None] - y)


def test_the_function_runs_once_and_the_program_does_not_grow():
    calls = []
    f = gd.jit(vmap(lambda x: calls.append(1) or gd.sin(x).sum()))
    assert len(f.program(np.ones((3, 2))).ops) == len(f.program(np.ones((300, 2))).ops)
    assert len(calls) == 2


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 9])
def test_per_sample_gradients(mode, rng, chunk_size):
    layer, x, y = gd.nn.Linear(3, 1), rng.normal(size=(5, 3)), rng.normal(size=5)

    def loss(params, x, y):
        return (functional_call(layer, params, x)[0] - y) ** 2

    each = vmap(grad(loss), (None, 0, 0), chunk_size=chunk_size)
    result = mode(lambda x, y: each(dict(layer.named_parameters()), x, y))(x, y)
    error = 2 * (x @ layer.weight.numpy()[0] - y)
    assert_allclose(result["weight"].numpy()[:, 0], error[:, None] * x)
    assert_allclose(result["bias"].numpy()[:, 0], error)


def test_chunks_bound_the_largest_value():
    f = gd.jit(vmap(lambda x: gd.sin(x[:, None] * x[None]).sum(), chunk_size=4))
    graph = graph_of(f.program(np.ones((10, 7))))
    assert max(node.type.size for node in toposort(graph.outputs)) == 4 * 7 * 7


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_pylayer_keeps_its_backward_for_shared_and_mapped_values(mode, chunk_size):
    class Reversed(gd.PyLayer):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: -g)

    def gradients(x, w):
        f = vmap(lambda x, w: Reversed.apply(x * w), (0, None), chunk_size=chunk_size)
        return grad(lambda x, w: f(x, w).sum(), (0, 1))(x, w)

    dx, dw = mode(gradients)(np.arange(3.0), np.array(5.0))
    assert_array_equal(dx.numpy(), [-5, -5, -5])
    assert dw.item() == -3


def test_a_pull_back_can_be_mapped(mode, rng):
    a, x = rng.normal(size=(2, 3)), rng.normal(size=3)
    (rows,) = mode(lambda x: vmap(vjp(lambda x: a @ gd.sin(x), x)[1])(gd.eye(2)))(x)
    assert_allclose(rows.numpy(), a * np.cos(x))


def test_a_derivative_still_depends_on_the_last_bias(mode):
    net = gd.nn.MLP([1, 3, 1])

    def gradient(x):
        loss = vmap(grad(lambda x: net(x)[0]))(x).sum()
        return gd.grad(loss, net.layers[-1].bias)[0]

    assert mode(gradient)(np.ones((4, 1))).item() == 0


def test_each_example_draws_its_own_numbers_on_each_call(mode):
    gd.seed(0)
    f = mode(vmap(lambda x: x + gd.random.uniform(0, 1, 2), chunk_size=2))
    assert len(np.unique([f(np.zeros(3)).numpy() for _ in range(2)])) == 12


def test_python_may_branch_on_shared_values_only():
    f = vmap(lambda x, s: x if s > 0 else -x, (0, None))
    assert_array_equal(f(np.ones(2), gd.to_tensor(-1.0)).numpy(), [-1, -1])
    with pytest.raises(TypeError, match=r"differs between examples.*gd\.where"):
        vmap(lambda x: x if x > 0 else -x)(np.ones(2))


def test_no_examples_give_an_empty_result(mode):
    result = mode(vmap(grad(lambda x: gd.sin(x).sum())))(np.zeros((0, 3), np.float32))
    assert (result.shape, result.dtype) == ((0, 3), np.float32)
    assert vmap(lambda: 1.0, axis_size=2)().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (np.ones(2), np.ones(3)), r"one size, got the sizes \[2, 3\]"),
        ({}, (np.ones(2), 1.0), "axis 0, got 1.0"),
        ({"in_axes": 1}, (np.ones(2), np.ones(2)), r"axis 1, got the shape \(2,\)"),
        ({"in_axes": (0,)}, (np.ones(2), np.ones(2)), "in_axes must be"),
        ({"in_axes": None}, (np.ones(2), np.ones(2)), "no argument is mapped"),
        ({"out_axes": None}, (np.ones(2), np.ones(2)), "no one value"),
        ({"out_axes": 2}, (np.ones(2), np.ones(2)), "out_axes has 2"),
        ({"chunk_size": 0}, (np.ones(2), np.ones(2)), "at least 1, got 0"),
    ],
)
def test_bad_axes_are_named(options, args, message):
    with pytest.raises(ValueError, match=message):
        vmap(gd.add, **options)(*args)


def test_effects_on_the_outside_raise_and_change_nothing():
    total, w = gd.zeros(()), gd.to_tensor(2.0, stop_gradient=False)
    y = w * w
    for f, message in [
        (lambda x: total.copy_(total + x), "writes to a tensor"),
        (lambda x: (w * x).backward(), r"sets \.grad"),
        (lambda x: gd.grad(x * y * w, w), "history that a tensor had"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            vmap(f)(np.ones(2))
    assert total.item() == 0
    assert w.grad is None


def test_a_repeated_call_shares_its_plan_but_none_of_its_values(monkeypatch):
    def run(x, w, power, cut):
        def f(point):
            return (point * (w.detach() if cut else w)) ** power * w

        return gd.grad(gd.func.vmap(gd.func.grad(f))(x).sum(), w)[0].item()

    x = np.array([1.0, 2.0])
    two, three = (gd.to_tensor(w, stop_gradient=False) for w in (2.0, 3.0))
    assert [run(x, two, 2, False), run(x, two, 3, False), run(x, two, 2, True)] == [72, 480, 24]
    monkeypatch.delattr("gradatim.func.plans.lower")
    assert run(2 * x, three, 2, False) == 324


@pytest.mark.parametrize(
    "make",
    [
        lambda: gd.nn.MLP([1, 4, 1]).parameters()[0],
        lambda: gd.nn.FourierFeatures(1, 4)(gd.ones(1)),
        lambda: gd.nn.init.normal_(gd.nn.Parameter(np.zeros(2))),
    ],
)
def test_weights_are_not_drawn_once_for_all_examples(mode, make):
    with pytest.raises(RuntimeError, match=r"vmap.*same weights.*functional_call"):
        mode(gd.func.vmap(lambda x: x * make()))(np.ones(3))


def test_a_write_to_an_example_changes_its_batch_as_a_loop_would(mode):
    def step(state):
        q, p = state[:1], state[1:]
        state[1:] -= q**2
        q += p
        return q.sum()

    def f(start):
        states = start * 1
        ends = vmap(step, in_axes=1)(states)
        return (states[0] + states[1] + ends).sum()

    # That is 2 q + 3 (p - q²), for each column (q, p).
    assert_allclose(mode(grad(f))(np.array([[1.0, 2.0], [3.0, 4.0]])), [[-4, -10], [3, 3]])


def test_a_write_to_examples_that_another_argument_shares_raises(mode):
    states = gd.ones((3, 2))

    def step(state, q):
        state[0] = 0
        return q

    with pytest.raises(RuntimeError, match="index it inside"):
        mode(vmap(step))(states, states[:, 0])
    assert states.all()
