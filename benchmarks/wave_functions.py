"""Time the local energies of wave functions beside JAX with folx. Needs jax and folx.

    python benchmarks/wave_functions.py [CASE ...]

JAX compiles each case for 10 to 30 seconds.
"""

import os
import statistics
import sys
from functools import partial

import numpy as np
from timing import restart_with_generous_malloc, seconds, timed

import gradatim as gd

NUCLEI = np.array([[0.0, 0.0, -1.0], [0.0, 0.0, 1.0]])


def matrices(*shapes):
    rng = np.random.default_rng(1)
    return [rng.normal(size=shape) / np.sqrt(shape[0]) for shape in shapes]


def with_lengths(xp, offsets, floor=0.0):
    lengths = xp.sqrt(xp.sum(offsets**2, axis=-1, keepdims=True) + floor)
    return xp.concat([offsets, lengths], axis=-1)


def to_nuclei(xp, x):
    return xp.reshape(with_lengths(xp, x[:, None] - NUCLEI), (x.shape[0], 8))


def to_electrons(xp, x):
    return with_lengths(xp, x[:, None] - x[None], np.eye(x.shape[0])[:, :, None])


def determinants(xp, x, h, w):
    """Return the logarithm of a sum of determinants, each over all the electrons."""
    n = x.shape[0]
    orbitals = (h @ w) * xp.exp(-xp.sqrt(1 + xp.sum(x**2, axis=1, keepdims=True)))
    signs, logs = xp.linalg.slogdet(xp.permute_dims(xp.reshape(orbitals, (n, -1, n)), (1, 0, 2)))
    return logs[0] + xp.log(xp.abs(xp.sum(signs * xp.exp(logs - logs[0]))))


def slater_jastrow(n):
    """Each orbital reads one electron, and a network on pairs correlates them."""

    def log_psi(xp, w, x):
        h = xp.tanh(xp.tanh(to_nuclei(xp, x) @ w[0]) @ w[1])
        r = to_electrons(xp, x)[:, :, 3:]
        pairs = xp.tanh(xp.tanh(r / (1 + r) @ w[3]) @ w[4]) @ w[5]
        return determinants(xp, x, h, w[2]) + xp.sum(pairs[:, :, 0] * np.tri(n, k=-1))

    return log_psi, n, matrices((8, 32), (32, 32), (32, 2 * n), (1, 16), (16, 16), (16, 1))


def messages(n, width):
    """Electrons exchange messages, through filters that depend on their offsets."""

    def log_psi(xp, w, x):
        h, offsets = xp.tanh(to_nuclei(xp, x) @ w[0]), to_electrons(xp, x)
        for filters, send, update in zip(w[2::3], w[3::3], w[4::3], strict=True):
            received = xp.mean(xp.tanh(offsets @ filters) * (h @ send), axis=1)
            h = h + xp.tanh(xp.concat([h, received], axis=1) @ update)
        return determinants(xp, x, h, w[1])

    layer = (4, 16), (width, 16), (width + 16, width)
    return log_psi, n, matrices((8, width), (width, 2 * n), *layer * 2)


def attention(n, width, heads=4):
    """Two blocks of self-attention over the electrons."""

    def log_psi(xp, w, x):
        h = xp.tanh(to_nuclei(xp, x) @ w[0])
        for *projections, dense in zip(w[2::4], w[3::4], w[4::4], w[5::4], strict=True):
            q, k, v = (xp.reshape(h @ matrix, (n, heads, -1)) for matrix in projections)
            scores = xp.exp(xp.einsum("ihf,jhf->hij", q, k) * (heads / width) ** 0.5)
            shares = scores / xp.sum(scores, axis=2, keepdims=True)
            h = h + xp.reshape(xp.einsum("hij,jhf->ihf", shares, v), (n, width))
            h = h + xp.tanh(h @ dense)
        return determinants(xp, x, h, w[1])

    return log_psi, n, matrices((8, width), (width, 2 * n), *[(width, width)] * 8)


def built_in(f, x):
    return gd.func.vmap(gd.func.value_grad_and_laplacian(f))(x)[1:]


def nested(f, walkers):
    x = gd.variable(walkers)
    (slopes,) = gd.grad(gd.func.vmap(f)(x), x, create_graph=True)
    columns = range(x.shape[1])
    return slopes, sum(gd.grad(slopes[:, i], x, create_graph=True)[0][:, i] for i in columns)


def trace_of_hessian(f, x):
    return gd.func.vmap(lambda x: (gd.func.grad(f)(x), gd.linalg.trace(gd.func.hessian(f)(x))))(x)


def with_folx(f, x):
    import folx
    import jax

    found = jax.vmap(folx.forward_laplacian(f, sparsity_threshold=6))(x)
    return found.jacobian.dense_array, found.laplacian


#: The model, the walkers, how we spell the Laplacian, and whether a gradient passes through it.
CASES = {
    "slater_jastrow": (slater_jastrow(16), 64, built_in, False),
    "messages": (messages(10, 48), 32, built_in, False),
    "attention": (attention(10, 32), 32, built_in, False),
    "nested": (messages(12, 48), 32, nested, False),
    "hessian": (messages(12, 48), 32, trace_of_hessian, False),
    "variance": (messages(6, 48), 128, built_in, True),
}


def program(xp, grad, log_psi, derivatives, variance):
    def kinetic_energy(w, x):
        slopes, curvature = derivatives(lambda x: log_psi(xp, w, xp.reshape(x, (-1, 3))), x)
        return [-(curvature + xp.sum(slopes**2, axis=1)) / 2]

    return grad(lambda w, x: xp.var(kinetic_energy(w, x)[0])) if variance else kinetic_energy


def ours(name):
    """Return the compiled function of one case, and its arguments."""
    (log_psi, n, weights), walkers, spelling, variance = CASES[name]
    x = np.random.default_rng(2).normal(size=(walkers, 3 * n))
    return gd.jit(program(gd, gd.func.grad, log_psi, spelling, variance)), (weights, x)


def main():
    # Two batched LAPACK calls at once deadlock a pool of two threads.
    os.environ.setdefault("PJRT_NPROC", str(max(4, os.cpu_count())))
    # folx is as quick or quicker without XLA's library fusions.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_experimental_ynn_fusion_type=")
    os.environ["GRADATIM_CACHE_DIR"] = ""
    restart_with_generous_malloc()
    import jax

    jax.config.update("jax_enable_x64", True)
    ratios = []
    for name in sys.argv[1:] or CASES:
        (log_psi, _, _), _, _, variance = CASES[name]
        compiled, args = ours(name)
        peer = jax.jit(program(jax.numpy, jax.grad, log_psi, with_folx, variance))
        calls = (
            partial(compiled, *args),
            partial(lambda f, args: jax.block_until_ready(f(*args)), peer, jax.device_put(args)),
        )
        (first, found), (their_first, expected) = map(timed, calls)
        for a, b in zip(found, expected, strict=True):
            if np.abs(a.numpy() - b).max() > 1e-7 * np.abs(b).max():
                sys.exit(f"{name}: the results differ.")
        own, theirs = map(seconds, calls)
        ratios.append(theirs / own)
        print(
            f"{name:15} {own * 1e3:6.2f} ms, folx {theirs * 1e3:6.1f} ms: {ratios[-1]:4.1f}x; "
            f"first call {first:.1f} s, folx {their_first:.1f} s",
            flush=True,
        )
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
