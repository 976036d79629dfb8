import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

X = np.array([0.5, -1.25, 2.0])


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


def test_hooks_run_in_order_on_the_whole_gradient(mode):
    def f(x):
        x = leaf(x)
        h = gd.sin(x)
        h.register_hook(lambda g: g * g)
        h.register_hook(lambda g: None)
        h.register_hook(lambda g: g + 1)
        h.register_hook(lambda g: g * 100).remove()
        return gd.grad(2 * h + 3 * h, [h, x])

    for_h, for_x = mode(f)(X)
    assert_allclose(for_h, 26)
    assert_allclose(for_x, 26 * np.cos(X))


def test_the_hook_of_a_leaf_runs_in_grad_and_in_backward(mode):
    w = leaf(X)
    handle = w.register_hook(lambda g: 10 * g)

    @mode
    def f(x):
        w.clear_grad()
        (w * x).sum().backward()
        return gd.grad(w * x, w)[0]

    assert_allclose([f(X).numpy(), w.grad.numpy()], [10 * X, 10 * X])
    handle.remove()
    assert_allclose([f(X).numpy(), w.grad.numpy()], [X, X])


def test_only_hooks_between_outputs_and_inputs_run(mode):
    fired = []

    def f(x):
        x, w = leaf(x), leaf(x)
        h, aside = gd.sin(x), gd.cos(w)
        y = h * aside
        for name, tensor in {"x": x, "w": w, "h": h, "aside": aside, "y": y}.items():
            tensor.register_hook(lambda g, name=name: fired.append(name))
        return gd.grad(y, h)[0]

    assert_allclose(mode(f)(X), np.cos(X))
    assert fired == ["y", "h"]


def test_what_a_hook_computes_is_differentiated(mode):
    def f(x):
        x = leaf(x)
        h = x * x
        h.register_hook(lambda g: g * x)
        (first,) = gd.grad(3 * h, x, create_graph=True)
        return first.detach(), gd.grad(first, x)[0]

    first, second = mode(f)(X)
    assert_allclose(first, 6 * X * X)
    assert_allclose(second, 12 * X)


def test_a_hook_sees_the_gradient_of_a_gradient(mode):
    def f(x):
        x = leaf(x)
        h = gd.sin(x)
        (first,) = gd.grad(h * h, x, create_graph=True)
        h.register_hook(lambda g: 5 * g)
        return gd.grad(first, x)[0]

    assert_allclose(mode(f)(X), 10 * np.cos(X) ** 2 - 2 * np.sin(X) ** 2)


def test_a_hook_does_not_let_in_the_branch_not_taken(mode):
    def f(t):
        t = leaf(t)
        root = gd.sqrt(t)
        root.register_hook(lambda g: 2 * g)
        return gd.grad(gd.where(t > 0, root, t), t)[0]

    assert_allclose(mode(f)(np.array([-1.0, 4.0])), [1, 0.5])


def test_a_hook_that_writes_to_its_gradient_changes_no_other(mode):
    def f(x):
        a, b = leaf(x), leaf(x)
        for tensor in (a, b):
            tensor.register_hook(lambda g: g.__imul__(3) is None or None)
        return gd.grad(a + b, [a, b])

    assert_allclose([g.numpy() for g in mode(f)(X)], 3)


def test_a_hook_may_take_a_gradient_of_its_own(mode):
    def hook(g):
        with gd.enable_grad():
            z = leaf(g)
            return gd.grad(z**3, z)[0]

    def f(x):
        x = leaf(x)
        h = 2 * x
        h.register_hook(hook)
        return gd.grad(h * X, x)[0]

    assert_allclose(mode(f)(X), 6 * X * X)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda g: g[:2], ValueError, r"hook.*\(3,\).*\(2,\)"),
        (lambda g: [g, g], TypeError, "hook.*list"),
        (lambda g: g > 0, TypeError, "hook.*floating"),
        (lambda g: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
@pytest.mark.parametrize("on_leaf", [False, True])
def test_a_failing_hook_changes_nothing(mode, result, error, message, on_leaf):
    def f(x):
        early, late = leaf(x), leaf(x)
        h = gd.sin(early)
        y = (h * late).sum()
        handle = (early if on_leaf else h).register_hook(result)
        with pytest.raises(error, match=message):
            y.backward()
        assert early.grad is None and late.grad is None
        assert (early * 2).requires_grad
        handle.remove()
        y.backward()
        return early.grad

    assert_allclose(mode(f)(X), X * np.cos(X))


def test_a_hook_needs_a_function_and_a_tensor_with_a_gradient():
    with pytest.raises(TypeError, match="function"):
        leaf(X).register_hook(3)
    with pytest.raises(RuntimeError, match="stop_gradient"):
        gd.to_tensor(X).register_hook(print)
