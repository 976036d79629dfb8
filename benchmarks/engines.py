"""Time a step of gradient descent on the "jax" and "torch" backends, and in each library alone.

The weights and the points stay on the device. Each spelling runs in a process of its own, and
all must reach the same weights.
"""

import argparse
import json
import subprocess
import sys

import numpy as np
from equations import PROBLEMS
from spellings import jax_step, nested_grad
from timing import seconds

RATE = 1e-3
COMPARED_STEPS, QUEUED_STEPS = 5, 20


def on_gradatim(backend, problem, weights, points, device):
    import gradatim as gd

    gradients = nested_grad(gd, gd.variable, gd.grad, problem)
    weights, points = [gd.to_tensor(w) for w in weights], gd.to_tensor(points)

    @gd.jit(backend=backend, device=device)
    def step():
        loss, slopes = gradients(weights, points)
        for weight, slope in zip(weights, slopes, strict=True):
            if slope is not None:
                weight.copy_(weight - RATE * slope)
        return loss

    return step, weights


def on_torch(_, problem, weights, points, device):
    import torch

    gradients = nested_grad(
        torch, lambda a: a.detach().requires_grad_(), torch.autograd.grad, problem
    )
    *weights, points = (torch.tensor(a, device=device) for a in (*weights, points))

    def step():
        loss, slopes = gradients(weights, points)
        used = [(w, g) for w, g in zip(weights, slopes, strict=True) if g is not None]
        torch._foreach_add_(*zip(*used, strict=True), alpha=-RATE)
        return loss

    return step, weights


def on_jax(mode, problem, weights, points, device):
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    gradients = jax_step(problem, [mode])
    weights, points = jax.device_put((weights, points), jax.devices(device)[0])

    @jax.jit
    def descend(weights, points):
        loss, slopes = gradients(weights, points)
        return loss, [w - RATE * g for w, g in zip(weights, slopes, strict=True)]

    def step():
        loss, weights[:] = descend(weights, points)
        return loss

    return step, weights


def measure_here(spelling, args):
    library, _, option = spelling.partition("-")
    problem = PROBLEMS[args.names[0]]
    problem = problem._replace(rows=args.rows or problem.rows)
    build = {"gradatim": on_gradatim, "jax": on_jax, "torch": on_torch}[library]
    step, weights = build(option, problem, *problem.data(args.dtype), args.device)
    losses = [float(step()) for _ in range(COMPARED_STEPS)]
    values = np.concatenate([np.ravel(weight.tolist()) for weight in weights]).tolist()

    def queued_steps():
        for _ in range(QUEUED_STEPS):
            loss = step()
        # Reading the last loss waits for the device.
        float(loss)

    return {"step": seconds(queued_steps, 1) / QUEUED_STEPS, "losses": losses, "weights": values}


def measure(spelling, name, args):
    options = [f"--{key}={getattr(args, key)}" for key in ("device", "dtype", "rows")]
    command = [sys.executable, __file__, name, *options, f"--only={spelling}"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PROBLEMS)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--rows", type=int, default=0, help="in place of the problem's own")
    parser.add_argument("--only", metavar="SPELLING", help="print one as JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure_here(args.only, args)))
        return
    tolerance = 1e-4 if args.dtype == "float32" else 1e-11
    for name in args.names:
        peers = ["jax-reverse", *["jax-forward"] * (PROBLEMS[name].sizes[0] < 8), "torch"]
        found = {s: measure(s, name, args) for s in ("gradatim-jax", "gradatim-torch", *peers)}
        for spelling, result in found.items():
            for key in ("losses", "weights"):
                got, want = np.array(result[key]), np.array(found["torch"][key])
                if not np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want):
                    sys.exit(f"{name}: the {key} of {spelling} differ from PyTorch's.")
        line = f"{name} {args.dtype}"
        for engine in ("jax", "torch"):
            ours = found[f"gradatim-{engine}"]["step"]
            plain = min(found[peer]["step"] for peer in peers if peer.startswith(engine))
            line += (
                f"; {engine}: {ours * 1e3:.2f} ms, alone {plain * 1e3:.2f} ({plain / ours:.2f}x)"
            )
        print(line, flush=True)


if __name__ == "__main__":
    main()
