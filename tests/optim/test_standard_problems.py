"""The problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), against MINPACK through SciPy."""

import numpy as np
import pytest
from scipy.optimize import least_squares

import gradatim as gd

#: Each problem's residuals in an array namespace, its start, and its published least loss.
PROBLEMS = {}


def problem(start, least=0.0):
    def register(residuals):
        PROBLEMS[residuals.__name__] = residuals, np.array(start, float), least
        return residuals

    return register


def upto(n):
    return np.arange(1.0, n + 1)


def thousandths(text):
    return np.array(text.split(), float) / 1000


@problem([-1.2, 1] * 5)
def rosenbrock(xp, x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@problem([0.5, -2], 48.9842)
def freudenstein_roth(xp, x):
    return x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]


@problem([0, 1])
def powell_badly_scaled(xp, x):
    return 1e4 * x[0] * x[1] - 1, xp.sum(xp.exp(-x)) - 1.0001


@problem([1, 1])
def brown_badly_scaled(xp, x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem([1, 1])
def beale(xp, x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(xp, x):
    return 2 + 2 * upto(10) - xp.exp(upto(10) * x[0]) - xp.exp(upto(10) * x[1])


@problem([-1, 0, 0])
def helical_valley(xp, x):
    turns = xp.atan(x[1] / x[0]) / (2 * np.pi) + xp.where(x[0] < 0, 0.5, 0.0)
    return 10 * (x[2] - 10 * turns), 10 * (xp.hypot(x[0], x[1]) - 1), x[2]


@problem([1, 1, 1], 8.21487e-3)
def bard(xp, x):
    y = thousandths("140 180 220 250 290 320 350 390 370 580 730 960 1340 2100 4390")
    u = upto(15)
    return y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(xp, x):
    y = thousandths(".9 4.4 17.5 54 129.5 242 352.1 398.9 352.1 242 129.5 54 17.5 4.4 .9")
    return x[0] * xp.exp(-x[1] * ((8 - upto(15)) / 2 - x[2]) ** 2 / 2) - y


@problem([0.02, 4000, 250], 87.9458)
def meyer(xp, x):
    y = "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    return x[0] * xp.exp(x[1] / (45 + 5 * upto(16) + x[2])) - np.array(y.split(), float)


@problem([5, 2.5, 0.15])
def gulf(xp, x):
    t = upto(99) / 100
    return xp.exp(-(abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


@problem([0, 10, 20])
def box(xp, x):
    t = upto(10) / 10
    return xp.exp(-t * x[0]) - xp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


@problem([3, -1, 0, 1] * 3)
def powell_singular(xp, x):
    a, b, c, d = (x[i::4] for i in range(4))
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem([-3, -1, -3, -1])
def wood(xp, x):
    valleys = np.sqrt([100, 90]) * (x[1::2] - x[::2] ** 2)
    return valleys, 1 - x[::2], 10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(xp, x):
    y = thousandths("195.7 194.7 173.5 160 84.4 62.7 45.6 34.2 32.3 23.5 24.6")
    u = thousandths("4000 2000 1000 500 250 167 125 100 83.3 71.4 62.5")
    return y - x[0] * (u * u + u * x[1]) / (u * u + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(xp, x):
    t = upto(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(xp, x):
    y = thousandths(
        "844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580 558 538 522 506 490 "
        "478 467 457 448 438 431 424 420 414 411 406"
    )
    t = 10 * np.arange(33.0)
    return y - x[0] - x[1] * xp.exp(-t * x[3]) - x[2] * xp.exp(-t * x[4])


@problem([1, 2, 1, 1, 1, 1], 5.65565e-3)
def biggs(xp, x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * xp.exp(-t * x[0]) - x[3] * xp.exp(-t * x[1]) + x[5] * xp.exp(-t * x[4]) - y


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(xp, x):
    y = thousandths(
        "1366 1191 1112 1013 991 885 831 847 786 725 746 679 608 655 616 606 602 626 651 724 649 "
        "649 694 644 624 661 612 558 533 495 500 423 395 375 372 391 396 405 428 429 523 562 607 "
        "653 672 708 633 668 645 632 591 559 597 625 739 710 729 720 636 581 428 292 162 98 54"
    )
    t = np.arange(65) / 10
    return y - x[0] * xp.exp(-t * x[4]) - xp.exp(-((t[:, None] - x[8:]) ** 2) * x[5:8]) @ x[1:4]


@problem(np.zeros(12), 4.72238e-10)
def watson(xp, x):
    powers = np.vander(upto(29) / 29, 12, increasing=True)
    return (powers[:, :-1] * upto(11)) @ x[1:] - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


@problem(upto(10), 7.08765e-5)
def penalty_1(xp, x):
    return 1e-5**0.5 * (x - 1), xp.sum(x**2) - 0.25


@problem(np.full(10, 0.5), 2.93660e-4)
def penalty_2(xp, x):
    e, y, a = xp.exp(x / 10), np.exp(upto(10) / 10), 1e-5**0.5
    pairs, total = e[1:] + e[:-1] - y[1:] - y[:-1], xp.sum(upto(10)[::-1] * x**2)
    return x[0] - 0.2, a * pairs, a * (e[1:] - np.exp(-0.1)), total - 1


@problem(1 - upto(10) / 10)
def variably_dimensioned(xp, x):
    total = xp.sum(upto(10) * (x - 1))
    return x - 1, total, total**2


@problem(np.full(10, 0.1), 2.79506e-5)
def trigonometric(xp, x):
    return 10 - xp.sum(xp.cos(x)) + upto(10) * (1 - xp.cos(x)) - xp.sin(x)


@problem(np.full(10, 0.5))
def brown_almost_linear(xp, x):
    return x[:-1] + xp.sum(x) - 11, xp.prod(x) - 1


GRID, BELOW = upto(10) / 11, np.eye(10, k=-1)


@problem(GRID * (GRID - 1))
def boundary_value(xp, x):
    return 2 * x - (BELOW + BELOW.T) @ x + (x + GRID + 1) ** 3 / 242


@problem(GRID * (GRID - 1))
def integral_equation(xp, x):
    kernel = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return x + kernel @ (x + GRID + 1) ** 3 / 22


@problem(-np.ones(10))
def broyden_tridiagonal(xp, x):
    return (3 - 2 * x) * x - (BELOW + 2 * BELOW.T) @ x + 1


@problem(-np.ones(10))
def broyden_banded(xp, x):
    band = np.tri(10, k=1) - np.tri(10, k=-6) - np.eye(10)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


@problem(np.ones(5), 5)
def linear_full_rank(xp, x):
    return np.eye(10, 5) @ x - xp.sum(x) / 5 - 1


@problem(np.ones(5), 90 / 42)
def linear_rank_one(xp, x):
    return upto(10) * xp.sum(upto(5) * x) - 1


@problem(np.ones(5), 124 / 34)
def linear_with_zero_columns(xp, x):
    return np.array([0, *upto(8), 0]) * xp.sum(upto(4)[1:] * x[1:-1]) - 1


@problem(upto(8) / 9, 3.51687e-3)
def chebyquad(xp, x):
    values = [1 + 0 * x, 2 * x - 1]
    for _ in range(7):
        values.append(2 * values[1] * values[-1] - values[-2])
    return [xp.mean(values[i]) + (0 if i % 2 else 1 / (i * i - 1)) for i in range(1, 9)]


def solved(name, units=1.0, factor=1, max_iter=100):
    """Return the result, and the loss that MINPACK reaches."""
    residuals, start, _ = PROBLEMS[name]

    def flat(x):
        return np.hstack(gd.tree.leaves(residuals(np, x / units)))

    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    with np.errstate(all="ignore"):
        peer = least_squares(flat, factor * start * units, method="lm", x_scale="jac", **tight)
    x = gd.nn.Parameter(factor * start * units)
    compiled = gd.jit(lambda: residuals(gd, x / units), backend="numpy")
    result = gd.optim.LevenbergMarquardt([x]).run(compiled, max_iter=max_iter)
    assert result.loss == pytest.approx(np.sum(flat(x.numpy()) ** 2), rel=1e-8, abs=1e-24)
    return result, 2 * peer.cost


@pytest.mark.parametrize("mixed_units", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_goes_as_low_as_minpack_and_the_paper(name, mixed_units):
    _, start, published = PROBLEMS[name]
    units = 10.0 ** (mixed_units * np.random.default_rng(0).integers(-8, 9, len(start)))
    result, peer = solved(name, units)
    assert result.loss <= peer * (1 + 1e-6) + 1e-24
    assert result.loss <= published * (1 + 1e-5) + 1e-24
