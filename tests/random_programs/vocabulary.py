"""The names that a random program's source uses, beside those of its namespace `xp`."""

import collections
import functools
import zlib

import numpy as np
from operator_table import families

import gradatim as gd

CASES = [case for family in families().values() for case in family.CASES]
_BY_SOURCE = collections.defaultdict(list)
for _case in CASES:
    _BY_SOURCE[_case.source].append(_case)
# Behind a built-in method, so that `gd.jit` doesn't look through the whole table at each trace.
_cases_of = _BY_SOURCE.get


class Draws:
    """Input arrays. Each depends on its own name alone, so that others can be removed."""

    def __init__(self, seed, dtype):
        self._seed, self._dtype = seed, dtype

    def _generator(self, name):
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def reals(self, name, shape):
        return np.asarray(self._generator(name).uniform(-1, 1, shape), self._dtype)

    def weights(self, name, shape):
        return np.asarray(self.reals(name, shape) / max(1, shape[0] / 4) ** 0.5, self._dtype)

    def indices(self, name, size, shape):
        return self._generator(name).integers(-size, size, shape)

    def sample(self, values, shape, dtype):
        kinds = {"f": self._dtype, "c": np.result_type(self._dtype, "complex64")}
        return np.array(values, dtype).astype(kinds.get(np.dtype(dtype).kind, dtype)).reshape(shape)


def leaves_of(result):
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in leaves_of(item)]
    return [result]


def _reference(source, *args):
    cases, shapes = _cases_of(source), [np.shape(arg) for arg in args]
    fitting = [case for case in cases if [given.shape for given in case.inputs] == shapes]
    return (fitting or cases)[0].on_numpy(*map(np.array, args))


def entry(xp, source, index, like):
    """Return an entry of the table as a function to one real result, of the dtype of `like`."""
    whole = _cases_of(source)[0].on(gd) if xp is gd else functools.partial(_reference, source)

    def function(*args):
        # Some entries write to their inputs.
        results = leaves_of(whole(*[xp.asarray(arg, copy=True) for arg in args]))
        y = xp.asarray(results[index % len(results)])
        return xp.astype(y.real + y.imag / 2 if y.dtype.kind == "c" else y, like.dtype)

    return function


def hermitian(xp, x):
    return (x + xp.conj(x.mT)) / 2


def written(x, key, value):
    x = x * 1
    x[key] = value
    return x


def frozen(x):
    x = x + 0
    x.stop_gradient = True
    return x


def hooked(x, factor):
    x = x * 1
    if isinstance(x, gd.Tensor) and not x.stop_gradient:
        x.register_hook(lambda gradient: factor * gradient)
    return x


class _Cube(gd.PyLayer):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * 3 * ctx.saved_tensor()[0] ** 2 * gradient


def cubed(x, factor):
    """Return the cube, by a layer whose backward rule is `factor` times the true one."""
    return _Cube.apply(x, factor) if isinstance(x, gd.Tensor) else x**3


_sine = gd.func.custom_jvp(lambda x: gd.sin(x))
_sine.defjvp(lambda xs, ts: (_sine(xs[0]), gd.cos(xs[0]) * ts[0]))


def ruled(xp, x):
    """Return the sine, by a function with a forward rule of its own."""
    return _sine(x) if xp is gd else np.sin(x)


_HELPERS = (Draws, entry, hermitian, written, frozen, hooked, cubed, ruled)
NAMES = {
    "xp": gd,
    "grad": gd.grad,
    "inf": np.inf,
    "nan": np.nan,
    **{item.__name__: item for item in _HELPERS},
}
