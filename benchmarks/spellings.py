"""One training step in each library, and in each way that its users write it."""

import dataclasses
import functools

from equations import network


def nested_grad(xp, leaf, grad, problem):
    """Return the step as it is written for a tape: a column of a gradient, again and again."""

    def step(weights, points):
        weights, points = [leaf(w) for w in weights], leaf(points)
        values, gradients = network(xp, weights, points), {}

        def u(*axes, out=0):
            if not axes:
                return values[:, out]
            if (key := (*axes[:-1], out)) not in gradients:
                gradients[key] = grad(u(*axes[:-1], out=out).sum(), [points], create_graph=True)[0]
            return gradients[key][:, axes[-1]]

        loss = (problem.residual(xp, u) ** 2).mean()
        # The closure refers to itself, and would keep the graph until a collection.
        gradients.clear()
        return loss.detach(), grad(loss, weights, allow_unused=True)

    return step


def gradatim_step(problem, options):
    import gradatim as gd

    if "avx2" in options:
        from gradatim.compiler import program

        narrow = dataclasses.replace(program.host(), cpu="x86-64-v3", features="+avx,+avx2,+fma")
        program.host = lambda: narrow
    step = nested_grad(gd, gd.variable, gd.grad, problem)
    return step if "eager" in options else gd.jit(step)


def torch_step(problem, options):
    import torch

    return nested_grad(
        torch, lambda a: torch.tensor(a, requires_grad=True), torch.autograd.grad, problem
    )


def jax_step(problem, options):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def partial(function, axis, points):
        if "forward" in options:
            return jax.jvp(function, [points], [jnp.zeros_like(points).at[:, axis].set(1)])[1]
        return jax.grad(lambda p: function(p).sum())(points)[:, axis]

    def loss(weights, points):
        def u(*axes, out=0):
            functions = [lambda p: network(jnp, weights, p)[:, out]]
            for axis in axes:
                functions.append(functools.partial(partial, functions[-1], axis))
            return functions[-1](points)

        if "folx" not in options:
            return jnp.mean(problem.residual(jnp, u) ** 2)
        import folx

        at_a_point = folx.forward_laplacian(lambda p: network(jnp, weights, p[None])[0, 0])
        return jnp.mean((jax.vmap(lambda p: at_a_point(p).laplacian)(points) - 1) ** 2)

    def in_chunks(weights, points):
        size = next(n for n in range(500, len(points) + 1) if len(points) % n == 0)
        chunks = points.reshape(-1, size, points.shape[1])
        results = jax.lax.map(functools.partial(jax.value_and_grad(loss), weights), chunks)
        return jax.tree.map(lambda stacked: stacked.mean(axis=0), results)

    compiled = jax.jit(in_chunks if "chunked" in options else jax.value_and_grad(loss))
    return lambda weights, points: jax.block_until_ready(compiled(weights, points))


LIBRARIES = {"gradatim": gradatim_step, "jax": jax_step, "torch": torch_step}
