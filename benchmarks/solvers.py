"""Time the gradient of a fit through `odeint` beside Diffrax's, at equal accuracy. Needs diffrax.

Both take the steps of Dormand and Prince. Diffrax gets the loosest tolerance at which its gradient
is as accurate as ours, and is timed with three ways of differentiating.
"""

from functools import partial

import numpy as np
from timing import restart_with_generous_malloc, seconds

import gradatim as gd

RNG = np.random.default_rng(4)
TIMES = np.linspace(0, 10, 51)
RTOL = 1e-6


def predators(xp, t, y, p):
    return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def oscillator(xp, t, y, p):
    return xp.stack([y[1], p[0] * (1 - y[0] * y[0]) * y[1] - p[1] * y[0] + p[2] * xp.cos(t)])


CASES = {
    "one system": (predators, np.array([1.5, 1.0, 1.0, 3.0]), np.ones(2)),
    "a batch of 1,000": (predators, np.array([1.5, 1, 1, 3]), RNG.uniform(0.5, 2, (1000, 2))),
    "1,000 forced oscillators": (oscillator, np.array([2, 1, 0.5]), RNG.uniform(-2, 2, (1000, 2))),
}


def misfit(xp, vmap, solve, p, y0, seen):
    paths = vmap(partial(solve, p))(y0) if y0.ndim > 1 else solve(p, y0)
    return xp.mean((paths - seen) ** 2)


def ours(f, rtol):
    def solve(p, y0):
        return gd.solvers.odeint(partial(f, gd), y0, TIMES, (p,), rtol=rtol, atol=rtol / 1000)

    return gd.jit(gd.func.grad(partial(misfit, gd, gd.func.vmap, solve)))


def theirs(f, way):
    import diffrax
    import jax

    forward = way == "forward mode"
    checkpoints = 256 if way == "every step stored" else None
    adjoint = diffrax.ForwardMode() if forward else diffrax.RecursiveCheckpointAdjoint(checkpoints)

    def solve(rtol, p, y0):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(partial(f, jax.numpy)),
            diffrax.Dopri5(),
            *(TIMES[0], TIMES[-1], None, y0, p),
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol, rtol / 1000),
            adjoint=adjoint,
        ).ys

    def loss(p, y0, seen, rtol):
        return misfit(jax.numpy, jax.vmap, partial(solve, rtol), p, y0, seen)

    return jax.jit(jax.jacfwd(loss) if forward else jax.grad(loss))


def error(gradient, exact):
    return np.linalg.norm(np.asarray(gradient) - exact) / np.linalg.norm(exact)


def main():
    restart_with_generous_malloc()
    import jax

    jax.config.update("jax_enable_x64", True)
    for name, (f, p, y0) in CASES.items():
        args = p, y0, RNG.uniform(1, 3, (*y0.shape[:-1], len(TIMES), 2))
        peers = {way: theirs(f, way) for way in ("default", "every step stored", "forward mode")}
        peers = {way: partial(peer, *jax.device_put(args)) for way, peer in peers.items()}
        exact, own = np.asarray(peers["forward mode"](1e-12)), partial(ours(f, RTOL), *args)
        accuracy, time = error(own().numpy(), exact), seconds(own)
        rtol = 100 * RTOL
        while (reached := error(peers["forward mode"](rtol), exact)) > accuracy and rtol > 1e-10:
            rtol /= 2**0.5
        print(f"{name}: {time * 1e3:.3f} ms, error {accuracy:.1e}")
        for way, peer in peers.items():
            ratio = seconds(lambda peer=peer, rtol=rtol: peer(rtol).block_until_ready()) / time
            print(
                f"  {ratio:.1f}x Diffrax ({way}, rtol {rtol:.1e}, error {reached:.1e})", flush=True
            )


if __name__ == "__main__":
    main()
