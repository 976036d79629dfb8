"""SciPy reads SCIPY_ARRAY_API when it is imported, so the checks run in a process of their own."""

import os
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose

import gradatim as gd

#: For a sample with one axis, SciPy looks for NaN before it computes.
OF_ONE_SAMPLE = [
    *[f"stats.{name}(x[0])" for name in ("skew", "sem", "gmean", "entropy", "circmean")],
    "stats.tmean(x, (0.7, 1.9))",
    "stats.boxcox_llf(0.5, x[0])",
]
COMPILABLE = [
    *OF_ONE_SAMPLE,
    "special.logsumexp(x, axis=0, b=x * x)",
    "special.softmax(x, axis=1)",
    "special.log_softmax(x)",
    "special.erf(x) * special.gammaln(x)",
    "stats.moment(x, order=3, axis=1)",
    "stats.kurtosis(x, axis=1, bias=False)",
    "stats.zscore(x, axis=1)",
    "stats.entropy(x, x * x, axis=1)",
    "integrate.trapezoid(x[0], x[1])",
    "integrate.cumulative_simpson(x, dx=0.5)",
    "optimize.rosen(x[0])",
    "fft.irfft(fft.rfft(x) ** 2)",
    "signal.fftconvolve(x, x)",
    "signal.hilbert(x).imag",
    "Rotation.from_quat(x[:, :4]).apply(x[:, 4:7])",
    "Rotation.from_rotvec(x[:, :3]).as_euler('zyx')",
]
BRANCHING = [
    "stats.quantile(x, 0.3, axis=1)",
    "Rotation.align_vectors(x[:, :3], x[:, 3:6])[0].as_matrix()",
]


def test_scipy_is_differentiated_through():
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    command = [sys.executable, "-W", "error", __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == COMPILABLE + BRANCHING


def _check(source, scope):
    def f(x):
        return eval(source, scope, {"x": x})

    rng = np.random.default_rng(0)
    x, direction = rng.uniform(0.5, 2, (3, 8)), rng.normal(size=(3, 8))
    weights = rng.normal(size=np.shape(f(x)))
    change = (f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6
    eager = gd.func.value_and_grad(lambda x: gd.sum(f(x) * weights))
    for run in [eager, gd.jit(eager, backend="numpy")][: 1 + (source in COMPILABLE)]:
        value, gradient = run(x)
        assert_allclose(value, np.sum(f(x) * weights), rtol=1e-10, err_msg=source)
        assert_allclose(
            gd.sum(gradient * direction), np.sum(change * weights), rtol=1e-6, err_msg=source
        )
    if source in OF_ONE_SAMPLE:
        x[0, 1] = np.nan
        assert np.isnan(f(x)) and gd.isnan(gd.jit(f, backend="numpy")(x)), source


if __name__ == "__main__":
    import scipy
    from scipy.spatial.transform import Rotation

    modules = ["fft", "integrate", "optimize", "signal", "special", "stats"]
    for source in COMPILABLE + BRANCHING:
        _check(source, {"Rotation": Rotation, **{name: getattr(scipy, name) for name in modules}})
        print(source)
