"""Time the gradients of loops beside JAX's, with and without its checkpoints. Needs jax."""

import statistics
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
from timing import restart_with_generous_malloc, seconds

import gradatim as gd

RNG = np.random.default_rng(4)


def pendulum(xp, flow, state, damping):
    def step(y, _):
        speed = y[1] - 0.01 * (xp.sin(y[0]) + damping * y[1])
        return xp.stack([y[0] + 0.01 * speed, speed]), y[0]

    return xp.mean(flow.scan(step, state, None, 20_000)[1] ** 2)


def molecular_dynamics(xp, flow, x, softness):
    def step(state, _):
        x, v = state
        offsets = x[:, None] - x[None]
        weights = xp.exp(-softness * xp.sum(offsets * offsets, axis=-1, keepdims=True))
        v = v + 0.01 * xp.sum(weights * offsets, axis=1)
        return (x + 0.01 * v, v), None

    return xp.sum(flow.scan(step, (x, xp.zeros_like(x)), None, 200)[0][0] ** 2)


def recurrent_network(xp, flow, w, inputs):
    def step(h, x):
        return xp.tanh(h @ w + x), None

    return xp.mean(flow.scan(step, xp.zeros_like(inputs[0]), inputs, len(inputs))[0] ** 2)


def heat_in_three_dimensions(xp, flow, u, rate):
    def step(u, _):
        around = sum(xp.roll(u, shift, axis) for shift in (-1, 1) for axis in range(3))
        return u + rate * (around - 6 * u), None

    return xp.mean(flow.scan(step, u, None, 100)[0] ** 2)


def hamiltonian_monte_carlo(xp, flow, scale, noise):
    def force(x):
        bend = x[1] - scale * x[0] ** 2
        return xp.stack([2 * scale * x[0] * bend - x[0], -bend])

    def energy(x, v):
        return (x[0] ** 2 + (x[1] - scale * x[0] ** 2) ** 2 + xp.sum(v * v)) / 2

    def leapfrog(state, _):
        x, v = state
        v = v + 0.05 * force(x)
        x = x + 0.1 * v
        return (x, v + 0.05 * force(x)), None

    def propose(x, draws):
        (new, v), _ = flow.scan(leapfrog, (x, draws[:2]), None, 10)
        x = xp.where(energy(new, v) - energy(x, draws[:2]) < draws[2] ** 2, new, x)
        return x, x[1]

    def chain(draws):
        return flow.scan(propose, draws[0, :2], draws, len(draws))[1]

    return xp.mean(flow.vmap(chain)(noise))


def stochastic_paths(xp, flow, volatility, noise):
    def step(x, kick):
        return x + 0.01 * (1 - x) + 0.1 * volatility * xp.sqrt(1 + x * x) * kick, None

    return xp.mean(flow.scan(step, xp.ones_like(noise[0]), noise, len(noise))[0] ** 2)


def gated_network(xp, flow, w, inputs):
    def step(state, x):
        (h, c), n = state, len(w.T) // 4
        z = xp.concat([x, h], axis=1) @ w
        gates = 1 / (1 + xp.exp(-z[:, n:]))
        c = gates[:, :n] * c + gates[:, n : 2 * n] * xp.tanh(z[:, :n])
        h = gates[:, 2 * n :] * xp.tanh(c)
        return (h, c), h[:, 0]

    zeros = xp.zeros((inputs.shape[1], len(w.T) // 4))
    return xp.mean(flow.scan(step, (zeros, zeros), inputs, len(inputs))[1] ** 2)


def reaction_and_diffusion(xp, flow, rates, fields):
    def laplacian(u):
        return sum(xp.roll(u, shift, axis) for shift in (-1, 1) for axis in range(2)) - 4 * u

    def step(state, _):
        u, v = state
        made = u * v * v
        u = u + rates[0] * laplacian(u) - made + rates[2] * (1 - u)
        return (u, v + rates[1] * laplacian(v) + made - rates[3] * v), None

    return xp.mean(flow.scan(step, (fields[0], fields[1]), None, 200)[0][1] ** 2)


def spectral_burgers(xp, flow, u, viscosity):
    k = np.arange(len(u) // 2 + 1.0)

    def step(modes, _):
        flux = xp.fft.rfft(xp.fft.irfft(modes) ** 2)
        return xp.exp(-1e-3 * viscosity * k * k) * (modes - 5e-4j * k * flux), None

    return xp.mean(xp.fft.irfft(flow.scan(step, xp.fft.rfft(u), None, 500)[0]) ** 2)


def quantum_control(xp, flow, pulse, hamiltonians):
    def step(gate, strength):
        change = -0.01j * (hamiltonians[0] + strength * hamiltonians[1])
        return gate + change @ (gate + change @ gate / 2), None

    return xp.abs(xp.trace(flow.scan(step, xp.eye(8) + 0j, pulse, len(pulse))[0])) ** 2


CASES = {
    pendulum: (np.array([1.0, 0.0]), np.array(0.1)),
    molecular_dynamics: (RNG.normal(size=(64, 3)), np.array(2.0)),
    recurrent_network: (RNG.normal(size=(64, 64)) / 8, RNG.normal(size=(200, 32, 64))),
    heat_in_three_dimensions: (RNG.normal(size=(40, 40, 40)), np.array(0.1)),
    hamiltonian_monte_carlo: (np.array(0.3), RNG.normal(size=(256, 100, 3))),
    stochastic_paths: (np.array(0.5), RNG.normal(size=(200, 5000))),
    gated_network: (RNG.normal(size=(72, 256)) / 8, RNG.normal(size=(200, 32, 8))),
    reaction_and_diffusion: (np.array([0.16, 0.08, 0.035, 0.1]), RNG.random((2, 128, 128)) / 2),
    spectral_burgers: (np.sin(np.arange(256) * np.pi / 128), np.array(0.05)),
    quantum_control: (RNG.normal(size=1000), RNG.normal(size=(2, 8, 8))),
}


def main():
    restart_with_generous_malloc()
    import jax

    jax.config.update("jax_enable_x64", True)

    def with_checkpoints(step, *args):
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), *args)

    ratios = []
    for loss, args in CASES.items():
        ours = partial(gd.jit(gd.func.grad(partial(loss, gd, gd.func))), *args)
        own, times = seconds(ours), []
        for scan in (jax.lax.scan, with_checkpoints):
            flow = SimpleNamespace(scan=scan, vmap=jax.vmap)
            theirs = partial(
                jax.jit(jax.grad(partial(loss, jax.numpy, flow))),
                *jax.device_put(args),
            )
            times.append(seconds(lambda theirs=theirs: theirs().block_until_ready()))
            if not np.allclose(ours().numpy(), theirs(), rtol=1e-7, atol=1e-12):
                sys.exit(f"{loss.__name__}: the gradients differ from JAX's.")
        ratios.append(min(times) / own)
        print(f"{loss.__name__}: {own * 1e3:.2f} ms, {ratios[-1]:.1f}x JAX", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
