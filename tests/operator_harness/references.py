"""What an entry should give, worked out from its reference alone."""

import functools
import itertools
import math
import warnings
import zlib

import mpmath
import numpy as np

from gradatim.testing.differences import differentiate

ORDER = 3
PRECISE_ORDER = 6
#: The shapes that the inputs of an elementwise entry take in turn. 19 rows leave a ragged tile.
LAYOUTS = {
    "equal": [(19,)],
    "broadcast": [(5, 1), (1, 2), ()],
    "empty": [(0, 2), (2,)],
}


def generator(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def is_inexact(array):
    return array.dtype.kind in "fc"


def in_precision(array, precision):
    """Return a copy with floats in `precision`, the name of a real dtype."""
    dtypes = {"f": precision, "c": np.result_type(precision, "complex64")}
    return np.array(array, dtypes.get(array.dtype.kind))


def flattened(result):
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in flattened(item)]
    return [result]


def differentiable(case):
    """Return the positions of the inputs that have gradients."""
    drawn = [np.asarray(given.draw(generator(), given.shape)) for given in case.inputs]
    return tuple(i for i, x in enumerate(drawn) if is_inexact(x) and not case.inputs[i].frozen)


def _random_like(array, rng):
    parts = rng.uniform(0.5, 1, (2, *array.shape)) * rng.choice([-1, 1], (2, *array.shape))
    return parts[0] + 1j * parts[1] if array.dtype.kind == "c" else parts[0]


def _rounded(array):
    """Return numbers that both precisions hold, so that one reference serves both."""
    array = np.asarray(array)
    with np.errstate(over="ignore"):
        single = in_precision(array, "float32")
    return in_precision(np.where(np.isfinite(single), single, array), "float64")


def _drawn(case, shapes, rng):
    return [_rounded(x.draw(rng, shape)) for x, shape in zip(case.inputs, shapes, strict=True)]


class Problem:
    """An entry at one point, with the inputs at the positions `moving` free to move.

    Forward mode is checked on every entry of the outputs. Reverse mode is checked on a loss, a
    cubic, so that even the higher derivatives of a linear operator pass through its rules.
    """

    def __init__(self, case, arrays, moving):
        rng = generator(str(case), "directions")
        self.case, self.arrays, self.moving = case, arrays, moving
        self.values = self.evaluate(arrays)
        #: The positions of the outputs that have derivatives.
        self.smooth = [i for i, y in enumerate(self.values) if is_inexact(y)] if moving else []
        self.finite = [np.isfinite(self.values[i]) for i in self.smooth]
        #: For each order, a direction for each moving input.
        self.directions = [
            [
                _rounded(case.inputs[i].project(_random_like(arrays[i], rng) / 2))
                for i in self.moving
            ]
            for _ in range(ORDER)
        ]
        self.weights = []
        for i, finite in zip(self.smooth, self.finite, strict=True):
            size = np.abs(self.values[i]).max(initial=0, where=finite)
            self.weights.append(_rounded(_random_like(self.values[i], rng) / max(size, 1e-3)))
        self._lines = {}

    def evaluate(self, arrays):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = self.case.on_numpy(*[array.copy() for array in arrays])
        return [np.asarray(leaf) for leaf in flattened(result)]

    def dtypes(self, precision):
        arrays = [in_precision(array, precision) for array in self.arrays]
        if precision == "float64" or not any(map(is_inexact, arrays)):
            return [y.dtype for y in self.values]
        if self.case.reference is None:
            return [y.dtype for y in self.evaluate(arrays)]
        return [in_precision(y, precision).dtype for y in self.values]

    def _entries_and_loss(self, arrays):
        values = self.evaluate(arrays)
        outputs = [np.where(f, values[i], 0) for i, f in zip(self.smooth, self.finite, strict=True)]
        terms = [((y * w).real + 2) ** 3 for y, w in zip(outputs, self.weights, strict=True)]
        return np.concatenate([*map(np.ravel, outputs), [sum(map(np.sum, terms))]])

    def line(self, mix):
        """Return the derivatives along a combination of the directions, and their errors."""
        if mix not in self._lines:
            steps = {
                i: sum(c * direction[k] for c, direction in zip(mix, self.directions, strict=False))
                for k, i in enumerate(self.moving)
            }

            def along(t):
                moved = {i: np.asarray(self.arrays[i] + t * step) for i, step in steps.items()}
                return self._entries_and_loss([moved.get(i, x) for i, x in enumerate(self.arrays)])

            eps = max(np.finfo(self.values[i].dtype).eps for i in self.smooth)
            self._lines[mix] = np.array(differentiate(along, ORDER, float(eps)))
        return self._lines[mix]

    def mixed(self, order):
        """Return the derivative along each of the first `order` directions once, and its error."""
        mixes = [(1, *signs) for signs in itertools.product((1, -1), repeat=order - 1)]
        scale = len(mixes) * math.factorial(order)
        lines = [self.line(mix)[:, order - 1] / scale for mix in mixes]
        derivative = sum(math.prod(mix) * line[0] for mix, line in zip(mixes, lines, strict=True))
        return derivative, sum(line[1].real for line in lines)

    def vagueness(self):
        """Return how poorly the values fix the highest derivative, as next to a kink."""
        if not self.smooth:
            return 0
        derivative, error = self.mixed(ORDER)
        return error[:-1].max(initial=0) / (1 + np.abs(derivative[:-1]).max(initial=0))


def shapes_of(case, layout):
    if case.elementwise:
        return list(itertools.islice(itertools.cycle(LAYOUTS[layout]), len(case.inputs)))
    return [given.shape for given in case.inputs]


@functools.lru_cache(maxsize=16)
def _sample(case, layout, number):
    """Return the problem at a point that is clear of kinks, or else the clearest of a few."""
    rng, found = generator(str(case), layout, number), []
    while len(found) < 6 and not (found and found[-1].vagueness() < 1e-5):
        found.append(
            Problem(case, _drawn(case, shapes_of(case, layout), rng), differentiable(case))
        )
    return min(found, key=Problem.vagueness)


@functools.lru_cache(maxsize=64)
def problem_of(case, layout, moving):
    sample = _sample(case, layout, 0)
    return sample if moving == sample.moving else Problem(case, sample.arrays, moving)


@functools.lru_cache(maxsize=64)
def neighbour_of(case, layout, moving, mapped):
    """Return the problem with other values in the inputs at the positions `mapped`."""
    first = problem_of(case, layout, moving)
    others = _drawn(case, shapes_of(case, layout), generator(str(case), layout, 1))
    arrays = [others[i] if i in mapped else x for i, x in enumerate(first.arrays)]
    return Problem(case, arrays, moving)


@functools.lru_cache(maxsize=4)
def precise_series(case):
    """Return points, a direction, and mpmath's derivatives along it, to one order past the last.

    The first few points are samples of the domain, and the rest are the entry's own.
    """
    rng, moving = generator(str(case), "precise"), differentiable(case)
    drawn = _drawn(case, [(3,)] * len(case.inputs), rng)
    arrays = [
        np.concatenate([x, np.array([point[i] for point in case.points], x.dtype)])
        for i, x in enumerate(drawn)
    ]
    speeds = dict(zip(moving, (1.0, -0.375, 0.75, 0.5, -0.25, 0.125), strict=False))
    series = []
    for point in zip(*[x.tolist() for x in arrays], strict=True):

        def along(t, point=point):
            moved = [x if isinstance(x, int) else mpmath.mpmathify(x) for x in point]
            moved = [x + t * speeds[i] if i in speeds else x for i, x in enumerate(moved)]
            return mpmath.mpmathify(case.on_mpmath(*moved))

        with mpmath.workdps(40):
            series.append([complex(term) for term in mpmath.diffs(along, 0, PRECISE_ORDER + 1)])
    series = np.array(series).T
    direction = [np.full_like(arrays[i], speed) for i, speed in speeds.items()]
    return arrays, direction, series if series.imag.any() else series.real
