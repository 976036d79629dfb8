"""Loops and branches give what the same code gives when Python runs it, in every mode."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
from unrolled import POINTS, PROGRAMS, Python, assert_close

import gradatim as gd
from gradatim import func
from gradatim.control import passes, running

X, V = POINTS[0], np.array([0.5, -1.0, 2.0])
each_program = pytest.mark.parametrize("program", PROGRAMS)


def on_the_tape(f, x, order):
    """The value, the gradient, and gradients of its product with V."""
    x = gd.variable(x)
    found = [f(x)]
    for _ in range(order):
        y = found[-1] if found[-1].ndim == 0 else gd.sum(found[-1] * V)
        found += gd.grad(y, x, create_graph=True)
    return found


@functools.cache
def expected(program, point=0, order=3):
    return [
        y.numpy() for y in on_the_tape(functools.partial(program, Python), POINTS[point], order)
    ]


def flowing(program):
    return functools.partial(program, func)


@each_program
def test_eagerly_in_reverse(program):
    assert_close(on_the_tape(flowing(program), X, 2), expected(program)[:3])


@each_program
def test_compiled_to_the_third_order(program):
    compiled = gd.jit(lambda x: on_the_tape(flowing(program), x, 3), backend="numpy")
    for point in (0, 1):
        assert_close(compiled(POINTS[point]), expected(program, point))


@each_program
def test_forward_and_mixed(program):
    f, (value, *gradients) = flowing(program), expected(program)
    assert_close(func.jvp(f, (X,), (V,)), [value, gradients[0] @ V])
    assert_close(func.jvp(func.grad(f), (X,), (V,))[1], gradients[1])
    assert_close(func.grad(lambda x: func.jvp(f, (x,), (V,))[1])(X), gradients[1])
    assert_close(func.derivative(lambda t: f(X + t * V), 3)(0.0), gradients[2] @ V)


@each_program
def test_under_vmap(program):
    f = flowing(program)
    values, gradients = map(
        np.stack, zip(*[expected(program, i)[:2] for i in range(3)], strict=True)
    )
    assert_close(func.vmap(func.value_and_grad(f))(POINTS), [values, gradients])
    assert_close(func.grad(lambda x: gd.sum(func.vmap(f)(x)))(POINTS), gradients)


@each_program
def test_with_almost_no_memory(program, monkeypatch):
    monkeypatch.setattr(passes, "BUDGET_BYTES", 0)
    monkeypatch.setattr(running, "BUDGET_BYTES", 0)
    second = func.grad(lambda x: func.grad(flowing(program))(x) @ V)
    assert_close(gd.jit(second, backend="numpy")(X), expected(program)[2])


@pytest.mark.parametrize(
    ("backend", "programs"),
    [("native", PROGRAMS[:6]), ("jax", PROGRAMS[1:6]), ("torch", PROGRAMS[3::2])],
)
def test_on_each_backend(backend, programs):
    compiled = gd.jit(lambda x: [on_the_tape(flowing(f), x, 1) for f in programs], backend=backend)
    assert_close(compiled(X), [expected(f)[:2] for f in programs])


@each_program
def test_in_a_saved_program(program, tmp_path):
    with gd.static.program_guard(gd.static.Program()) as recorded:
        x = gd.static.data("x", [3], "float64")
        x.stop_gradient = False
        y = program(func, x)
        fetches = [y, *gd.static.gradients(y, x)]
    gd.prim.orig2prim(recorded)
    gd.prim.prim2orig(recorded)
    gd.static.save(recorded, tmp_path / "program", fetches)
    loaded, fetches = gd.static.load(tmp_path / "program")
    found = gd.static.Executor(backend="numpy").run(loaded, {"x": X}, fetches)
    assert_close(found, expected(program)[:2])


@pytest.mark.parametrize("program", PROGRAMS[:-1])
def test_in_onnx(program, tmp_path):
    path = tmp_path / "model.onnx"
    gd.export.to_onnx(lambda x: on_the_tape(flowing(program), x, 1), (X,), path, fixed_argnums=0)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for point in (0, 1):
        assert_close(session.run(None, {"x": POINTS[point]}), expected(program, point)[:2])
