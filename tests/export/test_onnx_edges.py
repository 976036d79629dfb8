"""What onnxruntime's kernels, or its default optimiser, get wrong if it is written plainly."""

import edge_values
import mpmath
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd

LACKING = "bessel_i bessel_j complex erfcx erfinv gamma gammaln ndtri nextafter polygamma"
X = np.random.default_rng(0).normal(size=(5, 3))
W = X[:3]


@pytest.fixture(params=["any rows", "fixed rows"])
def run(request, tmp_path):
    def run(function, *args, fixed=request.param == "fixed rows"):
        path = tmp_path / "model.onnx"
        gd.export.to_onnx(function, args, path, range(len(args) * fixed))
        session = onnxruntime.InferenceSession(path)
        return session.run(
            None, {x.name: a for x, a in zip(session.get_inputs(), args, strict=True)}
        )

    return run


@pytest.mark.parametrize("run", ["fixed rows"], indirect=True)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int8", "uint8", "bool"])
def test_each_elementwise_primitive(run, dtype):
    edge_values.check(run, dtype, LACKING, zeros=not onnxruntime.__version__.startswith("1.20."))


@pytest.mark.parametrize(
    "source",
    [
        "x[::-1], x[::-1, ::-2], xp.flip(x)[1:], x[3:0:-1], x[:, :0][:, ::-1]",
        "(x * 1e-60 + 1e-60) * 1e60, (x * 1e-60 - 1e-60) * 1e60",
        "xp.exp(x) * (1 + 1e-10), xp.exp(x) / (1 + 1e-10)",
        "x * 1e-60 + xp.sum(xp.arange(100.0)) * 1e-63",
        "(x.T @ x) / 3, (x * 0.1) @ W, x @ x.T",
        "(3 * x).astype('int64').astype('bool').astype('int64')",
        "xp.cross(x, x * x), xp.roll(x, 1, 1)",
        "xp.log(xp.exp(xp.where(x > 0, x, -np.inf)))",
        "xp.atan2(xp.where(x > 0, -0.0 * x, x * 0), -1), 1 / xp.where(x > 0, -0.0 * x, 1)",
    ],
)
def test_the_optimiser_changes_no_result(run, source):
    def on(xp):
        return lambda x: eval(f"[{source}]", {"xp": xp, "np": np, "W": W, "x": x})

    with np.errstate(all="ignore"):
        expected = on(np)(X)
    for found, exact in zip(run(on(gd), X), expected, strict=True):
        assert_allclose(found, exact, rtol=1e-13, strict=True)


def test_integers_keep_every_bit(run):
    def model(x):
        return x.sum(0), x.sum(), x**17, x // -1, x % -1, (x[:, :0] > 0).sum(1)

    x = np.array([[2**62 + 1, -(2**63)], [3, 2**53 + 1]])
    with np.errstate(all="ignore"):
        expected = model(x)
    for found, exact in zip(run(model, x), expected, strict=True):
        assert_array_equal(found, exact)


def test_integers_have_no_negative_powers(run):
    with pytest.raises(Exception, match="integers have no negative powers"):
        run(gd.pow, np.array([2, 2]), np.array([1, -1]))


def test_waves_keep_their_digits_next_to_their_zeros(run):
    near = np.pi / 2 * np.array([1, 2, 3, -4, 1001, -(10**6), 2**26 + 1])
    x = np.array([*near, 1e-300, 0.7, 3e8, 1e22])
    results = run(lambda x: (gd.sin(x), gd.cos(x), gd.tan(x)), x)
    for found, function in zip(results, (mpmath.sin, mpmath.cos, mpmath.tan), strict=True):
        assert_allclose(found, [float(function(entry)) for entry in x], rtol=2e-15)


def test_a_factorisation_that_fails_leaves_no_plausible_entries(run):
    assert np.isnan(run(gd.linalg.cholesky, np.diag([1.0, -1.0])[None])).all()


def test_a_model_too_large_for_one_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("gradatim.export.writer._LARGEST_BYTES", 10_000)
    table, path = np.arange(2000.0), tmp_path / "model.onnx"
    gd.export.to_onnx(lambda x, table: x[:, None] * table, (np.ones(2), table), path)
    old = path.read_bytes()
    with pytest.raises(ValueError, match=r"2 GiB.*as arguments"):
        gd.export.to_onnx(lambda x: x[:, None] * table, np.ones(2), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]
