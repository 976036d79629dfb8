"""What `grad` and `backward` compute, and what they refuse. Answers are closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

X = np.array([0.5, -1.25, 2.0])
W = np.array([3.0, 0.25, -2.0])


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


def check(results, expected):
    assert len(results) == len(expected)
    for result, value in zip(results, expected, strict=True):
        if value is None:
            assert result is None
        else:
            assert_allclose(result.numpy(), value, rtol=1e-13, strict=True)


@gd.operator
def halves(x):
    return gd.sin(x[:1]), gd.exp(x[1:])


def test_grad_gives_a_list_and_changes_no_grad(mode):
    w = leaf(W)

    def f(x):
        return gd.grad(x * w * w, w)

    result = mode(f)(X)
    assert type(result) is list
    check(result, [2 * X * W])
    assert w.grad is None
    assert result[0].stop_gradient


def test_seeds_weight_each_output_and_default_to_ones(mode):
    def f(x, seed):
        x = leaf(x)
        y = x * x
        return gd.grad([y, gd.sin(x), y], [x], [seed, None, W])

    check(mode(f)(X, W), [4 * X * W + np.cos(X)])


def test_an_input_may_be_an_intermediate_an_ancestor_or_an_output(mode):
    def f(x):
        x = leaf(x)
        h = x * x
        y = gd.sin(h)
        return gd.grad(y, [y, x, h])

    check(mode(f)(X), [np.ones(3), 2 * X * np.cos(X * X), np.cos(X * X)])


def test_one_output_may_be_an_ancestor_of_another(mode):
    def f(x):
        x = leaf(x)
        h = x * x
        return gd.grad([h, 3 * h, x], [h, x])

    check(mode(f)(X), [np.full(3, 4.0), 8 * X + 1])


def test_an_input_may_be_one_result_of_an_operator(mode):
    def f(x):
        x = leaf(x)
        first, second = halves(x)
        return gd.grad((second * second).sum(), [second, x, first], allow_unused=True)

    check(mode(f)(X), [2 * np.exp(X[1:]), np.r_[0, 2 * np.exp(2 * X[1:])], None])


def test_equal_values_are_different_variables(mode):
    def f(x):
        x, twin = leaf(x), leaf(x)
        a, b = 2 * x, 2 * x
        return [
            *gd.grad(a * b, a),
            *gd.grad(x * x.detach(), x),
            *gd.grad(x * twin * twin, [x, twin]),
        ]

    check(mode(f)(X), [2 * X, X, X * X, 2 * X * X])


def test_nested_derivatives_in_one_variable_are_not_confused(mode):
    def f(x):
        x = leaf(x)
        y = gd.asarray(x, copy=True)
        (inner,) = gd.grad(y * (x - y), y, create_graph=True)
        return gd.grad(inner, x)

    check(mode(f)(X), [-np.ones(3)])


def test_a_gradient_is_differentiable_in_its_seed(mode):
    def f(x, seed):
        x, seed = leaf(x), leaf(seed)
        (g,) = gd.grad(gd.sin(x), x, seed, create_graph=True)
        return gd.grad(g, [seed, x])

    check(mode(f)(X, W), [np.cos(X), -W * np.sin(X)])


def test_a_second_gradient_for_an_intermediate_counts_only_its_users(mode):
    def f(x):
        x = leaf(x)
        h = gd.exp(x)
        (g,) = gd.grad(h * h, x, create_graph=True)
        return gd.grad(g, [h, x])

    # g = 2h * exp(x), and the factor that exp's own rule contributes is no use of h.
    check(mode(f)(X), [2 * np.exp(X), 4 * np.exp(2 * X)])


def test_no_grad_vars_cuts_the_graph(mode):
    def f(x):
        x = leaf(x)
        h = gd.sin(x)
        return gd.grad(h * x, [x, h], no_grad_vars=h)

    check(mode(f)(X), [np.sin(X), X])


def test_stop_gradient_cuts_a_graph_that_exists_and_can_be_undone(mode):
    def f(x):
        x = leaf(x)
        h = gd.sin(x)
        y = h * x
        h.stop_gradient = True
        cut = gd.grad(y, x, retain_graph=True)
        h.stop_gradient = False
        return cut + gd.grad(y, x)

    check(mode(f)(X), [np.sin(X), np.sin(X) + X * np.cos(X)])


@pytest.mark.parametrize(
    "unrelated",
    [
        lambda x: x.detach(),
        lambda x: gd.to_tensor(x),
        lambda x: x.astype("int64").astype("float64"),
        lambda x: gd.where(x > 0, 1.0, 2.0),
        gd.ones_like,
        gd.no_grad()(gd.sin),
    ],
)
def test_an_input_with_no_differentiable_path_raises_or_gives_none(mode, unrelated):
    def f(x, allow):
        x, w = leaf(x), leaf(W)
        return gd.grad(unrelated(x) * w, [w, x], allow_unused=allow)

    assert mode(f)(X, True)[1] is None
    with pytest.raises(ValueError, match=r"inputs\[1\] \(float64\[3\]\).*allow_unused"):
        mode(f)(X, False)


def test_a_gradient_depends_on_all_that_its_outputs_do(mode):
    def f(x):
        x, bias = leaf(x), leaf(W)
        (slope,) = gd.grad(2 * x + bias, x, create_graph=True)
        (second,) = gd.grad(slope, x, create_graph=True)
        return [slope, second, *gd.grad(second, [x, bias])]

    check(mode(f)(X), [np.full(3, 2.0), *np.zeros((3, 3))])


def test_a_second_pass_through_a_freed_graph_names_retain_graph(mode):
    def f(x, options):
        x = leaf(x)
        y = gd.sin(x)
        gd.grad(y, x, **options)
        return gd.grad(y, x)

    for options in ({"retain_graph": True}, {"create_graph": True}):
        check(mode(f)(X, options), [np.cos(X)])
    for options in ({}, {"create_graph": True, "retain_graph": False}):
        with pytest.raises(RuntimeError, match=r"sin.*retain_graph"):
            mode(f)(X, options)


def test_a_pass_through_a_gradient_frees_it(mode):
    def f(x):
        x = leaf(x)
        (g,) = gd.grad(gd.sin(x), x, create_graph=True)
        gd.grad(g, x)
        return gd.grad(g, x)

    with pytest.raises(RuntimeError, match="retain_graph"):
        mode(f)(X)


def test_a_graph_that_saved_nothing_can_be_passed_again(mode):
    def f(x):
        x = leaf(x)
        y = (x + 1).sum()
        y.backward()
        y.backward()
        return [x.grad]

    check(mode(f)(X), [np.full(3, 2.0)])


def test_the_gradient_of_a_linear_function_has_nothing_to_free(mode):
    def f(x):
        x = leaf(x)
        (g,) = gd.grad(2 * x, x, create_graph=True)
        return gd.grad(g, x) + gd.grad(g, x)

    check(mode(f)(X), np.zeros((2, 3)))


def test_a_cut_can_leave_a_constant_gradient_unused(mode):
    def f(x):
        x = leaf(x)
        h = 2 * x
        (g,) = gd.grad(h, x, create_graph=True)
        return gd.grad(g, x, no_grad_vars=h, allow_unused=True)

    check(mode(f)(X), [None])


def test_a_gradient_keeps_its_own_path_when_its_outputs_are_cut(mode):
    def f(x):
        x = leaf(x)
        v = gd.exp(gd.sin(x))
        (g,) = gd.grad(v * v, x, create_graph=True)
        return gd.grad(g, x, no_grad_vars=[v])

    check(mode(f)(X), [2 * np.exp(2 * np.sin(X)) * (np.cos(X) ** 2 - np.sin(X))])


def test_create_graph_works_inside_no_grad(mode):
    def f(x):
        x = leaf(x)
        y = gd.sin(x)
        with gd.no_grad():
            (g,) = gd.grad(y, x, create_graph=True)
            assert (x * 2).stop_gradient
        return gd.grad(g, x)

    check(mode(f)(X), [-np.sin(X)])


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_branch_not_taken_gives_no_nan(mode, order):
    def f(t):
        t = leaf(t)
        y = gd.where(t > 0, 2 * gd.sqrt(t.reshape(3, 1)).reshape(3), t * t)
        for _ in range(order):
            (y,) = gd.grad(y, t, create_graph=True)
        return [y]

    expected = {1: [-2, 0, 0.5], 2: [2, 2, -1 / 16], 3: [0, 0, 3 / 128]}[order]
    check(mode(f)(np.array([-1.0, 0.0, 4.0])), [np.array(expected, float)])


def test_an_honest_nan_stays(mode):
    def f(t):
        t = leaf(t)
        return gd.grad(0 * gd.sqrt(t), t)

    assert np.isnan(mode(f)(np.array([0.0, -1.0]))[0].numpy()).all()


def test_backward_adds_to_the_grad_of_leaves(mode):
    w, b = leaf(W), leaf(W)

    def f(x):
        h = x * w
        (h * h + b).sum().backward()
        assert h.grad is None

    step = mode(f)
    for count in (1, 2, 3):
        step(X)
        check([w.grad, b.grad], [count * 2 * X * X * W, np.full(3, float(count))])
    assert w.grad.stop_gradient
    w.clear_grad()
    assert w.grad is None
    step(X)
    check([w.grad], [2 * X * X * W])


def test_backward_takes_a_seed_inputs_and_retained_intermediates(mode):
    def f(x, seed):
        x, w = leaf(x), leaf(W)
        h = x * w
        h.retain_grads()
        y = h * h
        y.backward(seed, retain_graph=True, inputs=[w])
        first = [x.grad, w.grad, h.grad]
        y.backward()
        return [*first, x.grad, h.grad]

    check(mode(f)(X, W), [None, 2 * X * X * W * W, None, 2 * X * W * W, 2 * X * W])


def test_gradients_are_tensors_of_their_own(mode):
    def f(x, seed):
        a, b = leaf(x), leaf(x)
        (a + b).backward(seed)
        a.grad[0] = 7.0
        return [a.grad, b.grad, seed]

    check(mode(f)(X, W), [np.r_[7, W[1:]], W, W])


def test_a_gradient_has_the_dtype_of_its_input(mode):
    def f(x):
        x = leaf(x)
        return gd.grad(x * W, x, np.ones(3, "float32"))

    check(mode(f)(X.astype("float32")), [W.astype("float32")])


BAD_CALLS = [
    (lambda y, x: gd.grad(y, x, np.ones(2)), ValueError, r"grad_outputs\[0\].*\(3,\).*\(2,\)"),
    (lambda y, x: gd.grad(y, x, np.ones(())), ValueError, r"grad_outputs\[0\].*shape"),
    (lambda y, x: gd.grad(y, x, [W, W]), ValueError, "grad_outputs has 2 entries for 1"),
    (lambda y, x: gd.grad([y, y], x, [W]), ValueError, "grad_outputs has 1 entries for 2"),
    (lambda y, x: gd.grad(y, x, []), ValueError, "grad_outputs has 0 entries"),
    (lambda y, x: gd.grad(y, x, np.arange(3)), TypeError, r"grad_outputs\[0\].*floating"),
    (lambda y, x: gd.grad(y, x, "ones"), TypeError, r"grad_outputs\[0\].*str"),
    (lambda y, x: gd.grad(y, x, W * 1j), TypeError, r"grad_outputs\[0\].*complex"),
    (lambda y, x: gd.grad(y, [x, y, x]), ValueError, r"inputs\[2\] repeats inputs\[0\]"),
    (lambda y, x: gd.grad(y, [x, x.detach()]), ValueError, r"inputs\[1\].*stop_gradient"),
    (lambda y, x: gd.grad(y, gd.arange(3)), TypeError, r"inputs\[0\] is int64"),
    (lambda y, x: gd.grad(y, X), TypeError, r"inputs\[0\] must be a tensor"),
    (lambda y, x: gd.grad(y.detach(), x), ValueError, "no history.*create_graph"),
    (lambda y, x: gd.grad(y, []), ValueError, "inputs is empty"),
    (lambda y, x: gd.grad([], x), ValueError, "outputs is empty"),
    (lambda y, x: gd.grad([y, 1.0], x), TypeError, r"outputs\[1\] must be a tensor"),
    (lambda y, x: gd.grad([y, y > 0], x), TypeError, r"outputs\[1\] is bool"),
    (lambda y, x: gd.grad(y, x, only_inputs=False), ValueError, "only_inputs"),
    (lambda y, x: gd.grad(y, x, no_grad_vars=["x"]), TypeError, r"no_grad_vars\[0\]"),
    (lambda y, x: y.backward(np.ones(2)), ValueError, "grad_tensor.*shape"),
    (lambda y, x: y.backward(inputs=[x, x]), ValueError, r"inputs\[1\] repeats"),
    (lambda y, x: y.detach().backward(), RuntimeError, "no history"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_named_and_leave_the_graph_whole(mode, call, error, message):
    def f(x):
        x = leaf(x)
        y = gd.sin(x)
        with pytest.raises(error, match=message):
            call(y, x)
        return [x.grad, *gd.grad(y, x)]

    check(mode(f)(X), [None, np.cos(X)])
