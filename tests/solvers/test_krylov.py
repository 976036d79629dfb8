"""`cg` and `gmres`, against dense solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import func
from gradatim.solvers import cg, gmres

both = pytest.mark.parametrize("solver", [cg, gmres])


@both
def test_a_transposed_solve_inherits_no_scale_guess_or_limit(solver):
    def total(b):
        return 1e-200 * gd.sum(
            solver(lambda x: np.array([1.0, 2.0]) * x, b, [1, 0.5] * b, 1e-10, 0)
        )

    for b in (np.array([3.0, 5.0]), np.zeros(2)):
        assert_allclose(func.grad(total)(gd.asarray(b)), [1e-200, 0.5e-200], rtol=1e-10)


@both
def test_second_derivatives_for_the_matrix_and_the_right_side(solver, rng):
    m, w = rng.normal(size=(2, 4, 4))
    m = m @ m.T if solver is cg else m

    def loss(solve, p):
        a = m + gd.diag(3 + p * p)
        return gd.sum(w[0] * solve(a, gd.sin(p)) ** 2)

    def iterative(a, b):
        return solver(lambda x: a @ x, b, preconditioner=lambda r: r / gd.diag(a))

    p = rng.normal(size=4)
    expected = func.hessian(lambda p: loss(gd.linalg.solve, p))(p)
    gradient = func.grad(lambda p: loss(iterative, p))
    assert_allclose(func.jacrev(gradient)(p), expected, atol=1e-9)
    assert_allclose(func.jacfwd(gradient)(p), expected, atol=1e-9)


@both
def test_complex_nests_in_single_precision(solver):
    a, b = np.array([[2, 1j], [-1j, 3]], "complex64"), np.array([1, 2j], "complex64")
    x = solver(lambda x: {"z": a @ x["z"], "r": 4 * x["r"]}, {"z": b, "r": 1.0})
    assert x["z"].dtype == "complex64"
    assert_allclose([*x["z"].numpy(), x["r"].item()], [*np.linalg.solve(a, b), 0.25], atol=1e-6)


def test_gmres_lengthens_cycles_that_stagnate():
    b = np.eye(80)[0]
    assert_allclose(gmres(lambda x: gd.roll(x, 1), b), np.roll(b, -1), atol=1e-12)
    with pytest.raises(
        RuntimeError, match=r"After 10 steps the relative residual is 1\. .*restart"
    ):
        gmres(lambda x: gd.roll(x, 1), b, restart=10)


def test_the_residual_may_stop_at_its_rounding():
    def differences(x):
        padded = gd.pad(x, (1, 1))
        return 2 * x - padded[2:] - padded[:-2]

    mode = np.sin(np.pi * np.arange(1, 500) / 500)
    x = cg(differences, mode, rtol=1e-16)
    assert_allclose(x, mode / (4 * np.sin(np.pi / 1000) ** 2), rtol=1e-10)


@both
def test_a_singular_example_is_named(solver, mode):
    solve = mode(func.vmap(lambda d: solver(lambda x: d * x, np.ones(2))))
    with pytest.raises(RuntimeError, match=r"relative residual is .* example 1 of vmap"):
        solve(np.array([[1.0, 2.0], [1.0, 0.0]]))


def test_a_preconditioner_may_be_a_callback():
    a = np.array([[2.0, 1.0], [0.0, 4.0]])

    def first(b):
        return gmres(lambda x: a @ x, b, preconditioner=lambda r: func.callback(np.flip, r, r))[0]

    assert_allclose(func.grad(first)(np.ones(2)), [1 / 2, -1 / 8], rtol=1e-10)
