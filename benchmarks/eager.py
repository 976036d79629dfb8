"""Eager mode: small and large arrays beside PyTorch, the gain from pruning, and memory."""

import gc
import tracemalloc

import numpy as np
import torch
from timing import best_times, seconds

import gradatim as gd

OPERATIONS = {
    "add": lambda xp, x, w: x + w,
    "multiply": lambda xp, x, w: x * w,
    "divide": lambda xp, x, w: x / w,
    "scale": lambda xp, x, w: x * 0.99,
    "add 1": lambda xp, x, w: x + 1,
    "abs": lambda xp, x, w: xp.abs(x),
    "less, where": lambda xp, x, w: xp.where(w < x, w, x),
    "mean, add": lambda xp, x, w: x.mean() + w,
    "stack, index": lambda xp, x, w: xp.stack([x, w])[0],
    "square": lambda xp, x, w: x**2,
    "tanh": lambda xp, x, w: xp.tanh(x),
    "sin": lambda xp, x, w: xp.sin(x),
    "sqrt": lambda xp, x, w: xp.sqrt(x),
    "matmul": lambda xp, x, w: x @ w,
    "reshape": lambda xp, x, w: x.reshape(4, -1),
    "transpose": lambda xp, x, w: x.T,
    "slice": lambda xp, x, w: x[:, 0:4],
    "sum, add": lambda xp, x, w: xp.sum(x, axis=0) + w,
    "concat, slice": lambda xp, x, w: xp.concat([x, w])[2:6],
}
ON_LARGE_ARRAYS = {
    "multiply": lambda xp, x, w: x * x,
    "add a row": lambda xp, x, w: x + w[0],
    "x @ w.T": lambda xp, x, w: xp.tanh(x @ w.T),
    "x.T * x.T": lambda xp, x, w: xp.tanh(x.T * x.T),
    "less, where": lambda xp, x, w: xp.where(x < 0, x * x, x),
    "differences": lambda xp, x, w: (x[:, 1:] - x[:, :-1]) ** 2,
}


def tiny_tensors(length):
    """Time a chain of one operation on 4 × 4 tensors, forward and backward."""
    values = np.full((4, 4), 0.25)

    def chain(xp, grad, operation, x, w):
        def call():
            y = x
            for _ in range(length):
                y = operation(xp, y, w)
            grad(y.sum(), [x, w], allow_unused=True)

        return call

    print(f"Chains of {length}: µs for each operation, forward and backward (target: 1.5× at most)")
    for name, operation in OPERATIONS.items():
        ours = [gd.variable(values) for _ in range(2)]
        theirs = [torch.tensor(values, requires_grad=True) for _ in range(2)]
        a, b = best_times(
            chain(gd, gd.grad, operation, *ours),
            chain(torch, torch.autograd.grad, operation, *theirs),
            rounds=max(30, 300 // length),
        )
        a, b = 1e6 * a / length, 1e6 * b / length
        print(f"  {name:14} gradatim {a:5.1f}   PyTorch {b:5.1f}   {a / b:.2f}×")


def large_tensors():
    rng = np.random.default_rng(0)
    values = [rng.normal(size=(rows, 512)).astype("f4") for rows in (2048, 512)]
    ours = [gd.variable(value) for value in values]
    theirs = [torch.tensor(value, requires_grad=True) for value in values]

    def time(xp, grad, operation, leaves):
        return seconds(lambda: grad(operation(xp, *leaves).sum(), leaves, allow_unused=True), 0.1)

    print("On 2048 × 512 entries: ms for the sum of the result, and its gradient")
    for name, operation in ON_LARGE_ARRAYS.items():
        a = 1e3 * time(gd, gd.grad, operation, ours)
        b = 1e3 * time(torch, torch.autograd.grad, operation, theirs)
        print(f"  {name:14} gradatim {a:5.1f}   PyTorch {b:5.1f}   {a / b:.2f}×")


def last_layer():
    net = gd.nn.MLP([128] * 17)
    loss = gd.mean(net(gd.random.normal(0, 1, (256, 128))) ** 2)
    last, every = best_times(
        lambda: gd.grad(loss, net.layers[-1].parameters(), retain_graph=True),
        lambda: gd.grad(loss, net.parameters(), retain_graph=True),
    )
    print(f"Gradient for the last of 16 layers: {last / every:.3f} of all 16 (target: 0.2 at most)")


def memory():
    net = gd.nn.MLP([1, 8, 1])
    x = gd.variable(np.linspace(0, 1, 16)[:, None])

    def held_after(steps):
        for _ in range(steps):
            (slope,) = gd.grad(net(x), x, create_graph=True)
            gd.grad(gd.mean(slope**2), net.parameters(), create_graph=True)
        return tracemalloc.get_traced_memory()[0]

    gc.disable()
    tracemalloc.start()
    # Python's own free lists take a few thousand steps to fill.
    before, after = held_after(3000), held_after(10_000)
    tracemalloc.stop()
    gc.enable()
    print(f"Growth over 10,000 steps with create_graph, collector off: {after - before} bytes")


if __name__ == "__main__":
    tiny_tensors(100)
    tiny_tensors(1)
    large_tensors()
    last_layer()
    memory()
