"""Random programs of views and writes give NumPy's values, and its derivatives, in every mode."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from view_programs import program, run, score, start

import gradatim as gd
from gradatim.ops import indexing

MORE = int(os.environ.get("VIEW_PROGRAMS", "1"))


def in_numpy(x, lines):
    return score(run(lines, start(x), np), np)


def slope(x, lines, direction):
    """Return a directional derivative by the complex step, which is exact to rounding."""
    return in_numpy(x + 1e-30j * direction, lines).imag / 1e-30


def check(x, lines, value, gradient):
    direction = np.sin(np.arange(x.size) + 1.0).reshape(x.shape)
    message = "\n".join(lines)
    assert_allclose(value.item(), in_numpy(x, lines), 1e-9, 1e-9, err_msg=message)
    found = (np.asarray(gradient) * direction).sum()
    assert_allclose(found, slope(x, lines, direction), 1e-8, 1e-8, err_msg=message)


def with_gradient(lines):
    def function(x):
        x = gd.variable(x)
        y = score(run(lines, start(x), gd), gd)
        return y.detach(), gd.grad(y, x)[0]

    return function


@pytest.mark.parametrize("share", [1, indexing._SMALL_SHARE])
def test_eagerly(monkeypatch, share):
    monkeypatch.setattr(indexing, "_SMALL_SHARE", share)
    for seed in range(share, share + 15 * MORE):
        x, lines = program(seed)
        check(x, lines, *with_gradient(lines)(x))


def test_without_gradients():
    for seed in range(40 * MORE):
        x, lines = program(seed, 40)
        expected, found = run(lines, start(x), np), run(lines, start(gd.to_tensor(x)), gd)
        for name, array in expected.items():
            assert_allclose(found[name], array, 1e-9, 1e-9, err_msg="\n".join(lines), strict=True)


def test_second_derivatives(monkeypatch):
    monkeypatch.setattr(indexing, "_SMALL_SHARE", 1)
    for seed in range(6 * MORE):
        points, lines = program(seed, 16)
        a, b = np.random.default_rng(seed).normal(size=(2, *points.shape))
        x = gd.variable(points)
        (first,) = gd.grad(score(run(lines, start(x), gd), gd), x, create_graph=True)
        (second,) = gd.grad((first * a).sum(), x)
        ahead, behind = (slope(points + h * b, lines, a) for h in (1e-7, -1e-7))
        assert_allclose((second * b).sum(), (ahead - behind) / 2e-7, 1e-5, 1e-5)


def static(function):
    def ran(x):
        with gd.static.program_guard(recorded := gd.static.Program()):
            fetches = function(gd.static.data("x", x.shape, x.dtype))
        return gd.static.Executor("numpy").run(recorded, {"x": x}, list(fetches))

    return ran


def mapped(function):
    return lambda x: [y[1] for y in gd.func.vmap(function)(np.stack([2 * x, x]))]


@pytest.mark.parametrize(
    ("wrap", "seeds"),
    [
        (lambda function: gd.jit(function, backend="numpy"), 6),
        (gd.jit, 1),
        (static, 3),
        (mapped, 3),
    ],
    ids=["numpy", "native", "static", "vmap"],
)
def test_recorded(wrap, seeds):
    for seed in range(100, 100 + seeds * MORE):
        x, lines = program(seed, 16)
        check(x, lines, *wrap(with_gradient(lines))(x))


@pytest.mark.parametrize("captured", [False, True], ids=["arguments", "captured"])
def test_views_that_cross_into_and_out_of_a_compiled_function(captured):
    for seed in range(200, 200 + 8 * MORE):
        points, lines = program(seed, 21)
        x = gd.variable(points)
        outside = run(lines[:7], start(x), gd)
        if captured:
            middle = gd.jit(lambda: run(lines[7:14], dict(outside), gd), "numpy", strict=True)  # noqa: B023
            returned = middle()
        else:
            middle = gd.jit(lambda given: run(lines[7:14], given, gd), "numpy", strict=True)  # noqa: B023
            returned = middle(outside)
        y = score(run(lines[14:], returned, gd), gd)
        check(points, lines, y, gd.grad(y, x)[0])


def test_views_that_a_transform_reaches():
    for seed in range(300, 300 + 8 * MORE):
        x, lines = program(seed, 16)
        outside = run(lines[:8], start(gd.to_tensor(x)), gd)

        def middle(scale, lines=lines, outside=outside):
            return scale * score(run(lines[8:], dict(outside), gd), gd)

        before = run(lines[:8], start(x), np)
        expected = score(run(lines[8:], dict(before), np), np)
        mapping = gd.func.vmap(middle)
        found = (gd.jit(mapping, "numpy") if seed % 2 else mapping)(np.ones(2))
        assert_allclose(found, [expected] * 2, 1e-9, 1e-9, err_msg="\n".join(lines))
        for name, array in before.items():
            assert_allclose(outside[name], array, 1e-9, 1e-9, err_msg="\n".join(lines))
