import mpmath
import numpy as np
import pytest

from gradatim import primitives as p
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.target import Target, host
from gradatim.ir import Graph, array_type, placeholder

REFERENCES = {
    p.exp: mpmath.exp,
    p.log: mpmath.log,
    p.sin: mpmath.sin,
    p.cos: mpmath.cos,
    p.tanh: mpmath.tanh,
    p.sech2: lambda x: mpmath.sech(x) ** 2,
}
TARGETS = [host()]
if host().triple.startswith("x86"):
    TARGETS.append(Target(host().triple, "x86-64", ""))


def natively(function, x, target):
    node = placeholder(array_type(x.shape, x.dtype))
    return NativeProgram(Graph((node,), (function(node),)), target)(x)[0]


def samples(function, dtype, rng):
    info = np.finfo(dtype)
    low, high = np.log(float(info.smallest_subnormal)), np.log(float(info.max)) - 1e-3
    magnitudes = np.exp(rng.uniform(low, high, 600))
    if function is p.log:
        return np.concatenate([magnitudes, rng.uniform(0.5, 2, 900), 1 + rng.normal(0, 1e-5, 99)])
    parts = [rng.uniform(-1, 1, 900), rng.uniform(-20, 20, 900), rng.uniform(low, high, 600)]
    if function in (p.sin, p.cos):
        parts += [magnitudes, rng.integers(1, 600_000, 500) * (np.pi / 2), np.arange(99) * np.pi]
    else:
        parts += [magnitudes[magnitudes < 1], np.linspace(low, low + 40, 99) / 2]
    return np.concatenate(parts)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", REFERENCES, ids=str)
def test_is_within_four_ulps_over_the_whole_range(function, dtype, target, rng):
    x = samples(function, dtype, rng).astype(dtype)
    with mpmath.workprec(120):
        exact = [REFERENCES[function](mpmath.mpf(float(value))) for value in x]
        ulps = np.spacing(np.abs(np.array([float(value) for value in exact]).astype(dtype)))
        pairs = zip(natively(function, x, target).tolist(), exact, ulps.tolist(), strict=True)
        errors = np.array([float(abs(got - want) / ulp) for got, want, ulp in pairs])
    assert errors.max() <= 4, x[errors.argmax()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", REFERENCES, ids=str)
def test_special_values_follow_numpy(function, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -1.0, 1e4, -1e4] * 5, dtype)
    with np.errstate(all="ignore"):
        want = function.function(x)
    got = natively(function, x, host())
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
