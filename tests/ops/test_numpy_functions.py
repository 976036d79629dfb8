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


A = np.array([[4.0, 9.0, -7.0], [1.0, 3.0, 5.0], [0.5, -1.0, 6.0]])
SAMPLES = {
    "a": A,
    "z": A + 1j * np.triu(A.T, 1)[::-1, ::-1],
    "tall": A[:, :2],
    "thin": np.diag([1, 1e-8]).astype("float32"),
    "ends": np.array([np.inf, -np.inf, -2.0, 0.0, 3.0]),
    "small": np.array([100, -3, 1], "int8"),
}


@pytest.mark.parametrize(
    "source",
    [
        "np.linalg.eigvalsh(a), np.linalg.eigvalsh(z), np.linalg.eigvalsh(z, 'U')",
        "abs(np.linalg.eigh(z).eigenvectors), np.linalg.eigh(a, UPLO='U').eigenvalues",
        "np.linalg.cholesky(a), np.linalg.cholesky(z), np.linalg.cholesky(z.T, upper=True)",
        "np.linalg.pinv(thin), np.linalg.pinv(a, 0.5), np.linalg.pinv(thin, rtol=None)",
        "np.linalg.lstsq(a, a[0]) + np.linalg.lstsq(tall, a) + np.linalg.lstsq(thin, thin[1])",
        "np.floor_divide(ends[None], ends[:, None]), np.divmod(ends, 2)[0], np.sinc(ends)",
        "np.outer(2, small), np.kron(small, 2), np.dot(small, 2), np.diff(thin, prepend=0.0)",
        "np.linspace(a[0], a[2], 4, dtype=int), np.interp(thin[0], thin[0, ::-1], thin[1])",
        "np.interp(ends, [-2, 0, 3], ends[1:4]), np.interp(a[2], [-1, 0, 1], ends[[2, 0, 4]])",
        "np.nan_to_num(ends, copy=False, posinf=1), ends",
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_numpys_conventions_hold_where_the_operators_have_others(source, compiled):
    def call(samples):
        return eval(source, {"np": np, **samples})

    with np.errstate(all="ignore"):
        expected = call(gd.tree.map(np.copy, SAMPLES))
    found = (gd.jit(call, "numpy") if compiled else call)(gd.tree.map(gd.to_tensor, SAMPLES))
    for tensor, array in zip(found, expected, strict=True):
        assert_allclose(tensor.numpy(), array, 1e-6, 1e-12, strict=True)


def test_the_triangle_that_numpy_ignores_has_no_gradient():
    a = gd.variable(A)
    vector = np.linalg.eigh(A).eigenvectors[:, 0]
    expected = np.outer(vector, vector) * (2 * np.tri(3) - np.eye(3))
    assert_allclose(gd.grad(np.linalg.eigvalsh(a)[0], a)[0], expected)


@pytest.mark.parametrize(
    "source", ["cholesky(-x)", "inv(x)", "solve(x, x[0])", "matrix_power(x, -1)"]
)
def test_numpy_raises_for_a_matrix_that_it_cannot_factorise(source):
    with pytest.raises(np.linalg.LinAlgError):
        eval(source, {**vars(np.linalg), "x": gd.variable(np.ones((2, 2)))})


@pytest.mark.parametrize(
    "source",
    [
        "np.sort(z)",
        "np.linalg.eigvals(np.tril(a))",
        "np.reciprocal(small)",
        "np.linalg.qr(a, 'r')",
        "np.linalg.matrix_rank(small)",
        "np.linalg.lstsq(tall[:, [0, 0]], a[0])[1]",
        "special.erf(z)",
    ],
)
def test_what_only_values_can_decide_is_as_in_numpy(source):
    found, expected = (
        eval(source, {"np": np, "special": scipy.special, **samples})
        for samples in (gd.tree.map(gd.to_tensor, SAMPLES), SAMPLES)
    )
    assert_allclose(found, expected, strict=True)


def test_numpy_does_not_write_to_a_copy_of_a_tensor():
    with pytest.raises(TypeError, match="can't write"):
        np.fill_diagonal(a=gd.zeros((2, 2)), val=1)


def test_each_method_has_its_function():
    assert [name for name in vars(Methods) if _stands_for(name) not in (None, *gd.__all__)] == []


def _stands_for(method):
    doc = vars(Methods)[method].__doc__ or ""
    return doc.split("`")[1].removeprefix("gd.") if doc.startswith("Return `gd.") else None
