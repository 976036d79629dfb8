"""A function under a transform may update state, and does so once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import func


def by_jvps(f):
    def jacobian(x):
        basis = gd.eye(x.size).reshape(x.size, *x.shape)
        columns = func.vmap(lambda v: func.jvp(f, (x,), (v,))[1], out_axes=-1)(basis)
        return columns.reshape(*columns.shape[:-1], *x.shape)

    return jacobian


@pytest.mark.parametrize("rows", [4, 20])
@pytest.mark.parametrize("jacobian", [func.jacfwd, func.jacrev, by_jvps])
def test_batch_norm_in_training_moves_its_statistics_once(mode, rng, jacobian, rows):
    norm, x = gd.nn.BatchNorm(2), rng.normal(size=(rows, 2))
    found = mode(jacobian(norm))(x).numpy()
    deviation = np.sqrt(x.var(axis=0) + 1e-5)
    y = (x - x.mean(axis=0)) / deviation
    blocks = (np.eye(rows)[:, :, None] - (1 + y[:, None] * y) / rows) / deviation
    assert_allclose(found, np.einsum("ijc,cd->icjd", blocks, np.eye(2)), atol=1e-12)
    assert_allclose(norm.running_mean.numpy(), 0.1 * x.mean(axis=0))
    assert norm.num_batches_tracked.item() == 1


SLOPES = {
    "grad": lambda f, x: func.grad(f)(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](1.0)[0],
    "linearize": lambda f, x: func.linearize(f, x)[1](1.0),
    "taylor": lambda f, x: func.taylor(f, x, 3)[1],
    "hvp": lambda f, x: func.hvp(f, x, x),
    "laplacian": lambda f, x: func.laplacian(f)(x) * x,
    "derivative": lambda f, x: func.derivative(f)(gd.stack([x, x]))[1],
    "many outputs": lambda f, x: func.jacrev(lambda x: f(x) * gd.ones(40))(x)[7],
    "complex": lambda f, x: func.jacrev(lambda x: f(x) * 1j)(x).imag,
    "hessian": lambda f, x: func.hessian(lambda x: f(x) * gd.ones(40))(x)[7] * x,
}


@pytest.mark.parametrize("name", SLOPES)
def test_the_derivative_is_that_of_the_one_run_that_changed_the_state(mode, name):
    calls = gd.zeros(())

    def f(x):
        calls.copy_(calls + 1)
        return calls * x**2 / 2

    slope = mode(lambda x: SLOPES[name](f, x))
    assert [slope(np.array(5.0)).item() for _ in range(2)] == [5, 10]
    assert calls.item() == 2


def test_writes_that_would_lose_something_raise_and_change_nothing():
    state, weight, norm = gd.zeros(2), gd.nn.Parameter([0.0, 0.0]), gd.nn.BatchNorm(2)
    for f, reason in [
        (lambda x: state.copy_(x), "needs a gradient"),
        (gd.no_grad()(lambda x: weight.copy_(x)), "differs between examples|has a gradient for it"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            func.jacfwd(f)(np.ones(2))
    with pytest.raises(RuntimeError, match="track_running_stats"):
        func.vmap(norm)(np.ones((5, 3, 2)))
    assert state.tolist() == weight.tolist() == [0, 0] and norm.num_batches_tracked.item() == 0


def test_an_ensemble_may_bring_buffers_that_it_only_reads(mode, rng):
    norm, x = gd.nn.BatchNorm(2, eps=0.0), rng.normal(size=(4, 2))
    states = {"running_mean": rng.normal(size=(3, 2)), "weight": rng.normal(size=(3, 2))}
    ensemble = mode(lambda x: func.vmap(lambda s: func.functional_call(norm, s, x))(states))
    with pytest.raises(RuntimeError, match="writes to running_mean"):
        ensemble(x)
    norm.eval()
    expected = (x - states["running_mean"][:, None]) * states["weight"][:, None]
    assert_allclose(ensemble(x).numpy(), expected)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda net, x: func.functional_call(net, {}, (x,)), "Pass x, not"),
        (lambda net, x: func.functional_call(net, net.parameters(), x), "needs names"),
        (lambda net, x: func.grad(lambda net: net(x).sum())(net), "use functional_call"),
        (lambda net, x: func.laplacian(net)(x), "its one entry"),
    ],
)
def test_habits_with_modules_get_a_remedy(call, remedy):
    with pytest.raises(TypeError, match=remedy):
        call(gd.nn.Linear(2, 1), np.ones(2))


class Scaled(gd.nn.Module):
    def __init__(self, scale):
        self.linear = gd.nn.Linear(2, 1)
        self.register_buffer("scale", scale)

    def energy(self, x):
        return self.scale * self.linear(x)


@pytest.mark.parametrize("method", ["energy", Scaled.energy])
def test_stacked_modules_give_each_ones_values_and_gradients(method, mode, rng):
    members, x = [Scaled(float(k)) for k in (1, 2, 3)], rng.normal(size=(4, 2))
    params, buffers = gd.func.stack_module_state(members)

    def run(x):
        def one(*state):
            return gd.func.functional_call(members[0], state, x, method=method)

        y = gd.func.vmap(one)(params, buffers)
        return y, gd.grad(y, params["linear.weight"])[0]

    y, gradient = mode(run)(x)
    np.testing.assert_allclose(y.numpy(), [member.energy(x).numpy() for member in members])
    np.testing.assert_allclose(gradient.numpy(), [[k * x.sum(axis=0)] for k in (1, 2, 3)])
    assert params["linear.bias"].is_leaf and not buffers["scale"].requires_grad


def test_modules_that_differ_are_not_stacked():
    with pytest.raises(ValueError, match="modules 0 and 1 differ in weight"):
        gd.func.stack_module_state([gd.nn.Linear(2, 1), gd.nn.Linear(3, 1)])
    with pytest.raises(ValueError, match="one or more modules"):
        gd.func.stack_module_state([])
    with pytest.raises(TypeError, match="Linear has no method 'energy'"):
        gd.func.functional_call(gd.nn.Linear(2, 1), {}, method="energy")
