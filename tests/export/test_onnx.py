import os
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def export(path):
    """Exports a function, and returns one that runs the file."""

    def export(function, *examples, **options):
        gd.export.to_onnx(function, examples, path, **options)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)

        def run(*arrays):
            return session.run(None, dict(zip(run.inputs, map(np.asarray, arrays), strict=True)))

        run.inputs = [value.name for value in session.get_inputs()]
        run.outputs = [value.name for value in session.get_outputs()]
        return run

    return export


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 1e-5)])
def test_an_energy_and_its_forces_at_other_row_counts(export, rng, dtype, tolerance):
    net = gd.nn.MLP([3, 8, 8, 1], dtype=dtype)

    def model(positions):
        x = gd.to_tensor(positions, stop_gradient=False)
        energy = net(0.1 * x)[:, 0] / 3
        return {"energy": energy, "forces": -gd.grad(energy, x)[0], "mean": gd.mean(energy)}

    run = export(model, np.ones((1, 3), dtype))
    assert (run.inputs, run.outputs) == (["positions"], ["energy", "forces", "mean"])
    for rows in (1, 3, 17):
        points = rng.normal(size=(rows, 3)).astype(dtype)
        for found, expected in zip(run(points), model(points).values(), strict=True):
            assert found.dtype == dtype
            assert_allclose(found, expected.numpy(), rtol=tolerance, atol=tolerance / 100)
    assert run(np.ones((0, 3), dtype))[1].shape == (0, 3)


def test_a_fourth_derivative_of_two_arguments(export, rng):
    def residual(x, t, speed):
        x, t = (gd.to_tensor(column, stop_gradient=False) for column in (x, t))
        u = gd.sin(gd.concat([x, t], axis=1) @ np.array([[2.0], [3.0]]))
        return gd.calculus.partial(u, [x, t], 0, 0, 0, 0) + speed * gd.grad(u, t)[0]

    run = export(residual, np.ones((4, 1)), np.ones((4, 1)), 1.0)
    x, t = rng.normal(size=(2, 7, 1))
    phase = 2 * x + 3 * t
    assert_allclose(run(x, t, 0.5)[0], 16 * np.sin(phase) + 1.5 * np.cos(phase), rtol=1e-13)


def test_high_orders_stay_small(path):
    net = gd.nn.MLP([1, 4, 4, 1])

    def sixth(points):
        x = gd.to_tensor(points, stop_gradient=False)
        u = net(x)
        for _ in range(6):
            (u,) = gd.grad(u, x, create_graph=True)
        return u

    gd.export.to_onnx(sixth, np.ones((5, 1)), path)
    # Nested reverse mode takes thousands.
    assert len(onnx.load(path).graph.node) < 600


def test_work_along_the_rows(export, rng):
    def model(x, weights):
        x = gd.to_tensor(x, stop_gradient=False)
        energy = gd.sum(gd.cumulative_sum(x[1:] - x[:-1]) ** 2) + gd.max(x[::-1] * gd.sort(x))
        return gd.grad(energy * gd.mean(weights), x)[0] / x.shape[0]

    run = export(model, np.ones(4), np.ones(4))
    arrays = rng.normal(size=9), rng.normal(size=2)
    assert_allclose(run(*arrays)[0], model(*map(gd.to_tensor, arrays)).numpy(), rtol=1e-13)


def test_squeeze_drops_the_rows_only_if_their_count_is_fixed(export):
    example = np.array([[[1.0], [2.0]]])
    assert_array_equal(export(gd.squeeze, example, fixed_argnums=0)(example)[0], [1, 2])
    with pytest.raises(ValueError, match="Name the axes to drop"):
        export(gd.squeeze, example)
    assert export(gd.squeeze, np.ones((2, 2, 1)))(np.ones((3, 2, 1)))[0].shape == (3, 2)


_WIDE = np.concatenate([10.0 ** np.arange(-300, 300, 7), np.linspace(0, 26, 400), [np.inf, np.nan]])
_FUNCTIONS = "acos acosh asin asinh atan atanh cosh expm1 log10 log1p log2 sinh tan trunc"


def test_functions_with_no_float64_kernel_keep_their_digits(export):
    names, special = _FUNCTIONS.split(), ["erf", "erfc"]
    functions = [*[getattr(gd, n) for n in names], *[getattr(gd.special, n) for n in special]]
    references = [*[getattr(np, n) for n in names], *[getattr(scipy.special, n) for n in special]]
    x = np.concatenate([_WIDE, -_WIDE])
    results = export(lambda x: [function(x) for function in functions], np.ones(2))(x)
    for found, reference in zip(results, references, strict=True):
        with np.errstate(all="ignore"):
            # SciPy's erfc loses digits in its tail, and onnxruntime's cosine next to its zeros.
            tolerance = 1e-12 if reference in (scipy.special.erfc, np.tan) else 4e-15
            assert_allclose(found, reference(x), rtol=tolerance, err_msg=reference.__name__)


def test_nan_is_neither_dropped_nor_spread(export):
    def model(x):
        return gd.max(x), gd.argsort(x), gd.maximum(x, 0), gd.where(x > 0, gd.sqrt(x), 0)

    x = np.array([4, np.nan, -1, np.inf])
    expected = [np.nan, [2, 0, 3, 1], [4, np.nan, 0, np.inf], [2, 0, 0, np.inf]]
    for found, exact in zip(export(model, np.ones(2))(x), expected, strict=True):
        assert_array_equal(found, exact)


def test_any_text_can_name_a_value(export):
    keys = ["v0", "a\n'b\"); %s {", "", "x_v0"]
    run = export(lambda x: {key: x["v0"] + i for i, key in enumerate(keys)}, {"v0": np.ones(2)})
    assert (run.inputs, run.outputs) == (["x_v0"], ["v0", keys[1], "_", "x_v0_"])
    assert_array_equal(run([1.0]), [[1], [2], [3], [4]])


def test_a_size_that_python_needs_can_be_fixed(export):
    def model(x, terms):
        return sum(x * term for term in terms)

    with pytest.raises(TypeError, match="fixed_argnums"):
        export(model, np.ones(3), np.ones(2))
    run = export(model, np.ones(3), np.ones(2), fixed_argnums=1)
    assert_array_equal(run([2.0], [3.0, 4.0]), [[14]])


_STATE = gd.zeros(())


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: gd.special.gammaln(x), NotImplementedError, "ONNX lacks the operator gammaln"),
        (lambda x: gd.abs(gd.fft.fft(x, axis=1)), NotImplementedError, "ONNX lacks.*fft"),
        (lambda x: x + gd.random.normal(0, 1, 2), ValueError, "draws random numbers"),
        (lambda x: x + np.random.rand(), ValueError, "draws random numbers"),
        (lambda x: _STATE.copy_(x.sum()), ValueError, "writes to a tensor"),
        (lambda x: None, ValueError, "returns nothing"),
        (lambda x: "text", TypeError, "no tensor"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(path, function, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        gd.export.to_onnx(function, (np.ones((3, 2)),), path)
    assert (path.read_bytes(), _STATE.item()) == (b"old", 0)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        gd.export.to_onnx(gd.sin, (np.ones(2),), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_missing_extra_names_the_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install 'gradatim\[onnx\]'"):
        gd.export.to_onnx(gd.sin, (np.ones(2),), path)
