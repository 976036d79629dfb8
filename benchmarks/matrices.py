"""Time mechanics and batched linear algebra, a small matrix for each row, beside JAX. Needs jax.

Names on the command line choose among the cases.
"""

import os
import statistics
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
from timing import restart_with_generous_malloc, seconds, timed

import gradatim as gd

RNG = np.random.default_rng(5)
POINTS = 20_000
DEFORMATIONS = np.eye(3) + 0.1 * RNG.normal(size=(POINTS, 3, 3))
STRESSES = RNG.normal(size=(POINTS, 3, 3))


def squares(x):
    return (x * x).sum((-2, -1))


def trace(x):
    return x[..., 0, 0] + x[..., 1, 1] + x[..., 2, 2]


def neo_hooke(lib, moduli, f):
    volume = lib.xp.log(lib.xp.linalg.det(f))
    return moduli[0] * ((squares(f) - 3) / 2 - volume) + moduli[1] / 2 * volume**2


def ogden(lib, moduli, f):
    stretches = lib.xp.linalg.svdvals(f)
    volume = lib.xp.log(stretches).sum(-1)
    return (
        moduli[0] * ((stretches ** moduli[2]).sum(-1) / moduli[2] - volume) + moduli[1] * volume**2
    )


def hencky(lib, moduli, f):
    strain = lib.logm(f.mT @ f) / 2
    return moduli[0] * squares(strain) + moduli[1] / 2 * trace(strain) ** 2


def corotated(lib, moduli, f):
    return moduli[0] * squares(f - lib.rotation(f)) + moduli[1] * (lib.xp.linalg.det(f) - 1) ** 2


def fit_of(energy):
    """Return the loss that fits the moduli and the deformations to measured stresses."""

    def loss(lib, unknowns, measured):
        moduli, f = unknowns
        stress = lib.grad(lambda f: energy(lib, moduli, f).sum())(f)
        return squares(stress - measured).mean()

    return loss, ((np.array([1.0, 2.0, 1.7]), DEFORMATIONS), STRESSES)


def displacement_field(lib, weights, points):
    """The residual of equilibrium, div P = 0, for a network's displacements in a Hencky solid."""

    def displacement(x):
        for w in weights[:-1]:
            x = lib.xp.tanh(x @ w)
        return 0.1 * x @ weights[-1]

    def stress(x):
        f = np.eye(3) + lib.jacfwd(displacement)(x)
        return lib.grad(partial(hencky, lib, (1.0, 2.0)))(f)

    return (lib.vmap(lambda x: trace(lib.jacfwd(stress)(x)))(points) ** 2).mean()


def solves(lib, a, b):
    return (lib.xp.linalg.solve(a, b) ** 2).sum()


def gaussians(lib, a, b):
    """The negative log-likelihood of a Gaussian with a covariance of its own for each row."""
    lower = lib.xp.linalg.cholesky(a @ a.mT)
    logs = lib.xp.log(lib.xp.linalg.diagonal(lower))
    return (lib.solve_triangular(lower, b, lower=True) ** 2).sum() / 2 + logs.sum()


def determinants(lib, a, b):
    return (lib.xp.linalg.det(a) * b[:, 0, 0]).sum()


def systems(size):
    rows = 400_000 // size**2
    return np.eye(size) + RNG.normal(size=(rows, size, size)) / size, RNG.normal(
        size=(rows, size, 1)
    )


CASES = {
    **{energy.__name__: fit_of(energy) for energy in (neo_hooke, ogden, hencky, corotated)},
    "equilibrium": (
        displacement_field,
        (
            [RNG.normal(size=s) / np.sqrt(s[0]) for s in ((3, 32), (32, 32), (32, 3))],
            RNG.normal(size=(2000, 3)),
        ),
    ),
    **{f"solve{size}": (solves, systems(size)) for size in (3, 6, 16)},
    "gaussians8": (gaussians, systems(8)),
    "det6": (determinants, systems(6)),
}
OURS = SimpleNamespace(
    xp=gd,
    **{name: getattr(gd.func, name) for name in ("grad", "jacfwd", "vmap")},
    logm=gd.linalg.logm,
    rotation=lambda f: gd.linalg.polar(f).U,
    solve_triangular=gd.linalg.solve_triangular,
)


def with_jax():
    # Two batched calls of LAPACK at once deadlock a pool of two threads.
    os.environ.setdefault("PJRT_NPROC", str(max(4, os.cpu_count())))
    import jax

    jax.config.update("jax_enable_x64", True)

    # These two are right only where the values stay apart, as they do here.
    def logm(a):
        values, vectors = jax.numpy.linalg.eigh(a)
        return vectors * jax.numpy.log(values)[..., None, :] @ vectors.mT

    def rotation(f):
        u, _, vh = jax.numpy.linalg.svd(f, full_matrices=False)
        return u @ vh

    return jax, SimpleNamespace(
        xp=jax.numpy,
        **{name: getattr(jax, name) for name in ("grad", "jacfwd", "vmap")},
        logm=logm,
        rotation=rotation,
        solve_triangular=jax.scipy.linalg.solve_triangular,
    )


def main():
    restart_with_generous_malloc()
    jax, peer = with_jax()
    ratios = []
    for name in sys.argv[1:] or CASES:
        loss, args = CASES[name]
        ours = partial(gd.jit(gd.func.grad(partial(loss, OURS))), *args)
        step = partial(jax.jit(jax.grad(partial(loss, peer))), *jax.device_put(args))

        def theirs(step=step):
            return jax.block_until_ready(step())

        (first, found), (their_first, expected) = timed(ours), timed(theirs)
        for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            if not np.allclose(x.numpy(), y, rtol=0, atol=1e-7 * abs(y).max()):
                sys.exit(f"{name}: the gradients differ from JAX's.")
        own = seconds(ours)
        ratios.append(seconds(theirs) / own)
        print(
            f"{name}: {own * 1e3:.2f} ms, {ratios[-1]:.1f}x JAX; "
            f"first call {first:.2f} s, {their_first / first:.1f}x",
            flush=True,
        )
    print(f"geometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
