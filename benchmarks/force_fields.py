"""Force fields on neighbour lists, beside JAX: a step of training on energies and forces.

Usage: force_fields.py [MODEL...]. Each model is written once, for both libraries.
"""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import optree
from timing import restart_with_generous_malloc, seconds, timed

import gradatim as gd

CUTOFF, BASIS, SPECIES = 5.0, 16, 5


def molecules(rng, count, atoms, shuffled=False):
    """Return a batch of clouds of atoms, with an edge for each directed pair inside the cutoff."""
    side = int(np.ceil(atoms ** (1 / 3)))
    sites = 1.7 * np.indices((side,) * 3).reshape(3, -1).T[:atoms]
    x = sites + 0.25 * rng.normal(size=(count, atoms, 3))
    r = np.linalg.norm(x[:, :, None] - x[:, None], axis=-1)
    edges = np.stack(np.nonzero((r < CUTOFF) & (r > 0)))
    molecule, receivers, senders = rng.permutation(edges, axis=1) if shuffled else edges
    return {
        "positions": x.reshape(-1, 3),
        "species": rng.integers(0, SPECIES, count * atoms),
        "molecule": np.arange(count * atoms) // atoms,
        "receivers": molecule * atoms + receivers,
        "senders": molecule * atoms + senders,
        "energies": rng.normal(size=count),
        "forces": rng.normal(size=(count * atoms, 3)),
    }


def layers(rng, *sizes):
    shapes = itertools.pairwise(sizes)
    return [(rng.normal(size=(a, b)) / np.sqrt(a), 0.1 * rng.normal(size=b)) for a, b in shapes]


def mlp(weights, x, activation=None):
    for index, (matrix, bias) in enumerate(weights):
        x = (activation(x) if index else x) @ matrix + bias
    return x


def geometry(xp, x, batch):
    """Return each edge's direction, its length, and a factor that falls to zero at the cutoff."""
    offsets = x[batch["senders"]] - x[batch["receivers"]]
    r = xp.sqrt(xp.sum(offsets**2, axis=1, keepdims=True))
    return offsets / r, r, (1 + xp.cos(r * (np.pi / CUTOFF))) / 2


def gaussians(xp, r):
    return xp.exp(-3 * (r - np.linspace(0, CUTOFF, BASIS, dtype=np.float32)) ** 2)


def continuous_filters(rng, width, depth, batch):
    """SchNet: a network of the distance multiplies the sender's features."""

    def energies(xp, lib, weights, x, batch):
        _, r, envelope = geometry(xp, x, batch)
        h = weights["species"][batch["species"]]
        for radial, before, after in weights["blocks"]:
            filters = mlp(radial, gaussians(xp, r), lib.softplus) * envelope
            messages = mlp(before, h)[batch["senders"]] * filters
            h = h + mlp(
                after, lib.segment_sum(messages, batch["receivers"], len(h)) / 8, lib.softplus
            )
        return mlp(weights["readout"], h, lib.softplus)

    sizes = (BASIS, width, width), (width, width), (width, width, width)
    blocks = [[layers(rng, *own) for own in sizes] for _ in range(depth)]
    return energies, with_ends(rng, width, blocks), batch


def vector_features(rng, width, depth, batch):
    """PaiNN: each atom has scalars and vectors, and each edge carries (3, width) values."""

    def thirds(x):
        return x[:, :width], x[:, width : 2 * width], x[:, 2 * width :]

    def energies(xp, lib, weights, x, batch):
        direction, r, envelope = geometry(xp, x, batch)
        basis = xp.sin(r * np.arange(1, BASIS + 1, dtype=np.float32) * (np.pi / CUTOFF)) / r
        senders, receivers = batch["senders"], batch["receivers"]
        s = weights["species"][batch["species"]]
        v = xp.zeros((len(s), 3, width), dtype=s.dtype)
        for radial, before, (left, _), (right, _), update in weights["blocks"]:
            a, b, c = thirds(mlp(before, s, lib.silu)[senders] * mlp(radial, basis) * envelope)
            vectors = v[senders] * b[:, None] + direction[:, :, None] * c[:, None]
            s = s + lib.segment_sum(a, receivers, len(s))
            v = v + lib.segment_sum(vectors, receivers, len(s))
            u, w = v @ left, v @ right
            length = xp.sqrt(xp.sum(w * w, axis=1) + 1e-4)
            a, b, c = thirds(mlp(update, xp.concat([s, length], axis=1), lib.silu))
            s, v = s + a + b * xp.sum(u * w, axis=1), v + c[:, None] * u
        return mlp(weights["readout"], s, lib.silu)

    def block():
        return [
            layers(rng, BASIS, 3 * width),
            layers(rng, width, width, 3 * width),
            *layers(rng, width, width, width),
            layers(rng, 2 * width, width, 3 * width),
        ]

    blocks = optree.tree_map(lambda w: w / 2, [block() for _ in range(depth)])
    return energies, with_ends(rng, width, blocks), batch


def edge_networks(rng, width, depth, batch):
    """As in EGNN: a network on each edge reads both of its atoms, and their distance."""

    def energies(xp, lib, weights, x, batch):
        _, r, envelope = geometry(xp, x, batch)
        h = weights["species"][batch["species"]]
        for on_edges, on_atoms in weights["blocks"]:
            ends = xp.concat([h[batch["receivers"]], h[batch["senders"]], r], axis=1)
            messages = xp.tanh(mlp(on_edges, ends, xp.tanh)) * envelope
            total = lib.segment_sum(messages, batch["receivers"], len(h))
            h = h + mlp(on_atoms, xp.concat([h, total / 8], axis=1), xp.tanh)
        return mlp(weights["readout"], h, xp.tanh)

    sizes = (2 * width + 1, width, width), (2 * width, width, width)
    blocks = [[layers(rng, *own) for own in sizes] for _ in range(depth)]
    return energies, with_ends(rng, width, blocks), batch


def harmonics(rng, width, depth, batch):
    """As in MACE: each edge carries the outer product of its direction's harmonics and features."""

    def energies(xp, lib, weights, x, batch):
        direction, r, envelope = geometry(xp, x, batch)
        a, b, c = (direction[:, axis] for axis in range(3))
        angular = xp.stack([a, b, c, a * b, b * c, c * a, a * a - b * b, 3 * c * c - 1], axis=1)
        h = weights["species"][batch["species"]]
        for radial, (mixing, _), after in weights["blocks"]:
            messages = h[batch["senders"]] * mlp(radial, gaussians(xp, r), lib.silu) * envelope
            moments = xp.einsum("em,ef->emf", angular, messages)
            moments = lib.segment_sum(moments, batch["receivers"], len(h)) @ mixing / 8
            h = h + mlp(after, xp.sum(moments**2, axis=1), lib.silu)
        return mlp(weights["readout"], h, lib.silu)

    def block():
        return [
            layers(rng, BASIS, 32, width),
            *layers(rng, width, width),
            layers(rng, *[width] * 3),
        ]

    return energies, with_ends(rng, width, [block() for _ in range(depth)]), batch


def attention(rng, width, depth, batch, heads=4):
    """Each atom weighs its neighbours by a softmax, with several heads."""

    def energies(xp, lib, weights, x, batch):
        _, r, envelope = geometry(xp, x, batch)
        senders, receivers = batch["senders"], batch["receivers"]
        h = weights["species"][batch["species"]]
        for radial, *own in weights["blocks"]:
            query, key, value, after = (h @ matrix for matrix, _ in own)
            products = query[receivers] * key[senders] * lib.silu(mlp(radial, gaussians(xp, r)))
            scores = xp.mean(xp.reshape(products, (len(r), heads, -1)), axis=2)
            shares = xp.exp(
                scores - lib.stop_gradient(lib.segment_max(scores, receivers, len(h)))[receivers]
            )
            shares = shares / lib.segment_sum(shares, receivers, len(h))[receivers] * envelope
            messages = shares[:, :, None] * xp.reshape(value[senders], (len(r), heads, -1))
            h = xp.tanh(after + xp.reshape(lib.segment_sum(messages, receivers, len(h)), h.shape))
        return mlp(weights["readout"], h, lib.silu)

    blocks = [[layers(rng, BASIS, width), *layers(rng, *[width] * 5)] for _ in range(depth)]
    return energies, with_ends(rng, width, blocks), batch


def with_ends(rng, width, blocks):
    species, readout = rng.normal(size=(SPECIES, width)), layers(rng, width, width // 2, 1)
    return {"species": species, "blocks": blocks, "readout": readout}


MODELS = {
    "filters": lambda rng: continuous_filters(rng, 64, 3, molecules(rng, 16, 21)),
    "wide_shuffled": lambda rng: continuous_filters(rng, 128, 2, molecules(rng, 12, 18, True)),
    "vectors": lambda rng: vector_features(rng, 32, 3, molecules(rng, 16, 21)),
    "wide_vectors": lambda rng: vector_features(rng, 64, 2, molecules(rng, 16, 21, True)),
    "edge_networks": lambda rng: edge_networks(rng, 40, 3, molecules(rng, 16, 21, True)),
    "harmonics": lambda rng: harmonics(rng, 48, 2, molecules(rng, 16, 21)),
    "attention": lambda rng: attention(rng, 64, 2, molecules(rng, 16, 21)),
    "large": lambda rng: continuous_filters(rng, 32, 2, molecules(rng, 2, 512)),
}


def loss_of(energies, xp, lib):
    def loss(weights, batch):
        def total(x):
            atomic = energies(xp, lib, weights, x, batch)[:, 0]
            return xp.sum(atomic), atomic

        slope, atomic = lib.grad(total, has_aux=True)(batch["positions"])
        energy = lib.segment_sum(atomic, batch["molecule"], len(batch["energies"]))
        errors = energy - batch["energies"], slope + batch["forces"]
        return 0.01 * xp.mean(errors[0] ** 2) + xp.mean(errors[1] ** 2)

    return loss


def built(name, put):
    energies, *args = MODELS[name](np.random.default_rng(0))
    single = optree.tree_map(lambda a: a.astype(np.float32) if a.dtype.kind == "f" else a, args)
    return energies, optree.tree_map(put, single)


def with_gradatim(name):
    energies, args = built(name, gd.to_tensor)
    functions = gd.nn.functional
    lib = SimpleNamespace(
        grad=gd.func.grad,
        segment_sum=gd.segment_sum,
        segment_max=gd.segment_max,
        stop_gradient=gd.detach,
        silu=functions.silu,
        softplus=functions.softplus,
    )
    return gd.jit(gd.func.value_and_grad(loss_of(energies, gd, lib))), args


def with_jax(name):
    import jax

    energies, args = built(name, jax.device_put)
    lib = SimpleNamespace(
        grad=jax.grad,
        segment_sum=jax.ops.segment_sum,
        segment_max=jax.ops.segment_max,
        stop_gradient=jax.lax.stop_gradient,
        silu=jax.nn.silu,
        softplus=jax.nn.softplus,
    )
    step = jax.jit(jax.value_and_grad(loss_of(energies, jax.numpy, lib)))
    return lambda *args: jax.block_until_ready(step(*args)), args


def measured(step, args):
    first, result = timed(lambda: step(*args))
    values = np.concatenate([np.ravel(np.asarray(x)) for x in optree.tree_leaves(result)])
    return first, seconds(lambda: step(*args)), values


def main():
    for name in sys.argv[1:] or MODELS:
        first, step, values = measured(*with_gradatim(name))
        peer_first, peer_step, expected = measured(*with_jax(name))
        error = np.linalg.norm(values - expected) / np.linalg.norm(expected)
        assert error < 1e-4, f"{name}: the gradients differ by {error:.1e}"
        print(
            f"{name:14} step {step * 1e3:6.1f} ms, JAX {peer_step * 1e3:6.1f} ms: "
            f"{peer_step / step:4.1f}x; first call {first:.1f} s: {peer_first / first:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    restart_with_generous_malloc()
    main()
