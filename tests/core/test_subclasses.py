"""An array that means more than its entries is refused, and never read as its bare numbers."""

import numpy as np
import pytest

import gradatim as gd

MASKED = np.ma.masked_values([1.0, -999.0, 3.0], -999.0)


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


def fed(array):
    with gd.static.program_guard(program := gd.static.Program()):
        total = gd.static.data("x", [3]).sum()
    return gd.static.Executor("numpy").run(program, {"x": array}, [total])


@pytest.mark.parametrize(
    "source",
    [
        "gd.to_tensor(array)",
        "gd.to_tensor([[array], [array]])",
        "gd.from_dlpack(array)",
        "gd.mean(array)",
        "x - array",
        "x.copy_(array)",
        "np.concatenate([x, array])",
        "gd.grad(w * 2, w, array)",
        "gd.func.grad(gd.sum)(array)",
        "gd.func.vmap(gd.sin)(array)",
        "gd.jit(lambda: x - array)()",
        "fed(array)",
    ],
)
@pytest.mark.parametrize(
    ("array", "cause"), [(MASKED, "masked entries"), (np.ones(3).view(Metres), "Metres")]
)
def test_a_mask_or_units_are_refused(source, array, cause):
    scope = {"gd": gd, "np": np, "fed": fed, "x": gd.ones(3), "w": gd.variable(np.ones(3))}
    with pytest.raises(TypeError, match=cause):
        eval(source, scope | {"array": array})


@pytest.mark.parametrize("key", [MASKED > 0, np.ma.masked_equal([0, 1], 1)])
def test_a_masked_index_is_refused(key):
    with pytest.raises(TypeError, match="masked entries"):
        gd.ones(3)[key]


def test_a_subclass_that_is_only_its_entries_is_read(tmp_path):
    mapped = np.memmap(tmp_path / "data", float, "w+", shape=2)
    for array in (mapped, np.ma.masked_values([0.0, 0.0], -999.0)):
        assert (gd.ones(2) + array).tolist() == gd.jit(gd.exp)(array).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_refused_where_its_star_would_change_meaning():
    matrix, x = np.matrix([[1.0, 2.0], [3.0, 4.0]]), gd.eye(2)
    assert (matrix @ x).tolist() == gd.to_tensor(matrix).tolist() == matrix.tolist()
    for product in (lambda: matrix * x, lambda: x * matrix):
        with pytest.raises(TypeError, match="asarray"):
            product()
