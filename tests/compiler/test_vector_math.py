import itertools

import mpmath
import numpy as np
import pytest

from gradatim import primitives as p
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.target import Target, host
from gradatim.ir import Graph, array_type, placeholder

_SAME_NAME = "exp expm1 log log1p log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
UNARY = {
    **{getattr(p, name): getattr(mpmath, name) for name in _SAME_NAME.split()},
    p.sech2: lambda x: mpmath.sech(x) ** 2,
    p.exp2: lambda x: 2**x,
    p.log2: lambda x: mpmath.log(x, 2),
    p.cbrt: lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    p.logistic: mpmath.sigmoid,
    p.logistic_slope: lambda x: mpmath.sech(x / 2) ** 2 / 4,
    p.tanh_half: lambda x: mpmath.tanh(x / 2),
    p.softplus: lambda x: mpmath.log1p(mpmath.exp(x)),
}
BINARY = {
    p.atan2: mpmath.atan2,
    p.hypot: mpmath.hypot,
    p.pow_: mpmath.power,
    p.logaddexp: lambda a, b: max(a, b) + mpmath.log1p(mpmath.exp(-abs(a - b))),
    p.over_hypot: lambda a, b: a / mpmath.hypot(a, b),
}
REFERENCES = UNARY | BINARY
EXACT_UNARY = [p.floor, p.ceil, p.trunc, p.round_, p.sign, p.abs_, p.signbit]
EXACT_UNARY += [p.isnan, p.isinf, p.isfinite]
DIVISIONS = [p.fmod, p.remainder, p.floor_divide]
EXTREMA = [p.maximum, p.minimum, p.at_least, p.at_most]
BITWISE = [p.bitwise_and, p.bitwise_or, p.bitwise_xor]
TARGETS = [host()]
if host().triple.startswith("x86"):
    TARGETS.append(Target(host().triple, "x86-64", ""))

every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
every_float = pytest.mark.parametrize("dtype", ["float32", "float64"])


def natively(function, *args, target=TARGETS[0]):
    nodes = [placeholder(array_type(x.shape, x.dtype)) for x in args]
    return NativeProgram(Graph(tuple(nodes), (function(*nodes),)), target).bind({})(*args)[0]


def on_numpy(function, *args):
    with np.errstate(all="ignore"):
        return function.evaluator(*[array_type(x.shape, x.dtype) for x in args])(*args)


def log_range(dtype):
    info = np.finfo(dtype)
    return np.log(float(info.smallest_subnormal)), np.log(float(info.max)) - 1e-3


def of_every_size(dtype, rng, count):
    return np.exp(rng.uniform(*log_range(dtype), count)) * rng.choice([-1, 1], count)


def samples(function, dtype, rng):
    (low, high), wide = log_range(dtype), of_every_size(dtype, rng, 300)
    if function is p.pow_:
        bases = np.concatenate([np.abs(wide), rng.uniform(0.5, 2, 600), rng.normal(1, 1e-3, 99)])
        return bases, rng.uniform(low, high, bases.size) / np.log(bases)
    if function is p.logaddexp:
        # Where the result crosses zero, no formula in one precision keeps its digits.
        return rng.uniform(0, 3, 500), rng.uniform(-30, 30, 500)
    if function in BINARY:
        narrow = rng.normal(size=(2, 600))
        alike = wide * rng.uniform(-1, 1, 300)
        return np.r_[wide, wide, narrow[0]], np.r_[wide[::-1], alike, narrow[1]]
    near_one = 1 + rng.choice([-1, 1], 99) * 10 ** rng.uniform(-16, -1, 99)
    parts = [rng.uniform(-1, 1, 400), rng.uniform(-3, 3, 300), rng.uniform(-20, 20, 200)]
    parts += [rng.uniform(low, high, 300), near_one, -near_one, wide[np.abs(wide) < 1]]
    if function in (p.sin, p.cos, p.tan):
        parts += [rng.integers(1, 600_000, 300) * (np.pi / 2), np.arange(99) * np.pi]
    else:
        edges = np.r_[np.linspace(low, low + 40, 40), np.linspace(high - 1, high + 0.69, 20)]
        parts += [edges, edges / 2, edges / np.log(2)]
    if function not in (p.exp, p.exp2, p.expm1, p.sinh, p.cosh, p.sech2, p.logistic_slope):
        parts.append(wide[wide > 0] if function in (p.logistic, p.softplus) else wide)
    return (np.concatenate(parts),)


def worst_error(function, args, got):
    """Return the largest error in ulps, and where it is."""
    points = list(zip(*[x.tolist() for x in args], strict=True))
    with mpmath.workprec(120), np.errstate(over="ignore"):
        exact = [REFERENCES[function](*map(mpmath.mpf, point)) for point in points]
        ulps = np.spacing(np.abs(np.array([float(value) for value in exact]).astype(got.dtype)))
        errors = np.array(
            [
                [float(abs(value - want) / ulp) for value in values]
                for values, want, ulp in zip(got.T.tolist(), exact, ulps.tolist(), strict=True)
            ]
        ).max(axis=1)
    return errors.max(), points[errors.argmax()]


@every_float
@pytest.mark.parametrize("function", REFERENCES, ids=str)
def test_is_within_four_ulps_over_the_whole_range(function, dtype, rng):
    args = [x.astype(dtype) for x in samples(function, dtype, rng)]
    defined = np.isfinite(on_numpy(function, *args))
    args = [x[defined] for x in args]
    got = np.stack([natively(function, *args, target=target) for target in TARGETS])
    error, point = worst_error(function, args, got)
    assert error <= 4, point


@pytest.mark.parametrize(("function", "rate"), [(p.sech2, 1), (p.logistic_slope, 0.5)], ids=str)
def test_the_slopes_of_activations_are_within_four_ulps_at_many_points(function, rate, rng):
    x = rng.uniform(-20, 20, 500_000).astype("float32")
    want = (rate / np.cosh(rate * x.astype("float64"))) ** 2
    assert np.max(abs(natively(function, x) - want) / np.spacing(want.astype("float32"))) <= 4


def special_values(dtype, arity):
    values = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 1e4, 1e30, np.finfo(dtype).max, np.inf, np.nan]
    grid = itertools.product([*values, *[-value for value in values]], repeat=arity)
    return [np.array(column, dtype) for column in zip(*grid, strict=True)]


def assert_same_zeros(got, want):
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@every_float
@pytest.mark.parametrize("function", REFERENCES, ids=str)
def test_special_values_follow_numpy(function, dtype):
    args = special_values(dtype, 1 + (function in BINARY))
    got, want = natively(function, *args), on_numpy(function, *args)
    info = np.finfo(dtype)
    np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=info.smallest_subnormal)
    assert_same_zeros(got, want)


@every_target
@every_float
def test_results_that_a_float_holds_are_exact(dtype, target):
    def check(function, want, *args):
        args = [np.array(x, dtype) for x in args]
        assert natively(function, *args, target=target).tolist() == list(want)

    pairs = list(itertools.product(range(-20, 21), range(6)))
    check(p.pow_, [a**b for a, b in pairs], *zip(*pairs, strict=True))
    check(p.log10, range(11), [10**n for n in range(11)])
    check(p.cbrt, range(-99, 99), [n**3 for n in range(-99, 99)])
    check(p.hypot, [5, 13, 17], [3, 5, -8], [4, 12, 15])
    exponents = range(np.finfo(dtype).minexp - 20, np.finfo(dtype).maxexp)
    check(p.log2, exponents, [2.0**n for n in exponents])
    check(p.exp2, [2.0**n for n in exponents], exponents)


@every_target
@every_float
@pytest.mark.parametrize("function", [*EXACT_UNARY, *DIVISIONS, *EXTREMA, p.nextafter], ids=str)
def test_steps_and_kinks_are_exactly_numpys(function, dtype, target, rng):
    args = [
        np.r_[x, rng.integers(-40, 40, 999) / 10, of_every_size(dtype, rng, 99)].astype(dtype)
        for x in special_values(dtype, 1 if function in EXACT_UNARY else 2)
    ]
    got, want = natively(function, *args, target=target), on_numpy(function, *args)
    np.testing.assert_array_equal(got, want, strict=True)
    if function not in EXTREMA:
        assert_same_zeros(got, want)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "function",
    [*DIVISIONS, *EXTREMA, *BITWISE, p.bitwise_left_shift, p.bitwise_right_shift],
    ids=str,
)
def test_integers_follow_numpy_and_never_trap(function, dtype):
    values = [np.iinfo(dtype).min, np.iinfo(dtype).max, *range(-7, 8), 31, 32, 63, 64]
    # A vector of numbers that all fit 32 bits is divided in floating point.
    near = [-(2**31), 1 - 2**31, 2**31 - 1, 2**31 - 2, 2**30, 46341, -46340, 3, -2, 1, -1, 0]
    pairs = [*itertools.product(near, near), *itertools.product(values, values)]
    a, b = np.array(pairs, dtype).T.copy()
    np.testing.assert_array_equal(natively(function, a, b), on_numpy(function, a, b), strict=True)
