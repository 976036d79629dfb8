"""Seeded sequences of views, writes, reads and passes, with PyTorch's results and errors."""

import functools
import random

import torch
from pytorch_programs import compare

# `a` and `b` are earlier tensors of 2 × 2, `w` is a leaf, and a statement may make `new`.
STATEMENTS = 3 * [
    "new = a * b",
    "new = a + w",
    "new = torch.tanh(a)",
    "new = a @ w * 0.5",
    "new = a + 1",
    "new = a.sum().expand(2, 2)",
] + [
    "new = a.T",
    "new = a[:]",
    "new = a.detach()",
    "new = a.data",
    "new = a.clone()",
    "new = a.contiguous()",
    "new = a.unsqueeze(0).unbind()[0]",
    "new = torch.ones_like(a)",
    "new = torch.zeros(2, 2, dtype=a.dtype)",
    "new = a.detach().clone().requires_grad_()",
    "new = torch.from_numpy(a.detach().numpy())",
    "new = torch.where(a > 0.3, a, b)",
    "new = torch.cummax(a, 0)[0]",
    "with torch.no_grad(): new = a * b",
    "new = torch.autograd.grad(a.sum(), w, create_graph=True, materialize_grads=True)[0].clone()",
    "new = torch.autograd.grad((a * b).sum(), b, create_graph=True)[0].clone()",
    "new = torch.autograd.grad((a * b).sum(), w, retain_graph=True)[0].clone()",
    "a += b.clone()",
    "a *= 0.5",
    "a.sigmoid_()",
    "a[0] = b[1] * 1",
    "a.data.mul_(0.5)",
    "a.detach().numpy()[0] = 0.25",
    "with torch.no_grad(): w -= 0.1",
    "seen = a.sum().item()",
    "seen = a",
    "(a * b).sum().backward()",
    "a.sum().backward(retain_graph=True)",
    "(a * w).sum().backward(retain_graph=True)",
]


def history(seed):
    choices = random.Random(seed)
    leaves = [torch.rand(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    tensors = [*leaves, leaves[0] * leaves[1]]
    for _ in range(14):
        statement = choices.choice(STATEMENTS)
        a, b = choices.choices(tensors[-4:], k=2)
        scope = {"torch": torch, "a": a, "b": b, "w": choices.choice(leaves)}
        try:
            exec(statement, scope)
        except RuntimeError as error:
            yield statement, str(error)[:30]
            if "backward" in statement:
                return  # How far a failed pass got is not defined.
        yield statement, scope.get("seen"), [leaf.grad for leaf in leaves]
        tensors += [scope["new"]] if "new" in scope else []
        if choices.random() < 0.3 and len(tensors) > 2:
            del tensors[choices.randrange(len(tensors))]
        del scope, a, b
    yield tensors


def test_histories():
    for seed in [
        *range(60),
        118,
        349,
        364,
        759,
        1733,
        2077,
        2319,
        2570,
        3298,
        4578,
        6246,
        6439,
        6867,
    ]:
        compare(functools.partial(history, seed), backend="numpy")
