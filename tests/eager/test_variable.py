"""`gd.variable` keeps the history that a new leaf would cut."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd


def test_the_gradient_through_an_integrator_of_a_hamiltonian(mode):
    stiffness, h, steps = gd.variable(2.0), 0.1, 5

    def field(state):
        state = gd.variable(state)
        energy = (stiffness * state[0] ** 2 + state[1] ** 2) / 2
        (slope,) = gd.grad(energy, state, create_graph=True)
        return gd.stack([slope[1], -slope[0]])

    @mode
    def gradient(state):
        for _ in range(steps):
            state = state + h * field(state)
        return gd.grad(state[0], stiffness)[0]

    # The complex step, through the powers of Euler's matrix.
    euler = np.array([[1, h], [-h * (2 + 1e-30j), 1]])
    expected = np.linalg.matrix_power(euler, steps)[0, 0].imag / 1e-30
    assert_allclose(gradient(np.array([1.0, 0.0])).item(), expected, rtol=1e-13)


def test_points_scaled_by_a_learned_radius(mode):
    radius = gd.variable(2.0)

    @mode
    def gradient(points):
        x = gd.variable(radius * points)
        (slope,) = gd.grad(x**3, x, create_graph=True)
        (curvature,) = gd.grad(slope, x, create_graph=True)
        return gd.grad(gd.sum(curvature**2), radius)[0]

    assert gradient(np.array([1.0, 2.0])).item() == 72 * 2 * 5


def test_it_is_a_variable_of_its_own_and_gets_a_grad(mode):
    w = gd.variable(3.0)

    @mode
    def function():
        x = gd.variable(w, "float32")
        (x * w).backward()
        return x.grad

    found = function()
    assert (found.item(), found.dtype, w.grad.item()) == (3, gd.float32, 6)


def test_it_is_a_leaf_where_there_is_no_history_to_keep():
    computed = 2 * gd.variable(1.0)
    with gd.no_grad():
        made = [gd.variable(computed), gd.to_tensor(computed, stop_gradient=False)]
    made += [gd.variable([1.0]), gd.to_tensor(gd.variable(1.0), "float32", stop_gradient=False)]
    assert all(x.is_leaf and x.requires_grad for x in made)
    with pytest.raises(TypeError, match="floating-point"):
        gd.variable([1, 2])


def cut(x):
    return gd.to_tensor(x, stop_gradient=False)


@pytest.mark.parametrize(
    "use",
    [
        cut,
        lambda t: cut([t, t]),
        gd.jit(cut),
        gd.func.vmap(cut),
        lambda t: gd.func.vmap(lambda x: x * cut(t))(np.ones(3)),
        lambda t: gd.func.jvp(cut, (t,), (t,)),
    ],
)
def test_a_new_leaf_of_a_computed_tensor_is_refused(use):
    with pytest.raises(ValueError, match=r"gd\.variable\(t\).*t\.detach\(\)"):
        use(2 * gd.variable([1.0, 2.0]))
