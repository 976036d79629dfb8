import numpy as np

from operator_table import between, case, complexes, elementwise, given, positive, reals

NOTES = {
    "special.xlogy": "Where `x` is zero, so is the derivative for `y`, even at `y` = 0.",
    "special.logsumexp": "Where the largest entries are infinite, they share the gradient evenly.",
}

_NEAR_ZERO = [0.0, 1e-9, -1e-3]
_MASK = given([[0, -np.inf, 0], [-np.inf, 0, -np.inf]], frozen=True)

# SciPy's polygamma always gives float64, so its entries name it as their reference.


def _harmonics_to_degree_two(vectors):
    x, y, z = vectors.T
    terms = [1 + 0 * x, y, z, x, x * y, y * z, 2 * z * z - x * x - y * y, x * z, x * x - y * y]
    return np.stack(terms, axis=1) * np.sqrt(
        np.array([4, 12, 12, 12, 60, 60, 5, 60, 15]) / 16 / np.pi
    )


CASES = [
    elementwise("xp.special.erf(x)", points=[*_NEAR_ZERO, 0.875, -6.0]),
    elementwise("xp.special.erfc(x)", points=[*_NEAR_ZERO, -6.0, 20.0]),
    elementwise("xp.special.erfinv(x)", between(-0.8, 0.8), points=[*_NEAR_ZERO, 0.999]),
    elementwise("xp.special.ndtr(x)", precise="mp.ncdf(x)", points=[*_NEAR_ZERO, -30.0, 9.0]),
    elementwise(
        "xp.special.gammaln(x)",
        positive(),
        precise="mp.log(abs(mp.gamma(x)))",
        points=[1e-3, -2.25, 1e4],
    ),
    elementwise(
        "xp.special.erfcx(x)",
        precise="mp.exp(x * x) * mp.erfc(x)",
        points=[0.0, 1.8, 2.5, 3.4, 3.6, 1e3, -5.0],
    ),
    elementwise(
        "xp.special.log_ndtr(x)", precise="mp.log(mp.ncdf(x))", points=[-1.0, -4.0, -300.0, 9.0]
    ),
    elementwise(
        "xp.special.ndtri(x)",
        between(0.1, 0.9),
        precise="mp.sqrt(2) * mp.erfinv(2 * x - 1)",
        points=[0.5, 1e-4],
    ),
    elementwise("xp.special.gamma(x)", positive(), points=[-2.25, 20.0]),
    case("xp.special.psi(x) + xp.special.sinc(x)", positive((3,))),
    elementwise("xp.special.digamma(x)", positive(), points=[1e-3, -0.3, -10.5, 1e4]),
    elementwise(
        "xp.special.polygamma(2, x)",
        between(1, 3),
        reference="scipy.special.polygamma(2, x)",
        points=[1e-2, -3.5, 50.0],
    ),
    case(
        "xp.special.polygamma([[0], [3]], x)",
        between(1, 3, (3,)),
        reference="scipy.special.polygamma([[0], [3]], x)",
    ),
    elementwise("xp.special.i0(x)", precise="mp.besseli(0, x)", points=[*_NEAR_ZERO, -30.0]),
    elementwise("xp.special.i1(x)", precise="mp.besseli(1, x)", points=[*_NEAR_ZERO, -30.0]),
    elementwise("xp.special.iv(-3, x)", precise="mp.besseli(3, x)", points=_NEAR_ZERO),
    elementwise("xp.special.j0(x)", precise="mp.besselj(0, x)", points=[*_NEAR_ZERO, -30.0]),
    elementwise("xp.special.j1(x)", precise="mp.besselj(1, x)", points=[*_NEAR_ZERO, -30.0]),
    elementwise("xp.special.jv(-3, x)", precise="mp.besselj(-3, x)", points=_NEAR_ZERO),
    elementwise("xp.special.expit(x)", precise="mp.sigmoid(x)", points=[*_NEAR_ZERO, 40.0, -40.0]),
    elementwise(
        "xp.special.log_expit(x)",
        precise="-mp.log1p(mp.exp(-x))",
        points=[*_NEAR_ZERO, 40.0, -40.0],
    ),
    elementwise(
        "xp.special.logit(x)",
        between(0.2, 0.8),
        precise="mp.log(x / (1 - x))",
        points=[0.5, 0.5 - 1e-9, 0.25, 1e-4, 0.9999],
    ),
    elementwise(
        "xp.special.xlogy(x, y)", reals(), positive(), precise="x * mp.log(y)", points=[(0.0, 2.0)]
    ),
    elementwise(
        "xp.special.xlog1py(x, y)",
        reals(),
        positive(),
        precise="x * mp.log1p(y)",
        points=[(0.0, 2.0), (2.0, 1e-12)],
    ),
    elementwise("xp.special.entr(x)", positive(), precise="-x * mp.log(x)", points=[1e-4, 1e6]),
    elementwise(
        "xp.special.rel_entr(x, y)",
        positive(),
        positive(),
        precise="x * mp.log(x / y)",
        points=[(1.0, 1.0 + 1e-9), (1e-3, 5.0), (3.0, 1e-3)],
    ),
    case("xp.special.solid_harmonics(2, x)", (2, 3), reference=_harmonics_to_degree_two),
    case("xp.special.softmax(x)"),
    case("xp.special.softmax(x + y, axis=-1)", (2, 3), _MASK),
    case("xp.special.softmax(x, axis=1)", (0, 3)),
    case("xp.special.log_softmax(x, axis=(0, 2))", (2, 2, 3)),
    case("xp.special.softmax(x, 1) + xp.special.log_softmax(x, 0)", complexes((2, 3))),
    case("xp.special.logsumexp(x + 7j, axis=1)", complexes((2, 3))),
    case("xp.special.logsumexp(x, 1, y, return_sign=True)", complexes((2, 3)), complexes((3,))),
    case("xp.special.logsumexp(x)"),
    case("xp.special.logsumexp(x + y, axis=1, keepdims=True)", (2, 3), _MASK),
    case("xp.special.logsumexp(x, axis=0, b=y)", (2, 3), positive((3,))),
    case(
        "xp.special.logsumexp(x, axis=1, b=y, return_sign=True)",
        between(0, 0.3, (2, 3)),
        given([[3.0, 0.0, -1.0], [-4.0, 1.0, 0.5]]),
    ),
]
