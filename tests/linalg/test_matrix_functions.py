"""sqrtm, logm, polar and matrix_function where eigenvalues repeat or nearly do, against mpmath."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest

import gradatim as gd
from gradatim import linalg

RNG = np.random.default_rng(3)
Q, R = np.linalg.qr(RNG.normal(size=(2, 3, 3))).Q
SLOPE, WEIGHTS = RNG.normal(size=(2, 3, 3)) / 2
#: Offsets of the eigenvalues: equal, nearly equal, on two scales at once, and apart.
OFFSETS = np.array(
    [[0, 0, 0], [0, 1e-14, 3e-14], [0, 1e-7, 0.7], [0, 1e-8, 1e-4], [0, 0.03, 0.1], [0, 0.5, 2]]
)
STRAINS = Q * OFFSETS[:, None] @ Q.T


def derivatives(g, order):
    """Differences with a tiny step, at so many digits that they are exact."""
    with mp.workdps(130):
        step = mp.mpf(10) ** -20
        values, found = [g(i * step) for i in range(order + 1)], []
        for k in range(order + 1):
            found.append(float(values[0] / step**k))
            values = [b - a for a, b in itertools.pairwise(values)]
        return found


def of_eigenvalues(f, a):
    values, vectors = mp.eigsy((a + a.T) / 2)
    return vectors * mp.diag([f(x) for x in values]) * vectors.T


def along_the_slope(function, stack, order):
    def total(t):
        results = [function(mp.matrix(a.tolist()) + t * mp.matrix(SLOPE.tolist())) for a in stack]
        return sum(y[at] * WEIGHTS[at] for y in results for at in np.ndindex(3, 3))

    return derivatives(total, order)


def spectral(f, precise):
    return functools.partial(linalg.matrix_function, f), functools.partial(of_eigenvalues, precise)


FUNCTIONS = {
    "sqrtm": (linalg.sqrtm, lambda a: of_eigenvalues(mp.sqrt, a), np.eye(3) + STRAINS),
    "logm": (linalg.logm, lambda a: of_eigenvalues(mp.log, a), np.eye(3) + STRAINS),
    "rotation": (
        lambda a: linalg.polar(a).U,
        lambda a: a * of_eigenvalues(lambda x: 1 / mp.sqrt(x), a.T * a),
        R @ (np.eye(3) + STRAINS),
    ),
    "stretch": (
        lambda a: linalg.polar(a).P,
        lambda a: of_eigenvalues(mp.sqrt, a.T * a),
        R @ (np.eye(3) + STRAINS),
    ),
    "terms that cancel": (*spectral(lambda x: gd.exp(x) - 1, mp.expm1), STRAINS),
    "steep": (*spectral(lambda x: gd.tanh(9 * x), lambda x: mp.tanh(9 * x)), STRAINS),
    "a kink in a small gap": (
        *spectral(lambda x: gd.maximum(x, 0), lambda x: max(x, 0)),
        [Q * [-1e-5, 1e-5, 1e-5] @ Q.T],
    ),
    "a step": (*spectral(gd.sign, mp.sign), [Q * [-1e-3, 1e-3, 1] @ Q.T]),
}


@functools.cache
def expected(name):
    return along_the_slope(*FUNCTIONS[name][1:], 4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_at_any_gap(series, name):
    function, _, stack = FUNCTIONS[name]
    found = series(lambda t: (function(np.array(stack) + t * SLOPE) * WEIGHTS).sum(), 0, 4)
    np.testing.assert_allclose(found, expected(name), rtol=1e-10)


def test_single_precision():
    function, _, stack = FUNCTIONS["logm"]
    stack, slope, weights = (x.astype("float32") for x in (stack, SLOPE, WEIGHTS))
    found = gd.func.hessian(lambda t: (function(stack + t * slope) * weights).sum())(np.float32(0))
    assert found.dtype == "float32"
    assert found.item() == pytest.approx(expected("logm")[2], rel=1e-5)


def test_a_rotation_is_smooth_beside_a_tiny_singular_value(series):
    function, precise, _ = FUNCTIONS["rotation"]
    a = R * [2, 1, 1e-11] @ Q
    found = series(lambda t: (function(a + t * SLOPE) * WEIGHTS).sum(), 0, 3)
    np.testing.assert_allclose(found, along_the_slope(precise, [a], 3), rtol=1e-10)


def test_what_the_function_reads_has_derivatives_too(series):
    def power(t):
        a = np.eye(3) + STRAINS[2] + t * SLOPE
        return (linalg.matrix_function(lambda x: x ** (1.5 + t), a) * WEIGHTS).sum()

    def precise(t):
        a = mp.matrix((np.eye(3) + STRAINS[2]).tolist()) + t * mp.matrix(SLOPE.tolist())
        y = of_eigenvalues(lambda x: x ** (1.5 + t), a)
        return sum(y[at] * WEIGHTS[at] for at in np.ndindex(3, 3))

    np.testing.assert_allclose(series(power, 0, 3), derivatives(precise, 3), rtol=1e-10)


def test_a_weight_of_zero_hides_no_term_from_its_own_gradient(mode):
    def slope(weights):
        def y(t):
            a = np.eye(3) + STRAINS + t * SLOPE
            return linalg.matrix_function(lambda x: weights[0] * x + weights[1] * gd.log(x), a)

        return gd.func.grad(lambda t: (y(t) * WEIGHTS).sum())(np.float64(0))

    found = mode(gd.func.grad(slope))(np.array([1.0, 0.0])).numpy()
    linear = len(STRAINS) * ((SLOPE + SLOPE.T) / 2 * WEIGHTS).sum()
    np.testing.assert_allclose(found, [linear, expected("logm")[1]], rtol=1e-12)


def test_a_pole_between_two_eigenvalues(mode):
    def corner(c, a):
        return linalg.matrix_function(lambda x: c / x, a)[0, 1]

    mixed = gd.func.grad(lambda c, a: gd.func.grad(corner, 1)(c, a).sum(), (0, 1))
    assert mode(mixed)(np.array(3.0), np.diag([-1.0, 1]))[0].item() == pytest.approx(1)


def test_a_matrix_that_is_left_out_adds_nothing_to_a_gradient(mode):
    def loss(power, a):
        y = linalg.matrix_function(lambda x: x**power, a)
        return gd.where(a[:, :1, :1] > 0, y, 0).sum()

    a = np.array([2.0, -1, 3])[:, None, None] * np.eye(2)
    for_power, for_a = mode(gd.func.grad(loss, (0, 1)))(np.array(0.5), a)
    assert for_power.item() == pytest.approx(2 * (2**0.5 * np.log(2) + 3**0.5 * np.log(3)))
    np.testing.assert_allclose(for_a.numpy()[:, 0, 1], [0.5 / 2**0.5, 0, 0.5 / 3**0.5])


@pytest.mark.parametrize("mapped", [False, True])
def test_a_parameter_for_each_matrix(mode, mapped):
    def propagated(a, time):
        time = time if mapped else time[:, None]
        return linalg.matrix_function(lambda x: gd.exp(-1j * time * x), a)

    def loss(function, a, times):
        return (function(a + a.mT, times) * (WEIGHTS + 1j * Q)).real.sum()

    def by_series(a, times):
        return linalg.expm(-1j * times[:, None, None] * a)

    function, args = gd.func.vmap(propagated) if mapped else propagated, (STRAINS, np.arange(6) / 4)
    found = mode(gd.func.grad(functools.partial(loss, function), (0, 1)))(*args)
    for x, y in zip(
        found, gd.func.grad(functools.partial(loss, by_series), (0, 1))(*args), strict=True
    ):
        np.testing.assert_allclose(x.numpy(), y.numpy(), atol=1e-12)


def test_the_stiffness_at_zero_strain_is_that_of_linear_elasticity(mode):
    def hencky(f):
        strain = linalg.logm(f.mT @ f) / 2
        return (strain**2).sum() + gd.trace(strain) ** 2

    def corotated(f):
        u, stretch = linalg.polar(f)
        return ((f - u) ** 2).sum() + (gd.trace(stretch) - 3) ** 2

    pairs = np.einsum("ij,kl->ijkl", np.eye(3), np.eye(3))
    hooke = 2 * pairs + pairs.transpose(0, 2, 1, 3) + pairs.transpose(0, 2, 3, 1)
    for energy in (hencky, corotated):
        found = mode(gd.func.vmap(gd.func.hessian(energy)))(np.tile(np.eye(3), (2, 1, 1)))
        np.testing.assert_allclose(found.numpy(), [hooke] * 2, atol=1e-14)


def test_a_large_root_has_high_derivatives(rng):
    q = np.linalg.qr(rng.normal(size=(80, 80))).Q
    values = np.repeat([1.0, 4.0], 40)
    third = functools.reduce(
        lambda f, _: gd.func.grad(f),
        range(3),
        lambda t: gd.trace(linalg.sqrtm(q * values @ q.T + t * np.eye(80))),
    )
    assert third(np.float64(0)).item() == pytest.approx((3 / 8 * values**-2.5).sum(), rel=1e-12)


def test_a_singular_matrix_has_a_root_and_an_indefinite_one_has_none(mode):
    v = np.array([1.0, 2, 3]) / 7
    found = mode(linalg.sqrtm)(np.array([np.outer(v, v), np.diag([1.0, -1e-6, 1])])).numpy()
    np.testing.assert_allclose(found[0] @ found[0], np.outer(v, v), atol=1e-15)
    assert np.isnan(found[1]).all()


def test_a_saved_program_keeps_the_rules(tmp_path):
    with gd.static.program_guard(gd.static.Program()) as program:
        a = gd.static.data("a", [None, 3, 3], "float64")
        a.stop_gradient = False
        y = linalg.logm(a) + linalg.sqrtm(a) + linalg.matrix_function(lambda x: x**3, a)
        total = ((y + linalg.polar(a).P) * WEIGHTS).sum()
    gd.static.save(program, tmp_path / "saved", [total, a])
    loaded, (total, a) = gd.static.load(tmp_path / "saved")
    with gd.static.program_guard(loaded):
        slopes = gd.static.gradients([total], [a])
    (found,) = gd.static.Executor().run(loaded, {"a": np.tile(np.eye(3), (2, 1, 1))}, slopes)
    np.testing.assert_allclose(found, [5.5 * (WEIGHTS + WEIGHTS.T) / 2] * 2)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x * np.arange(3), ValueError, r"elementwise.*gave"),
        (lambda x: gd.cumsum(x * np.ones((6, 1)), 0), ValueError, "mixed them"),
        (lambda x: [x], TypeError, "result of f"),
        (2.0, TypeError, "matrix_function"),
    ],
)
def test_a_function_that_is_not_elementwise_is_refused(f, error, message):
    with pytest.raises(error, match=message):
        linalg.matrix_function(f, STRAINS)


def test_too_many_divided_differences_are_refused():
    hessian = gd.func.hessian(lambda t: linalg.logm(np.eye(300) * t).sum())
    with pytest.raises(ValueError, match=r"order 2 .* 300 × 300"):
        hessian(1.0)
