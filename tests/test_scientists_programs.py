"""Losses from the literature, written once for PyTorch and gradatim: all gradients must agree."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from numpy.testing import assert_allclose

import gradatim as gd

ROWS = 37
GRADATIM = SimpleNamespace(
    leaf=lambda x: gd.to_tensor(x, stop_gradient=False),
    grad=lambda y, x: gd.grad(y.sum(), x, create_graph=True),
)
PYTORCH = SimpleNamespace(
    leaf=lambda x: x.detach().requires_grad_(),
    grad=lambda y, x: torch.autograd.grad(y.sum(), x, create_graph=True),
)


def mlp(xp, weights, x):
    first, bias, last = weights
    return xp.tanh(x @ first + bias) @ last


def partial(d, u, x, *axes):
    for axis in axes:
        u = d.grad(u, x)[0][:, axis]
    return u


def jacobian(xp, d, u, x):
    flat = u.reshape(len(u), -1)
    return xp.stack([d.grad(column, x)[0] for column in flat.T], axis=1).reshape(*u.shape, -1)


def stress_from_a_strain_energy(xp, d, w, x):
    deformation = jacobian(xp, d, x + 0.1 * mlp(xp, w, x)[:, :2], x)
    log_volume = xp.log(xp.linalg.det(deformation))
    energy = (deformation**2).sum((1, 2)) / 2 - log_volume + log_volume**2
    (stress,) = d.grad(energy, deformation)
    return (xp.einsum("nijj->ni", jacobian(xp, d, stress, x)) ** 2).mean()


def christoffel_symbols_of_a_metric(xp, d, w, x):
    root = 0.2 * mlp(xp, w, x).reshape(-1, 2, 2) + xp.eye(2, dtype=x.dtype)
    metric = root @ root.mT
    slopes = jacobian(xp, d, metric, x)
    lowered = slopes + slopes.mT - xp.einsum("njkl->nljk", slopes)
    symbols = xp.einsum("nil,nljk->nijk", xp.linalg.inv(metric), lowered) / 2
    return (xp.einsum("nijki->njk", jacobian(xp, d, symbols, x)) ** 2).mean()


def schroedinger_in_complex_numbers(xp, d, w, x):
    real, imag, *_ = mlp(xp, w, x).T

    def psi(*axes):
        return partial(d, real, x, *axes) + 1j * partial(d, imag, x, *axes)

    return (abs(1j * psi(1) + psi(0, 0) / 2 + abs(psi()) ** 2 * psi()) ** 2).mean()


def through_a_step_of_gradient_descent(xp, d, w, x):
    def misfit(weights):
        u = mlp(xp, weights, x)[:, 0]
        return ((partial(d, u, x, 0, 0) + u - 1) ** 2).mean()

    return misfit([a - 0.05 * g for a, g in zip(w, d.grad(misfit(w), w), strict=True)])


def flow_with_its_exact_trace(xp, d, w, x):
    change = 0
    for _ in range(3):
        velocity = mlp(xp, w, x)[:, :2]
        change = change - xp.einsum("nii->n", jacobian(xp, d, velocity, x)) / 3
        x = x + velocity / 3
    return ((x**2).sum(1) / 2 + change).mean()


def forces_from_a_neighbour_list(xp, d, w, x):
    centres = xp.arange(3 * ROWS) // 3
    neighbours = (centres + 1 + xp.arange(3 * ROWS) % 3) % ROWS
    r = xp.linalg.norm(x[centres] - x[neighbours], axis=1)
    messages = mlp(xp, w, xp.stack([r, xp.exp(-r)], axis=1))
    atoms = xp.index_add(xp.zeros((ROWS, 4), dtype=x.dtype), 0, centres, messages)
    return (d.grad(xp.sin(atoms), x)[0] ** 2).mean()


def separable_by_forward_mode(xp, d, w, x):
    def field(a):
        return mlp(xp, w, a) @ mlp(xp, w, x[:5]).T

    def slope(f):
        return lambda a: xp.func.jvp(f, (a,), (xp.ones_like(a),))[1]

    return ((slope(slope(field))(x) + field(x)) ** 2).mean()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "loss",
    [
        stress_from_a_strain_energy,
        christoffel_symbols_of_a_metric,
        schroedinger_in_complex_numbers,
        through_a_step_of_gradient_descent,
        flow_with_its_exact_trace,
        forces_from_a_neighbour_list,
        separable_by_forward_mode,
    ],
)
def test_the_loss_and_its_gradients_are_pytorchs(loss, rng):
    arrays = [rng.normal(0, 0.6, shape) for shape in [(ROWS, 2), (2, 5), (5,), (5, 4)]]

    def run(xp, d, x, *weights):
        weights = [d.leaf(weight) for weight in weights]
        value = loss(xp, d, weights, d.leaf(x))
        return [result.detach() for result in (value, *d.grad(value, weights))]

    def ours(*args):
        return run(gd, GRADATIM, *args)

    with gd.static.program_guard(gd.static.Program()) as program:
        fetches = ours(gd.static.data("x", [ROWS, 2]), *arrays[1:])
    static = gd.static.Executor("numpy").run(program, {"x": arrays[0]}, fetches)
    expected = run(torch, PYTORCH, *map(torch.tensor, arrays))
    found = [*ours(*arrays), *gd.jit(ours)(*arrays), *static]
    for value, reference in zip(found, itertools.cycle(expected)):
        assert_allclose(value, reference.numpy(), rtol=1e-9, atol=1e-12)
