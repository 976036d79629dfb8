"""Complex work as native code. `strict=True` makes sure that none of it ran on NumPy."""

import numpy as np
import pytest
import torch

import gradatim as gd

DTYPES = [np.complex128, np.complex64]


def complexes(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def hard_points(dtype):
    """Return each pair of parts from zeros, extremes, the edges of overflow, and NaN."""
    info = np.finfo(dtype)
    edge = np.log(info.max)
    sizes = [0, 1e-9, 0.3, 1, 1 + 1e-6, np.pi / 2, 30, edge + 0.3, 1.5 * edge, 3 * edge]
    sizes = np.array([*sizes, 3 * info.smallest_subnormal, info.tiny, info.max, np.inf], float)
    parts = [*sizes, *-sizes, np.nan]
    return np.array([complex(a, b) for a in parts for b in parts], dtype)


def assert_same_parts(actual, expected, signed):
    """Compare each part by itself, with its sign where `signed`."""
    info = np.finfo(expected.dtype)
    assert actual.dtype == expected.dtype
    for a, b in ((actual.real, expected.real), (actual.imag, expected.imag)):
        np.testing.assert_allclose(abs(a), abs(b), rtol=16 * info.eps, atol=4 * info.tiny)
        compared = signed & ~np.isnan(b)
        np.testing.assert_array_equal(np.signbit(a[compared]), np.signbit(b[compared]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "conj", "round"]
)
def test_functions_match_numpy_at_hard_points(name, dtype):
    z = hard_points(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    # C leaves the signs open at NaN, and where the angle is infinite.
    angle = z.real if name in ("sin", "cos", "tan") else z.imag
    actual = gd.jit(getattr(gd, name), strict=True)(z).numpy()
    signed = np.isfinite(angle) & ~np.isnan(z)
    assert_same_parts(actual, expected, signed | (name in ("log", "sqrt")))


@pytest.mark.parametrize("dtype", DTYPES)
def test_division_matches_numpy_at_hard_points(dtype):
    z = hard_points(dtype)
    a, b = np.broadcast_arrays(z[::11, None], z)
    with np.errstate(all="ignore"):
        expected = a / b
    actual = gd.jit(gd.divide, strict=True)(a, b).numpy()
    # Where a part cancels, it is only as accurate as the other one.
    finite, info = np.isfinite(expected) & (abs(expected) < np.inf), np.finfo(dtype)
    np.testing.assert_allclose(actual[finite], expected[finite], 4 * info.eps, 4 * info.tiny)
    assert_same_parts(actual[~finite], expected[~finite], True)


def test_the_zero_imaginary_part_of_a_real_factor_is_a_number():
    x = np.array([np.inf, -np.inf, np.nan, 0.0, -0.0, 2.0, -2.0])

    def products(xp, x):
        return xp.stack([1j * x, x * (2 - 3j), x + 1j * x, xp.sqrt(x + 0j), xp.sqrt(-(x + 0j))])

    with np.errstate(all="ignore"):
        expected = products(np, x)
    assert_same_parts(gd.jit(lambda x: products(gd, x), strict=True)(x).numpy(), expected, True)


def test_predicates_and_conversions_see_both_parts():
    def tests(xp, z):
        narrow = xp.astype(z, np.complex64)
        kinds = [xp.isnan(z), xp.isinf(z), xp.isfinite(z), xp.astype(z, bool)]
        return xp.stack([*kinds, z == xp.conj(z), z != -xp.conj(z), narrow == z])

    z = hard_points(np.complex128)
    with np.errstate(all="ignore"):
        expected = tests(np, z)
    np.testing.assert_array_equal(gd.jit(lambda z: tests(gd, z), strict=True)(z), expected)


@pytest.mark.parametrize(
    "source",
    [
        "z * w - z / w + z**3 + w**-2",
        "xp.exp(z) * xp.log(w) + xp.sqrt(z)",
        "xp.sin(z) + xp.cos(w) * xp.tanh(z) + xp.tan(w) - xp.sinh(z) / xp.cosh(w)",
        "xp.where(z.real > 0, z.conj(), abs(w) * w) + xp.angle(z)",
        "z @ w.T + z.sum(1) * w.mean()",
        "xp.concat([z[1:, ::2], w[:2, :2]]).reshape(-1)[[0, 3, 3, 11]]",
    ],
)
def test_values_and_gradients_match_pytorch(source, rng):
    def run(xp, grad, z, w):
        value = eval(source, {"xp": xp, "z": z, "w": w})
        return value, *grad((value.real**2 + value.imag).sum(), [z, w])

    arrays = complexes(rng, 5, 3), complexes(rng, 5, 3)
    compiled = gd.jit(lambda z, w: run(gd, gd.grad, z, w), strict=True)
    actual = compiled(*[gd.to_tensor(a, stop_gradient=False) for a in arrays])
    leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    for a, b in zip(actual, run(torch, torch.autograd.grad, *leaves), strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().resolve_conj().numpy(), rtol=1e-11)


def test_a_schroedinger_step_is_one_region_in_taylor_mode(rng):
    net, points = gd.nn.MLP([2, 8, 8, 2]), rng.normal(size=(100, 2))

    def derivatives(u, x):
        (du,) = gd.grad(u, x, create_graph=True)
        return du[:, 1], gd.grad(du[:, 0], x, create_graph=True)[0][:, 0]

    def with_complex_numbers(points):
        x = gd.to_tensor(points, stop_gradient=False)
        out = net(x)
        u = out[:, 0] + 1j * out[:, 1]
        (a_t, a_xx), (b_t, b_xx) = derivatives(u.real, x), derivatives(u.imag, x)
        residual = 1j * (a_t + 1j * b_t) + 0.5 * (a_xx + 1j * b_xx) + abs(u) ** 2 * u
        return gd.grad(gd.mean(abs(residual) ** 2), net.parameters())

    x = gd.to_tensor(points, stop_gradient=False)
    a, b = net(x).T
    (a_t, a_xx), (b_t, b_xx), density = derivatives(a, x), derivatives(b, x), a * a + b * b
    squares = (0.5 * a_xx - b_t + density * a) ** 2 + (0.5 * b_xx + a_t + density * b) ** 2
    step = gd.jit(with_complex_numbers)
    for actual, expected in zip(
        step(points), gd.grad(squares.mean(), net.parameters()), strict=True
    ):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-10)
    report = step.explain(points)
    assert "Taylor mode, order 2" in report
    assert "NumPy" not in report
    assert report.count("on 100 rows") == 1


def test_arguments_and_results_may_be_scalars_strided_empty_constant_or_repeated(rng):
    table = complexes(rng, 100)

    def function(xp, z, k, empty):
        scaled = k * z * table
        return scaled, scaled, z, xp.sum(scaled), xp.zeros_like(z), empty * k, k * k

    args = complexes(rng, 200)[::-2], 2 - 1j, complexes(rng, 0, 3)
    results = gd.jit(lambda *args: function(gd, *args), strict=True)(*args)
    for actual, expected in zip(results, function(np, *args), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ("xp.fft.ifft(xp.fft.fft(z) * z)", "mul_p"),
        ("z @ z", "contract_p"),
        ("abs(z @ z[0])", "contract_p"),
    ],
)
def test_work_that_is_cheaper_than_splitting_stays_on_numpy(source, kept, rng):
    z, compiled = complexes(rng, 64, 64), gd.jit(lambda z: eval(source, {"xp": gd, "z": z}))
    np.testing.assert_allclose(compiled(z).numpy(), eval(source, {"xp": np, "z": z}), rtol=1e-11)
    assert kept in compiled.explain(z)


def test_costly_work_between_transforms_is_split_and_joined(rng):
    def function(xp, z):
        spectrum = xp.fft.fft(z)
        return xp.fft.ifft(xp.exp(0.01j * spectrum) * spectrum), spectrum

    z, compiled = complexes(rng, 4096), gd.jit(lambda z: function(gd, z))
    for actual, expected in zip(compiled(z), function(np, z), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-10)
    assert "exp_p" not in compiled.explain(z)


def test_strict_names_a_function_that_has_no_real_form(rng):
    with pytest.raises(RuntimeError, match=r"asin_p .* runs on NumPy"):
        gd.jit(gd.asin, strict=True)(complexes(rng, 10))
