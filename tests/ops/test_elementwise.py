import numpy as np
import pytest

import gradatim as gd

UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh deg2rad exp exp2 expm1 fabs floor
log log10 log1p log2 nan_to_num reciprocal round rsqrt sign sin sinc sinh sqrt tan tanh trunc"""
BINARY = """atan2 clip copysign floor_divide fmax fmod heaviside hypot logaddexp logaddexp2 maximum
minimum nextafter pow remainder"""


def test_every_real_function_and_its_derivatives_stay_in_the_tiles(rng):
    def slopes(points):
        x = gd.to_tensor(points, stop_gradient=False)
        a, b = x[:, 0], x[:, 1]
        terms = [getattr(gd, name)(a + (name == "acosh")) for name in UNARY.split()]
        terms += [getattr(gd, name)(a, b) for name in BINARY.split()]
        terms += [gd.ldexp(a, 3), gd.where(gd.isclose(a, b) ^ gd.isfinite(a), a, b)]
        return gd.grad(sum(terms), x)[0]

    points = rng.uniform(0.1, 0.9, (40, 2))
    compiled = gd.jit(slopes, strict=True)
    np.testing.assert_allclose(compiled(points).numpy(), slopes(points).numpy(), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ldexp_is_exact_over_the_whole_range(dtype, mode, rng):
    info = np.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.max, np.inf, *rng.normal(size=6)], dtype)[
        :, None
    ]
    exponents = np.r_[-(2**31), 2**31 - 1, -2200:2200].astype("int32")
    with np.errstate(all="ignore"):
        want = np.ldexp(x, exponents)
    np.testing.assert_array_equal(mode(gd.ldexp)(x, exponents).numpy(), want, strict=True)


def test_complex_functions_keep_their_digits():
    tiny = np.array([1e-20 + 2e-20j])
    np.testing.assert_allclose(gd.log1p(tiny).numpy(), tiny, rtol=1e-15)
    assert gd.expm1(np.array(complex(np.inf, 0))).item() == complex(np.inf, 0)
    assert not np.signbit(gd.expm1(np.array(complex(-0.0, 0))).item().real)
    assert not np.signbit(gd.sign(np.array([complex(-0.0, -0.0)])).numpy().view(float)).any()
    slopes = gd.func.jvp(gd.tanh, (np.array([30 + 1j, 900 + 1j]),), (np.ones(2, complex),))[1]
    np.testing.assert_allclose(slopes.numpy(), [np.cosh(30 + 1j) ** -2, 0], rtol=1e-14)


def test_numpys_functions_keep_the_gradient():
    x = gd.to_tensor(0.5, stop_gradient=False)
    y = np.arctan(x) + np.maximum(x, 0) + np.clip(x, 0, 1) + np.mod(x, 2) + np.round(x, 1)
    assert gd.grad(y, x)[0].item() == 3.8


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("gd.maximum(z, 1)", TypeError, "maximum: complex128"),
        ("gd.clip(z, 0, 1)", TypeError, "clip: complex128"),
        ("gd.floor(z)", TypeError, "floor: complex128"),
        ("gd.greater(z, z)", TypeError, "greater: complex128"),
        ("gd.atan2(z, x)", TypeError, "atan2: complex128"),
        ("gd.ldexp(x, x)", TypeError, "ldexp: float64.*integer"),
        ("gd.bitwise_left_shift(x, 1)", TypeError, "bitwise_left_shift: float64.*integer"),
        ("gd.subtract(x > 0, x > 0)", TypeError, "subtract: bool"),
        ("gd.hypot(x, np.ones(3))", ValueError, r"hypot.*\(2,\) and \(3,\)"),
        ("gd.clip(x, np.ones(3))", ValueError, r"clip.*\(2,\) and \(3,\)"),
        ("gd.round(x, 0.5)", TypeError, "integer"),
    ],
)
def test_bad_input_is_named(source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {"gd": gd, "np": np, "x": gd.ones(2), "z": gd.ones(2) * 1j})
