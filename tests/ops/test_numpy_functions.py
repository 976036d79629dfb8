import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from operator_table import families
from operator_table._entries import NUMPY

import gradatim as gd
from gradatim.core.methods import Methods

X = np.array([[0.5, -1.5, 2.0], [3.0, 0.25, -1.0]])


def _numpy_dispatches(case):
    """Whether the entry is NumPy's own source, in functions that ask their arguments first."""
    if case.reference is not None or any(name.startswith("nn.") for name in case.operators):
        return False
    functions = [eval(f"xp.{name}", {"xp": NUMPY}) for name in case.operators]
    asks = (np.ufunc, type(np.sum), np.dtype, type)
    return any(map(callable, functions)) and all(
        isinstance(function, asks) for function in functions if callable(function)
    )


@pytest.mark.parametrize("family", families())
def test_numpy_calls_each_operator_and_keeps_the_gradient(family):
    for case in filter(_numpy_dispatches, families()[family].CASES):
        rng = np.random.default_rng(0)
        arrays = [np.asarray(given.draw(rng, given.shape)) for given in case.inputs]

        def results(namespace, case=case, arrays=arrays):
            inputs = [
                gd.to_tensor(a, stop_gradient=a.dtype.kind not in "fc") * True for a in arrays
            ]
            return gd.tree.leaves(case.on(namespace)(*inputs))

        for found, expected in zip(results(NUMPY), results(gd), strict=True):
            found, expected = gd.asarray(found), gd.asarray(expected)
            assert found.requires_grad == expected.requires_grad, case.source
            assert_allclose(found.numpy(), expected.numpy(), strict=True, err_msg=case.source)


@pytest.mark.parametrize(
    "source",
    [
        "np.sum(x, 1, None, None, True)",
        "np.sum(a=x, out=None)",
        "np.std(x, 0, ddof=1)",
        "np.amax(x, 1)",
        "np.clip(x, -1, 1)",
        "np.clip(x, a_min=None, a_max=1)",
        "np.reshape(x, (3, 2), order='C')",
        "np.transpose(x)",
        "np.take(x, [4, 0])",
        "np.concatenate((x, x), 1)",
        "np.cumsum(x)",
        "np.sort(x, 0)",
        "np.copy(x)",
        "np.add.reduce(x)",
        "np.multiply.accumulate(x, axis=1)",
        "np.subtract.outer(x, x[0])",
        "np.i0(x)",
        "divmod(x, 0.4)[1] + divmod(5, x)[1]",
        "special.log1p(x * x)",
        "special.psi(x * x)",
        "np.fft.rfft(x, 4, 0, None)",
    ],
)
def test_numpys_own_spellings_are_translated(source):
    def call(x):
        return eval(source, {"np": np, "special": scipy.special, "x": x})

    found = call(gd.to_tensor(X, stop_gradient=False))
    assert found.requires_grad
    assert_allclose(found.numpy(), call(X), strict=True)


@pytest.mark.parametrize(
    "source", ["np.reshape(x, 6, order='F')", "np.sum(x, initial=1)", "np.add(x, 1, dtype='f4')"]
)
def test_an_option_that_no_operator_has_is_left_to_numpy(source):
    def call(x):
        return eval(source, {"np": np, "x": x})

    assert_allclose(call(gd.to_tensor(X)), call(X), strict=True)
    with pytest.raises(TypeError, match="drop its gradient"):
        call(gd.to_tensor(X, stop_gradient=False))


def test_each_method_has_its_function():
    assert [name for name in vars(Methods) if _stands_for(name) not in (None, *gd.__all__)] == []


def _stands_for(method):
    doc = vars(Methods)[method].__doc__ or ""
    return doc.split("`")[1].removeprefix("gd.") if doc.startswith("Return `gd.") else None
