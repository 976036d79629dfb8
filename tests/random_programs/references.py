"""What a program's values should be, by NumPy and SciPy. No derivative rule is used."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
from operator_table._entries import NUMPY, _Namespace
from scipy import special

from random_programs.program import code_of
from random_programs.vocabulary import NAMES

_CIRCLE, _RADIUS = np.exp(2j * np.pi * np.arange(24) / 24), 0.15


def _taylor(f, x, order, direction=1):
    """Cauchy's integral, for a function that is analytic well beyond the circle."""
    values = np.array([f(x + _RADIUS * z * direction) for z in _CIRCLE])
    series = np.fft.fft(values, axis=0).real / len(_CIRCLE)
    return [series[k] * math.factorial(k) / _RADIUS**k for k in range(order + 1)]


def _units(x):
    return np.eye(x.size).reshape(x.size, *x.shape)


def _jacobian(f):
    def at(x):
        columns = [f(x + 1e-30j * unit).imag * 1e30 for unit in _units(x)]
        return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)

    return at


def _hvp(f, x, v):
    slopes = [_taylor(f, x, 2, v + u)[2] - _taylor(f, x, 2, v - u)[2] for u in _units(x)]
    return np.reshape(slopes, x.shape) / 4


def _vmap(f, in_axes=0):
    def mapped(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        pairs = list(zip(args, axes, strict=True))
        (count,) = {len(arg) for arg, axis in pairs if axis == 0}
        return np.stack([f(*[a if at is None else a[i] for a, at in pairs]) for i in range(count)])

    return mapped


def _index_add(x, axis, index, source):
    result = x.copy()
    np.add.at(result, (slice(None),) * axis + (index,), source)
    return result


_FUNC = SimpleNamespace(
    **dict.fromkeys(["grad", "jacfwd", "jacrev"], _jacobian),
    jvp=lambda f, xs, ts: (f(*xs), f(xs[0] + 1e-30j * ts[0]).imag * 1e30),
    vjp=lambda f, x: (f(x), lambda w: (_jacobian(lambda p: np.sum(w * f(p)))(x),)),
    taylor=_taylor,
    derivative=lambda f, order: lambda x, *rest: _taylor(f, x, order)[order],
    laplacian=lambda f: lambda x: sum(_taylor(f, x, 2, unit)[2] for unit in _units(x)),
    hessian=lambda f: lambda x: np.stack([_hvp(f, x, unit) for unit in _units(x)]),
    hvp=_hvp,
    vmap=_vmap,
    stop_gradient=np.asarray,
)
_ACTIVATIONS = SimpleNamespace(
    relu=lambda x: np.maximum(x, 0),
    elu=lambda x: np.where(x > 0, x, np.expm1(x)),
    gelu=lambda x: x * special.ndtr(x),
    silu=lambda x: x * special.expit(x),
    softplus=lambda x: np.logaddexp(x, 0),
    mish=lambda x: x * np.tanh(np.logaddexp(x, 0)),
)
_NAMESPACE = _Namespace(
    NUMPY,
    func=_FUNC,
    nn=SimpleNamespace(functional=_ACTIVATIONS),
    to_tensor=np.asarray,
    operator=lambda function: function,
    index_add=_index_add,
)
_NAMES = NAMES | {"xp": _NAMESPACE, "frozen": np.asarray}


def has_reference(text):
    """Gradients have none but differences, and the table's for networks would import PyTorch."""
    network = "entry(" in text and "nn.functional" in text
    return not (network or text.startswith("grad("))


def reference_of(text, arrays):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return np.asarray(eval(code_of(text.replace(".detach()", "")), _NAMES | arrays))
