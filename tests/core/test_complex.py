import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import gradatim as gd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 3))
Z, W = (RNG.normal(size=(4, 3)) + 1j * RNG.normal(size=(4, 3)) for _ in range(2))

FUNCTIONS = {
    "holomorphic": lambda xp, z, x: xp.tanh(z * z) / (x + 3j),
    "parts": lambda xp, z, x: xp.real(z) ** 3 * xp.imag(z * x) * xp.conj(z),
    "product": lambda xp, z, x: xp.sin(z @ xp.conj(z).T) @ (x * 1j),
    "selection": lambda xp, z, x: xp.where(x > 0, xp.exp(z * x), xp.sqrt(z) * x),
}


def _three_orders(xp, grad, f, z, x, w):
    """Return gradients for a complex and a real input. Each order is seeded with complex `w`."""
    found, y = [], f(xp, z, x)
    for _ in range(3):
        dz, dx = grad(y, [z, x], w, create_graph=True)
        found += [dz.detach(), dx.detach()]
        y = dz * dx
    return found


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_of_each_order_are_pytorchs(mode, name):
    def ours(z, x):
        z, x = (gd.to_tensor(a, stop_gradient=False) for a in (z, x))
        return _three_orders(gd, gd.grad, FUNCTIONS[name], z, x, W)

    z, x = (torch.tensor(a, requires_grad=True) for a in (Z, X))
    expected = _three_orders(torch, torch.autograd.grad, FUNCTIONS[name], z, x, torch.tensor(W))
    for found, wanted in zip(mode(ours)(Z, X), expected, strict=True):
        assert_allclose(found.numpy(), wanted.resolve_conj().numpy(), rtol=1e-9, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_transforms_are_pytorchs(mode, name):
    def both(xp, z, x, w):
        def f(z, x):
            return FUNCTIONS[name](xp, z, x)

        return xp.func.jvp(f, (z, x), (w, x))[1], *xp.func.vjp(f, z, x)[1](w)

    z, x, w = map(torch.tensor, (Z, X, W))
    theirs = torch.autograd.functional
    expected = [
        theirs.jvp(lambda *a: FUNCTIONS[name](torch, *a), (z, x), (w, x))[1],
        *theirs.vjp(lambda *a: FUNCTIONS[name](torch, *a), (z, x), w)[1],
    ]
    for found, wanted in zip(mode(lambda *a: both(gd, *a))(Z, X, W), expected, strict=True):
        assert_allclose(found.numpy(), wanted.resolve_conj().numpy(), rtol=1e-10, strict=True)


def test_a_static_program_gives_the_direction_of_steepest_ascent():
    program = gd.static.Program()
    with gd.static.program_guard(program):
        z = gd.static.data("z", [None, 3], "complex128")
        z.stop_gradient = False
        (dz,) = gd.static.gradients([gd.sum(gd.real(z * gd.conj(z)))], [z])
    (found,) = gd.static.Executor().run(program, feed={"z": Z}, fetch_list=[dz])
    assert_allclose(found, 2 * Z)


def test_taylor_mode_carries_a_complex_wave_with_a_complex_seed():
    @gd.jit
    def second(points):
        x = gd.to_tensor(points, stop_gradient=False)
        (dx,) = gd.grad(gd.exp(2j * x), x, W[:, :1], create_graph=True)
        return gd.grad(dx, x)[0]

    points = X[:, :1]
    assert "reverse" not in second.explain(points)
    assert_allclose(second(points), np.real(W[:, :1].conj() * -4 * np.exp(2j * points)))


def test_a_complex_output_needs_a_seed():
    x = gd.to_tensor(X, stop_gradient=False)
    for ask in (lambda y: gd.grad(y, x), gd.Tensor.backward):
        with pytest.raises(TypeError, match="real part alone"):
            ask(gd.sum(1j * x))


def test_no_imaginary_part_is_dropped_silently():
    x, z = gd.to_tensor(X, stop_gradient=False), gd.to_tensor(Z)
    for drop in (
        lambda: z.astype("float64"),
        lambda: gd.to_tensor(Z, "float64"),
        lambda: gd.zeros(Z.shape).copy_(z),
        lambda: gd.grad(x * 2, x, z),
    ):
        with pytest.raises(TypeError, match="complex128"):
            drop()


def test_a_traced_float_stays_a_scalar_when_it_turns_complex(mode):
    found = mode(lambda z, dt: z * (1j * dt))(Z.astype("complex64"), 0.5)
    assert_allclose(found.numpy(), Z.astype("complex64") * 0.5j, strict=True)


def test_large_complex_work_gives_numpys_values(mode):
    z = np.tile(Z, (4096, 1))
    assert_allclose(mode(lambda z: gd.tanh(z.real) * z + z.imag)(z), np.tanh(z.real) * z + z.imag)


def test_polar_form_has_pytorchs_gradient_at_the_origin_too(mode):
    def loss(xp, z):
        return xp.sum(xp.angle(z) + xp.abs(z) ** 3)

    points = np.append(Z, 0)
    z = torch.tensor(points, requires_grad=True)
    found = mode(gd.func.grad(lambda z: loss(gd, z)))(points)
    assert_allclose(found, torch.autograd.grad(loss(torch, z), z)[0].resolve_conj().numpy())


def test_a_write_to_a_part_goes_through_or_raises():
    x = gd.zeros(2)
    x.real[0] = 1
    assert x.tolist() == [1, 0]
    with pytest.raises(ValueError, match="no imaginary part"):
        x.imag[0] = 1
