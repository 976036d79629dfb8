"""Where JAX and PyTorch, left to themselves, give other results than NumPy does."""

import functools

import edge_values
import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

import gradatim as gd
from gradatim.backends.engine import Engine

LACKING = {"jax": "bessel_i bessel_j erfcx", "torch": "bessel_i bessel_j gamma"}
pytestmark = pytest.mark.parametrize("backend", LACKING)


@pytest.fixture
def jit(backend):
    return functools.partial(gd.jit, backend=backend, device="cpu")


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "int64", "int8", "uint8"])
def test_each_elementwise_primitive(jit, backend, dtype):
    edge_values.check(lambda function, *args: jit(function)(*args), dtype, LACKING[backend])


def test_integers_have_no_negative_powers(jit):
    with pytest.raises(ValueError, match="negative integer powers"):
        jit(gd.pow)(np.array([2, 2]), np.array([1, -1]))


def test_quotients_are_not_regrouped(jit):
    x, y = np.float32([1e30, 0]), np.float32([1e20, 1e-30])
    assert_allclose(jit(lambda x, y: x / y / y)(x, y).numpy(), [1e-10, 0], rtol=1e-6)


def test_nan_sorts_last_in_a_search(jit):
    table, values = np.array([1, np.inf, np.nan, np.nan]), np.array([0, 2, np.inf, np.nan])
    for side in ("left", "right"):
        found = jit(functools.partial(gd.searchsorted, side=side))(table, values)
        assert_array_equal(found.numpy(), np.searchsorted(table, values, side))


def test_a_solver_that_fails_leaves_no_plausible_entries(jit):
    solve = jit(lambda a: (gd.linalg.cholesky(a), gd.linalg.inv(a)))
    assert all(gd.isnan(x).all() for x in solve(np.diag([1.0, 0.0, 2.0, 3.0, 4.0])))


def test_the_exponential_keeps_its_digits_at_every_norm(jit):
    expm, generator = jit(gd.linalg.expm), np.array([[0.3, -0.6], [0.7, 0.4]])
    for scale in (0, 1e-3, 0.045, 0.25, 1, 5, 10, 21):
        with mpmath.workdps(40):
            exact = np.array(mpmath.expm(mpmath.matrix(scale * generator)).tolist(), float)
        assert_allclose(expm(scale * generator).numpy(), exact, 0, 2e-14 * abs(exact).max())


class _Dtypes(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.append(str(getattr(result, "dtype", "")).replace("float", "f"))
        return result


def _trained_in_float32(wrap):
    gd.seed(0)
    net, schedule = gd.nn.MLP([2, 5, 1], dtype="float32"), gd.optim.schedules.cosine(9)
    adam = gd.optim.AdamW(net.parameters(), 0.01, schedule=schedule, clip_norm=0.1, clip_value=0.2)

    @wrap
    def step(points, weight):
        x = gd.variable(points)
        u = net(x)
        return adam.minimize(weight * gd.mean((gd.calculus.laplacian(u, x) - u) ** 2) + gd.var(u))

    points = gd.random.uniform(-1, 1, (9, 2), "float32")
    return gd.tree.ravel([[step(points, 0.5 + k) for k in range(4)], net.parameters()])[0].numpy()


def test_a_float32_step_sends_no_float64_and_its_scalars_go_together(jit, backend, monkeypatch):
    expected = _trained_in_float32(lambda step: step)
    jit(lambda: None)
    (kind,) = [kind for kind in Engine.__subclasses__() if kind.name == backend]
    sent, seen, put, compile = [], [], kind.put, jax.stages.Lowered.compile
    monkeypatch.setattr(kind, "put", lambda self, x: sent.append(x) or put(self, x))
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self: seen.append(self.as_text()) or compile(self)
    )
    with _Dtypes(seen):
        assert_allclose(_trained_in_float32(jit), expected, rtol=1e-5, atol=1e-7)
    assert "f32" in "".join(seen) and "f64" not in "".join(seen)
    assert np.dtype("float64") not in {x.dtype for x in sent}
    assert [x.ndim for x in sent[-3:]] == [1, 1, 1]
