"""Time sparse Jacobians and Hessians beside CasADi's SX functions. Needs casadi.

Each call takes NumPy arrays and ends with a SciPy matrix. With `--stencil`, it measures instead the
time and memory of the five-point stencil on a million unknowns, set-up included. With `--matrices`,
it times products and solves beside SciPy's.
"""

import resource
import sys
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from timing import best_times, restart_with_generous_malloc, seconds, timed

import gradatim as gd

UNKNOWNS, STEP = 10_000, 0.02


def van_der_pol(xp, x, u):
    return [(1 - x[1] ** 2) * x[0] - x[1] + u[0], x[0]]


def cart_pole(xp, x, u):
    sin, cos = xp.sin(x[1]), xp.cos(x[1])
    push = (u[0] + 0.1 * sin * (x[3] ** 2 + 9.81 * cos)) / (1 + 0.1 * sin**2)
    return [x[2], x[3], push, -push * cos - 9.81 * sin]


def chain(xp, x, u):
    ends = [u[0], *x[:4], u[1]]
    forces = [xp.tanh(b - a) for a, b in zip(ends, ends[1:])]  # noqa: B905, RUF007
    return [*x[4:], *[forces[i + 1] - forces[i] - 0.1 * x[4 + i] for i in range(4)]]


#: The numbers of states and of controls.
MODELS = {van_der_pol: (2, 1), cart_pole: (4, 1), chain: (8, 2)}


def defects(xp, model, columns):
    """Return the gap after each step of RK4, as a vector over the steps for each state."""
    states = MODELS[model][0]
    x, u = [c[:-1] for c in columns[:states]], [c[:-1] for c in columns[states:]]
    slopes = [model(xp, x, u)]
    for part in (0.5, 0.5, 1):
        slopes.append(model(xp, [a + part * STEP * k for a, k in zip(x, slopes[-1])], u))  # noqa: B905
    ends = [a + STEP / 6 * (k + 2 * l + 2 * m + n) for a, k, l, m, n in zip(x, *slopes)]  # noqa: B905, E741
    return [column[1:] - end for column, end in zip(columns, ends, strict=False)]


def ours(model):
    width = sum(MODELS[model])

    def constraints(z):
        return gd.stack(defects(gd, model, [z[i::width] for i in range(width)]), axis=1).reshape(-1)

    def lagrangian(z, multipliers):
        return gd.sum(z**2) + multipliers @ constraints(z)

    return gd.sparse.jacobian(constraints), gd.sparse.hessian(lagrangian)


def casadis(model, size, rows):
    import casadi

    width, z, multipliers = sum(MODELS[model]), casadi.SX.sym("z", size), casadi.SX.sym("m", rows)
    gaps = casadi.vec(
        casadi.horzcat(*defects(casadi, model, [z[i::width] for i in range(width)])).T
    )
    lagrangian = casadi.sumsqr(z) + casadi.dot(multipliers, gaps)
    return (
        casadi.Function("jacobian", [z], [casadi.jacobian(gaps, z)]),
        casadi.Function("hessian", [z, multipliers], [casadi.hessian(lagrangian, z)[0]]),
    )


def through_buffers(function):
    """Call CasADi in its quickest way, with no conversion to or from its own matrices."""
    (buffer, evaluate), pattern = function.buffer(), function.sparsity_out(0)
    places = np.array(pattern.row(), np.int32), np.array(pattern.colind(), np.int32)

    def call(*args):
        data = np.empty(pattern.nnz())
        for index, arg in enumerate(args):
            buffer.set_arg(index, memoryview(arg))
        buffer.set_res(0, memoryview(data))
        evaluate()
        return scipy.sparse.csc_array((data, *places), shape=pattern.shape)

    return call


def shooting(models):
    rng = np.random.default_rng(0)
    for model in models:
        states, controls = MODELS[model]
        stages = UNKNOWNS // (states + controls)
        z, weights = (
            rng.normal(size=stages * (states + controls)),
            rng.normal(size=(stages - 1) * states),
        )
        their_set_up, theirs = timed(partial(casadis, model, len(z), len(weights)))
        print(f"{model.__name__}: CasADi's set-up takes {their_set_up:.1f} s for both")
        for own, other, args in zip(ours(model), theirs, ([z], [z, weights]), strict=True):
            set_up, found = timed(partial(own, *args))
            assert abs(found - other(*args).sparse()).max() < 1e-12
            time = seconds(partial(own, *args), 0.2)
            usual = seconds(lambda: other(*args).sparse(), 0.2)  # noqa: B023
            best = seconds(partial(through_buffers(other), *args), 0.2)
            print(
                f"  {other.name():8} {time * 1e3:6.3f} ms: {usual / time:5.1f}x CasADi, "
                f"{best / time:4.1f}x with its buffers. Set-up {set_up:.1f} s. {own.explain(*args)}"
            )


def stencil(side):
    def residual(u):
        v = gd.pad(u, 1)
        return v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u + gd.exp(u)

    jacobian, u = gd.sparse.jacobian(residual), np.random.default_rng(0).normal(size=(side, side))
    first, found = timed(partial(jacobian, u))
    np.testing.assert_allclose(found.diagonal(), np.exp(u).ravel() - 4, atol=1e-12)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{jacobian.explain(u)}: {first:.1f} s for the first call, "
        f"{seconds(partial(jacobian, u), 0.2) * 1e3:.0f} ms for later ones, {peak:.2f} GB at most"
    )


def matrices(side=300):
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    theirs, rng = scipy.sparse.kronsum(line, line).tocsr(), np.random.default_rng(0)
    own, x, block = (
        gd.sparse.matrix(theirs),
        rng.normal(size=side**2),
        rng.normal(size=(side**2, 8)),
    )
    product, band = gd.jit(lambda x: own @ x), rng.normal(size=(3, side**2))
    slope = gd.jit(gd.func.grad(lambda s: gd.sum(gd.sparse.solve(s * own, x) ** 2)))
    for name, *calls in (
        ("product with a vector", lambda: product(x), lambda: theirs @ x),
        ("product with 8 columns", lambda: product(block), lambda: theirs @ block),
        (
            "tridiagonal solve",
            lambda: gd.linalg.solve_banded((1, 1), band, x),
            lambda: scipy.linalg.solve_banded((1, 1), band, x),
        ),
        (
            "solve and gradient, beside SciPy's solve alone",
            lambda: slope(1 + rng.random()),
            lambda: scipy.sparse.linalg.spsolve(theirs.T, x),
        ),
    ):
        time, other = best_times(*calls, rounds=3 if "gradient" in name else 30)
        print(f"{name}: {time * 1e3:.2f} ms, {time / other:.2f} of SciPy's time")


if __name__ == "__main__":
    if "--stencil" in sys.argv:
        for side in (316, 1000):
            stencil(side)
    elif "--matrices" in sys.argv:
        matrices()
    else:
        restart_with_generous_malloc()
        shooting([model for model in MODELS if model.__name__ in sys.argv] or MODELS)
