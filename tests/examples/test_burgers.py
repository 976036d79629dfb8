import subprocess
import sys

import mpmath
import numpy as np
import pytest

from gradatim.examples import burgers


def run(*args):
    command = [sys.executable, "-m", "gradatim.examples.burgers", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_short_run_of_the_main_job_beats_the_papers_error(tmp_path):
    done = run("--out", tmp_path / "new", "--seed", 1, "--iterations", 100)
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "new" / "solution.npz") as saved:
        x, t, u = saved["x"], saved["t"], saved["u"]
    assert np.array_equal(x, np.linspace(-1, 1, 256)) and np.array_equal(t, np.arange(100) / 100)
    truth = burgers.exact(x, t)
    error = np.linalg.norm(u - truth) / np.linalg.norm(truth)
    assert error <= 1e-5
    assert f"{error:.2e}" in done.stdout
    assert (tmp_path / "new" / "burgers.png").read_bytes().startswith(b"\x89PNG")


def test_the_exact_solution_meets_the_equation_and_its_conditions():
    x, t, h = np.linspace(-0.9, 0.9, 14), np.array([0.2, 0.5, 0.9]), 1e-4
    u, left, right = (burgers.exact(x + shift, t) for shift in (0, -h, h))
    u_t = (burgers.exact(x, t + h) - burgers.exact(x, t - h)) / (2 * h)
    u_x, u_xx = (right - left) / (2 * h), (right - 2 * u + left) / h**2
    np.testing.assert_allclose(u_t + u * u_x, 0.01 / np.pi * u_xx, atol=1e-5)
    np.testing.assert_allclose(burgers.exact(x, np.zeros(1))[:, 0], -np.sin(np.pi * x), atol=1e-14)
    np.testing.assert_allclose(burgers.exact(np.array([-1.0, 1.0]), t), 0, atol=1e-14)


@pytest.mark.parametrize(("x", "t"), [(1 / 255, 0.5), (3 / 255, 0.32), (0.4, 0.99), (0.9, 0.01)])
def test_the_exact_solution_has_thirteen_digits_in_the_shock_too(x, t):
    def integral(factor):
        def integrand(z):
            y = mpmath.pi * (x - mpmath.sqrt(0.04 / mpmath.pi * t) * z)
            return factor(y) * mpmath.exp(-z * z - 50 * mpmath.cos(y))

        return mpmath.quad(integrand, mpmath.linspace(-12, 12, 25), method="gauss-legendre")

    with mpmath.workdps(35):
        expected = float(-integral(mpmath.sin) / integral(lambda y: 1))
    assert burgers.exact(np.array([x]), np.array([t])).item() == pytest.approx(expected, abs=1e-13)


def test_an_output_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    done = run("--out", tmp_path / "file")
    assert done.returncode == 2 and "--out must be a folder" in done.stderr
