import numpy as np
import pytest

import gradatim as gd


def _by_grad(f, t, order):
    t = gd.to_tensor(t, stop_gradient=False)
    series = [f(t)]
    for _ in range(order):
        series += gd.grad(series[-1], t, create_graph=True)
    return gd.stack(series).detach()


def _by_tangents(f, t, order):
    series = [f(t)]
    for _ in range(order):
        f = lambda t, f=f: gd.func.jvp(f, (t,), (gd.ones_like(t),))[1]  # noqa: E731
        series.append(f(t))
    return gd.stack(series)


@pytest.fixture(params=["reverse", "forward", "compiled Taylor"])
def series(request):
    """Gives the value of a scalar function and its derivatives up to some order, in one mode."""

    def run(f, t, order):
        way = _by_tangents if request.param == "forward" else _by_grad
        if request.param == "compiled Taylor":
            way = gd.jit(way, backend="numpy", static_argnums=(0, 2))
        return way(f, gd.to_tensor(np.float64(t)), order).numpy()

    return run
