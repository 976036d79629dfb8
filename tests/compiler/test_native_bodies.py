"""Fourier transforms, and loops over complex values or long running sums, in native code."""

import numpy as np
import pytest
from unrolled import check

import gradatim as gd
from gradatim import func


def in_a_loop(f, x):
    """Return `f(x)` as the step of a compiled loop computes it."""
    compiled = gd.jit(lambda xs: func.scan(lambda _, x: (None, f(x)), None, xs)[1][1])
    xs = np.stack([0 * x, x])
    return compiled(xs).numpy(), "from Python" not in compiled.explain(xs)


@pytest.mark.parametrize("dtype, rtol", [("float64", 2e-15), ("float32", 1e-6)])
@pytest.mark.parametrize(
    "shape, axis",
    [((1,), 0), ((2, 3), 1), ((32,), 0), ((3, 35), 1), ((74, 5), 0), ((2, 64, 3), 1), ((1080,), 0)],
)
def test_transforms_have_the_values_of_numpy(shape, axis, dtype, rtol, rng):
    x, n = rng.normal(size=shape).astype(dtype), shape[axis]

    def transforms(xp, x):
        z = x + 1j * xp.flip(x)
        # `irfft` drops the imaginary parts that a real signal's spectrum can't have.
        half = xp.fft.rfft(x, axis=axis) * (1 + 2j)
        whole = [xp.fft.fft(z, axis=axis), xp.fft.ifft(z, axis=axis) * n, half]
        return xp.concat([*whole, xp.fft.irfft(half, n=n, axis=axis) + 0j], axis=axis)

    found, native = in_a_loop(lambda x: transforms(gd, x), x)
    expected = transforms(np, x.astype(float))
    assert native and np.linalg.norm(found - expected) < rtol * np.linalg.norm(expected)


def test_a_length_with_a_large_prime_factor_stays_on_numpy(rng):
    x = rng.normal(size=2 * 131)
    found, native = in_a_loop(gd.fft.rfft, x)
    assert not native and np.allclose(found, np.fft.rfft(x), rtol=1e-14, atol=1e-13)


def test_a_program_on_real_values_keeps_its_transforms_native_at_any_sizes(rng):
    def phases(xp, x):
        spectrum = xp.fft.rfft(x, axis=0)
        return xp.atan2(xp.imag(spectrum), xp.real(spectrum))

    compiled = gd.jit(lambda x: phases(gd, x))
    # The highest frequency is real, so its phase is 0 or π, and never -π.
    for shape in [(90, 40), (90, 41), (90, 47), (50, 47), (66, 47), (75, 33), (2000, 33)]:
        x = rng.normal(size=shape)
        found = compiled(x).numpy()
        np.testing.assert_allclose(found, phases(np, x), atol=1e-11)
        alone = gd.jit(lambda x: phases(gd, x))
        np.testing.assert_array_equal(found, alone(x).numpy())
        assert ("on NumPy" in alone.explain(x)) == (len(x) not in (50, 75, 90))


@pytest.mark.parametrize("shape, axis", [((5000,), 0), ((3, 300), 1), ((300, 50), 0)])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_a_long_running_sum_keeps_its_digits(shape, axis, dtype, rng):
    x = (rng.uniform(1, 9, shape) * (1 + 1j if dtype == "complex128" else 1)).astype(dtype)
    found, native = in_a_loop(lambda x: gd.cumsum(x, axis), x)
    wide = np.cumsum(x, axis, np.result_type(x, float))
    assert native and found.dtype == dtype and np.allclose(found, wide, rtol=1e-7, atol=0)


def split_steps(flow, potential, u):
    drift = np.exp(-0.01j * np.fft.fftfreq(len(u), 1 / len(u)) ** 2)

    def step(z, t):
        z = flow.cond(t > 1, lambda z: z * (0.6 + 0.8j), gd.conj, z)
        z = gd.fft.ifft(drift * gd.fft.fft(z * gd.exp(-0.1j * (potential + abs(z) ** 2))))
        return z, z[0]

    z, heard = flow.scan(step, u + 0j, np.linspace(0, 2, 5))
    return gd.sum(gd.real(z) ** 2) + gd.sum(gd.imag(heard))


def test_the_gradient_of_a_spectral_solver_takes_two_native_loops(rng):
    args = rng.normal(size=(2, 1024))
    report = check(split_steps, *args).explain(*args)
    assert report.count("native: a loop") == 2 and "from Python" not in report


def test_a_few_complex_numbers_stay_in_registers_under_vmap(rng):
    def orbit(c):
        _, z = func.while_loop(lambda s: abs(s[1]) < 2, lambda s: (s[0], s[0] * s[1]), (c, c))
        return gd.real(z)

    c = rng.uniform(1.1, 1.9, 20) * np.exp(1j * rng.normal(size=20))
    powers, compiled = np.ceil(np.log(2) / np.log(abs(c))), gd.jit(func.vmap(orbit))
    assert np.allclose(compiled(c).numpy(), (c**powers).real, rtol=1e-13)
    assert "in registers, with an example in each lane" in compiled.explain(c)
