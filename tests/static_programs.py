"""What the tests of static programs share."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.ir import check, graph_of


@pytest.fixture(params=["prim on", "prim off"])
def switch(request):
    if request.param == "prim off":
        gd.prim.disable_prim()
    yield
    gd.prim.enable_prim()


@pytest.fixture
def without_prim():
    gd.prim.disable_prim()
    yield
    gd.prim.enable_prim()


@pytest.fixture
def program():
    """A program that is being recorded."""
    with gd.static.program_guard(gd.static.Program()) as guarded:
        yield guarded


def variable(name, shape):
    x = gd.static.data(name, shape, "float64")
    x.stop_gradient = False
    return x


def run(program, fetch_list, backend="numpy", **feed):
    return gd.static.Executor(backend).run(program, feed, fetch_list)


def names(program):
    return [op.type for op in program.ops]


def assert_close(got, expected, rtol=1e-11):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-13)
        assert a.shape == np.shape(b)


def assert_every_spelling_gives(program, fetch_list, expected, rtol=1e-11, **feed):
    """Run a program as it is, in primitives, in operators and in primitives again."""
    program = program.clone()
    assert_close(run(program, fetch_list, **feed), expected, rtol)
    for transform in (gd.prim.orig2prim, gd.prim.prim2orig, gd.prim.orig2prim):
        transform(program)
        check(graph_of(program))
        assert all(n.endswith("_p") == (transform is gd.prim.orig2prim) for n in names(program))
        assert_close(run(program, fetch_list, **feed), expected, rtol)
