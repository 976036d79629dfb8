"""Each elementwise primitive at every combination of edge values, for other engines to match."""

import inspect

import numpy as np

import gradatim as gd
from gradatim import primitives as p
from gradatim.core.operator import emit, operator

_BINARY = """add at_least at_most bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift
    bitwise_xor complex equal floor_divide less less_equal logical_and logical_or maximum minimum
    mul not_equal sub""".split()  # noqa: SIM905
_OTHERWISE_TESTED = "convert position power_of_two stop_gradient variable where"
#: NumPy's own choice between the zeros varies with the processor.
_EITHER_ZERO = "at_least at_most erfinv maximum minimum over_hypot power_term sign"


def edges(dtype):
    """Return them. None makes a result that is subnormal, or within 100 times of overflowing."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 39, 65, info.bits - 1, info.bits, -1, -2, -3]
        large = [info.max, info.max - 1, info.max // 3, info.min, info.min + 1]
        return np.array(sorted({n for n in small + large if n >= info.min}), dtype)
    if dtype.kind == "c":
        parts = [0, 1, -1, 1e-10, 0.5, -2.5]
        return np.array([complex(a, b) for a in parts for b in parts], dtype)
    sizes = np.array([0, 1e-15, 0.1, 0.5, 1, np.pi / 2, 2, 2.5, np.pi, 7, 1e15, np.inf], dtype)
    return np.array([*sizes, *-sizes, np.nan], dtype)


def _calls(dtype, lacking):
    for op in dict.fromkeys(x for x in vars(p).values() if isinstance(x, p.Elementwise)):
        name = op.name.removesuffix("_p")
        if dtype.kind in op.kinds and name not in f"{lacking} {_OTHERWISE_TESTED}".split():
            count = 2 if name in _BINARY else len(op.partials) or 1
            ordered = "order" in inspect.signature(op.result_type).parameters
            for params in [{"order": 0}, {"order": 2}] if ordered else [{}]:
                yield name, op, count, params


def check(run, dtype, lacking="", zeros=True):
    """Check `run(function, x, y)` against NumPy and SciPy."""
    dtype = np.dtype(dtype)
    calls = list(_calls(dtype, lacking))
    x, y = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))

    @operator
    def everything(x, y):
        # Integers have no negative powers.
        power = gd.where(y < 0, ~y, y) if dtype.kind == "i" else y
        return tuple(
            emit(op, *[x, x, power if op is p.pow_ else y][-count:], **params)
            for _, op, count, params in calls
        )

    def function(x, y):
        return everything(x, y)

    expected = gd.jit(function, backend="numpy")(x, y)
    for call, found, exact in zip(calls, run(function, x, y), expected, strict=True):
        found, exact, name = np.asarray(found), exact.numpy(), f"{call[0]} {call[3]}"
        if exact.dtype.kind not in "fc":
            np.testing.assert_array_equal(found, exact, name, strict=True)
            continue
        if exact.dtype.kind == "c":
            found, exact = (np.where(np.isfinite(z), z, np.nan) for z in (found, exact))
        info = np.finfo(exact.dtype)
        # Next to the zeros of these, the engines are accurate only absolutely.
        floor = 8 * info.eps if call[0] == "gammaln" or dtype.kind == "c" else 0
        np.testing.assert_allclose(
            found, exact, 200 * info.eps, max(floor, 1e3 * info.tiny), err_msg=name, strict=True
        )
        if zeros and exact.dtype.kind == "f" and call[0] not in _EITHER_ZERO.split():
            both = (exact == 0) & (found == 0)
            np.testing.assert_array_equal(np.signbit(found[both]), np.signbit(exact[both]), name)
