import numpy as np
import pytest

import gradatim as gd


def quantised(x, w):
    steps = gd.astype(gd.astype(10 * gd.tanh(x @ w), "int16") * 2, "float64")
    return gd.sum(steps * gd.sin(x @ w), axis=0), gd.astype(steps, "int8"), x


def test_what_has_no_native_code_runs_on_numpy_and_is_explained(rng):
    x, w = rng.normal(size=(50, 3)), rng.normal(size=(3, 4))
    compiled = gd.jit(quantised)
    total, small, same = compiled(x, w)
    steps = (10 * np.tanh(x @ w)).astype("int16") * 2
    np.testing.assert_allclose(total, (steps * np.sin(x @ w)).sum(axis=0), rtol=1e-13)
    assert small.dtype == "int8" and np.array_equal(small, steps) and np.array_equal(same, x)
    text = compiled.explain(x, w)
    assert "runs on NumPy, because there is no native code for int16" in text and "50 rows" in text


def test_strict_refuses_work_on_rows_that_would_leave_the_tiles(rng):
    with pytest.raises(RuntimeError, match=r"int16.*strict"):
        gd.jit(quantised, strict=True)(rng.normal(size=(50, 3)), rng.normal(size=(3, 4)))


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("dtype", ["float64", "uint8"])
def test_results_share_no_memory_with_the_users_array(backend, dtype):
    x = np.arange(6, dtype=dtype)
    same, part = gd.jit(lambda x: (x, x[1:3]), backend=backend)(x)
    x[:] = 9
    assert same.tolist() == [0, 1, 2, 3, 4, 5] and part.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"), [({"backend": "c"}, "Choose"), ({"device": "gpu"}, "CPU")]
)
def test_an_unknown_backend_or_device_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gd.jit(gd.sin, **options)
