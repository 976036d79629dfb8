import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd


def test_a_spectral_derivative_has_a_gradient_for_its_spacing(mode):
    n, d = 16, 2 * np.pi / 16
    t = d * np.arange(n)

    def slope(spacing):
        wavenumbers = 2 * np.pi * gd.fft.rfftfreq(n, spacing)
        return gd.fft.irfft(1j * wavenumbers * gd.fft.rfft(np.sin(3 * t)))

    value, change = mode(lambda d: gd.func.jvp(slope, (d,), (1.0,)))(d)
    assert_allclose(value, 3 * np.cos(3 * t), atol=1e-13)
    assert_allclose(change, -3 * np.cos(3 * t) / d, atol=1e-13)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_compiled_second_gradient_knows_whether_rows_mix(axis):
    def second(points):
        x = gd.to_tensor(points, stop_gradient=False)
        u = gd.real(gd.fft.fft(gd.sin(x), axis=axis) ** 3)
        (du,) = gd.grad(u, x, create_graph=True)
        return gd.grad(du[:, 0], x)[0][:, 0]

    points = np.random.default_rng(0).normal(size=(5, 2))
    assert_allclose(gd.jit(second)(points), second(points))


def test_a_static_program_transforms_an_axis_of_unknown_size():
    program = gd.static.Program()
    with gd.static.program_guard(program):
        spectrum = gd.fft.ifft(gd.static.data("x", [None]), norm="ortho")
    x = np.arange(5.0)
    (found,) = gd.static.Executor().run(program, feed={"x": x}, fetch_list=[spectrum])
    assert_allclose(found, np.fft.ifft(x, norm="ortho"))


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("fft.fft(x, n=0)", ValueError, "fft.*got 0"),
        ("fft.fft(x, n=-1)", ValueError, "fft.*got -1"),
        ("fft.irfft(x[:, :1])", ValueError, "irfft.*got 0"),
        ("fft.fft(x, axis=2)", IndexError, "fft.*axis 2"),
        ("fft.ifft(x, norm='unitary')", ValueError, "ifft.*unitary"),
        ("fft.rfft(x * 1j)", TypeError, "rfft.*complex128"),
        ("fft.fftn(x, s=(2,), axes=(0, 1))", ValueError, "fftn.*equally long"),
        ("fft.fftfreq(4, dtype='int32')", TypeError, "fftfreq.*int32"),
    ],
)
def test_bad_input_is_named(source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {"fft": gd.fft, "x": gd.ones((2, 3))})
