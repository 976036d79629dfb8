import math

import mpmath
import numpy as np
import pytest
import scipy.special

import gradatim as gd

S, F = gd.special, gd.nn.functional


def derivatives(function, x, order):
    """Return the derivatives of an elementwise function by nested reverse mode, from the 1st on."""
    x = gd.to_tensor(x, stop_gradient=False)
    found = [function(x)]
    for _ in range(order):
        found += gd.grad(found[-1], x, create_graph=True)
    return gd.stack(found[1:])


def forward_derivatives(function, x, order):
    return gd.stack(gd.func.taylor(function, x, order)[1:])


@pytest.fixture(params=[derivatives, forward_derivatives], ids=["reverse", "forward"])
def differentiate(request, mode):
    def run(function, x, order):
        return mode(lambda x: request.param(function, x, order))(np.array(x)).numpy()

    return run


def exactly(function, x, order):
    with mpmath.workdps(60):
        return [float(value) for value in mpmath.diffs(function, mpmath.mpf(x), order)][1:]


def row(t):
    return gd.stack([t, 0 * t, 0 * t - math.inf, 0 * t + 1])


def total(t):
    return mpmath.exp(t) + 1 + mpmath.e


@pytest.mark.parametrize("t", [1.0, 45.0, -45.0], ids=["tie", "dominant", "negligible"])
def test_log_sums_keep_their_digits(differentiate, t):
    def all_of(t):
        weighted = S.logsumexp(row(t), b=np.array([1.0, -1.0, 5.0, 3.0]))
        return [S.softmax(row(t))[0], S.log_softmax(row(t))[0], S.logsumexp(row(t)), weighted]

    references = [
        lambda t: mpmath.exp(t) / total(t),
        lambda t: t - mpmath.log(total(t)),
        lambda t: mpmath.log(total(t)),
        lambda t: mpmath.log(mpmath.exp(t) - 1 + 3 * mpmath.e),
    ]
    for index, reference in enumerate(references):
        found = differentiate(lambda t, index=index: all_of(t)[index], t, 3)
        np.testing.assert_allclose(found, exactly(reference, t, 3), rtol=1e-11)


def test_logsumexp_of_infinities_follows_scipy(mode):
    inf = math.inf
    a = np.array([[-inf, -inf], [inf, 1], [inf, inf], [np.nan, 1], [0, -40], [800, 0], [-inf, 2]])
    b = np.array([[1, 2], [1, 1], [1, 2], [1, 1], [1, 1], [0, 3], [1, -2.0]])

    def both(special, a, b):
        plain = special.logsumexp(a, 1)
        return [plain, special.logsumexp(a, 1, b), *special.logsumexp(a, 1, b, return_sign=True)]

    found = mode(lambda a, b: both(S, a, b))(a, b)
    with np.errstate(all="ignore"):
        for got, expected in zip(found, both(scipy.special, a, b), strict=True):
            np.testing.assert_allclose(got.numpy(), expected, rtol=1e-14)
    assert S.logsumexp(np.zeros((2, 0)), 1).tolist() == [-inf, -inf]


def test_a_sum_of_nothing_inside_another_has_no_part_in_its_slope(differentiate):
    def nested(t):
        return S.logsumexp(gd.stack([S.logsumexp(gd.stack([t - math.inf] * 2)), t * t]))

    assert differentiate(nested, 3.0, 2).tolist() == [6, 2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_far_tails_are_flat(differentiate, dtype):
    x = np.array([-math.inf, -1e30, 1e30, math.inf], dtype)
    ramps = [F.gelu, lambda x: F.gelu(x, "tanh"), F.silu, F.mish, F.softplus]
    found = differentiate(lambda x: sum(f(x) for f in (*ramps, S.erf, S.erfc, S.ndtr)), x, 3)
    assert found.tolist() == [[0, 0, 5, 5], [0] * 4, [0] * 4]
    assert all(f(x).tolist() == [0, 0, x[2], math.inf] for f in ramps)


def test_a_zero_weight_makes_a_logarithm_constant(differentiate):
    def terms(t):
        return S.xlogy(0.0, t) + S.xlog1py(0.0, t - 1) + S.rel_entr(0.0, t)

    assert not differentiate(terms, [0.0, 1e-300, 2.0], 3).any()


def test_relative_entropy_has_its_derivatives_far_from_equality(differentiate):
    y = np.array([1e-70, 1e-3, 1e70])
    found = differentiate(lambda y: S.rel_entr(1.5, y), y, 4)
    np.testing.assert_allclose(found, [-1.5 / y, 1.5 / y**2, -3 / y**3, 9 / y**4], rtol=1e-13)


def test_complex_log_sums_follow_scipy_in_ties_and_beside_huge_entries(mode):
    a = np.array([[1 + 2j, 1 - 1j, 0], [900 + 9j, 1, -math.inf], [-900, -901 + 4j, -900]])

    def both(special, a):
        weighted = special.logsumexp(a, 1, np.array([1j, -2, 0]))
        return [special.softmax(a, 1), special.logsumexp(a, 1), weighted]

    for got, expected in zip(mode(lambda a: both(S, a))(a), both(scipy.special, a), strict=True):
        np.testing.assert_allclose(got.numpy(), expected, rtol=1e-12)


def test_entropy_is_infinitely_steep_at_zero(differentiate):
    assert differentiate(S.entr, 0.0, 1).tolist() == [math.inf]


@pytest.mark.parametrize("order", [1, 2, 7, 30])
def test_polygamma_is_accurate_on_both_sides(mode, order):
    x = np.array([1e-3, 0.7, 9.0, 1e5, -0.5, -1e-3, -7.25, -20.5, -3 + 1e-8])
    with mpmath.workdps(60):
        expected = [float(mpmath.polygamma(order, value)) for value in x]
    np.testing.assert_allclose(mode(lambda x: S.polygamma(order, x))(x).numpy(), expected, 1e-13)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: S.erf(np.array(1j)), TypeError, "erf: complex128"),
        (lambda: S.polygamma(-1, 2.0), ValueError, "polygamma.*-1"),
        (lambda: S.jv(0.5, 2.0), ValueError, "jv.*whole.*0.5"),
        (lambda: S.softmax(np.ones(3), axis=1), np.exceptions.AxisError, "softmax"),
        (lambda: S.xlogy(np.ones(3), np.ones(2)), ValueError, r"xlogy.*\(3,\) and \(2,\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
