"""Solvers inside other things: one another, loops, saved programs and other engines."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim import func, static
from gradatim.solvers import odeint, root


def square_root(a):
    return root(lambda x: x * x - a, 1.0)


def decayed(k):
    return odeint(lambda t, y: -k * y, 1.0, [0.0, 1.0])[-1]


def test_shooting():
    assert_allclose(root(lambda k: decayed(k) - 0.5, 1.0), np.log(2), rtol=2e-6)


def test_a_failure_inside_a_compiled_loop_needs_no_host_call():
    chain = gd.jit(lambda a: func.fori_loop(0, 3, lambda _, a: square_root(a) - 2, a))
    assert_allclose(chain(1156.0), np.sqrt(np.sqrt(32) - 2) - 2, rtol=1e-10)
    assert "Python" not in chain.explain(1156.0)
    with pytest.raises(RuntimeError, match="root: "):
        chain(1.0)


@pytest.mark.parametrize(
    ("f", "slope"), [(square_root, lambda a: a**-0.5 / 2), (decayed, lambda k: -np.exp(-k))]
)
def test_the_examples_of_vmap_count_as_rows(f, slope):
    def slopes(points):
        x = gd.variable(points)
        return gd.calculus.partial(func.vmap(f)(x[:, 0]), x, 0)

    points = np.array([[2.0], [0.5]])
    assert_allclose(gd.jit(slopes, backend="numpy")(points), slope(points[:, 0]), rtol=2e-6)


def test_a_saved_program_solves_and_fails(tmp_path):
    with static.program_guard(program := static.Program()):
        a = static.data("a", [None], "float64")
        a.stop_gradient = False
        y = func.vmap(square_root)(a)
        static.save(program, tmp_path / "file", [y, *gd.grad(y.sum(), a)])
    program, fetches = static.load(tmp_path / "file")

    def run(a):
        return static.Executor().run(program, feed={"a": np.array(a)}, fetch_list=fetches)

    assert_allclose(run([4.0, 9.0]), [[2, 3], [1 / 4, 1 / 6]], rtol=1e-10)
    with pytest.raises(RuntimeError, match="example 1 of vmap"):
        run([4.0, -1.0])


@pytest.mark.parametrize("engine", ["jax", "onnx"])
def test_other_engines_solve_and_fail(engine, tmp_path):
    slope, error = func.vmap(func.grad(square_root)), RuntimeError
    if engine == "onnx":
        gd.export.to_onnx(lambda a: slope(a), (np.ones(1),), tmp_path / "file.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "file.onnx")
        run, error = lambda a: session.run(None, {"a": a})[0], Exception
    else:
        run = gd.jit(slope, backend=engine)
    assert_allclose(run(np.array([4.0])), [1 / 4], rtol=1e-10)
    with pytest.raises(error, match="root: it is stuck"):
        run(np.array([-1.0]))


def test_a_function_with_no_forward_mode():
    clipped = func.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (gd.clip(g, -9, 9),))
    assert func.grad(lambda k: root(lambda x: k * clipped(x) - 1, 1.0))(2.0) == -1 / 4
    with pytest.raises(TypeError, match="custom_jvp there, or method='rk4'"):
        func.grad(lambda k: odeint(lambda t, y: k * clipped(y), 1.0, [0, 1])[1])(1.0)
