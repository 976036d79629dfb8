"""Check that each row of a result depends on the same row of its inputs alone.

It does just when the same holds from the seed of a backward pass to its gradients. Asking that
sees through custom rules and compiled functions too.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradatim.autodiff.planner import lower
from gradatim.autodiff.rows import row_axes
from gradatim.core.conversion import from_array
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor
from gradatim.eager.engine import Pass
from gradatim.ir import dependents, placeholder
from gradatim.static.sizing import example_of

_POWERS = np.arange(-12, 13)


def proves_apart(u: Tensor, xs: Sequence[Tensor]) -> bool:
    """Whether the primitives of a traced `u` show that its rows stay apart."""
    assert u._home is not None
    seed = placeholder(u._type)
    nodes = [seed, *[g._value for g in _backward(u, u._home.adopt(seed), xs).values()]]
    (seed, *gradients), _ = lower(example_of(nodes))
    path = dependents(gradients, [seed])
    found = row_axes(seed, path).apart.get(0)
    return found is not None and all(found.get(gradient, 0) == 0 for gradient in gradients)


def measures_apart(u: Tensor, xs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> bool:
    """Whether weighting the rows of the eager column `u` weights those of its `gradients` alike.

    The weights are powers of two, so that the two agree to the last bit unless rows interact.
    """
    choices = np.concatenate([2.0**_POWERS, -(2.0**_POWERS)])
    generator = np.random.default_rng(0)
    drawn = generator.choice(choices, u.shape, replace=u.size > len(choices))
    weighted = _backward(u, from_array(drawn.astype(u.dtype)), xs)
    if _has_hooks(u, xs):
        plain = _backward(u, from_array(np.ones(u.shape, u.dtype)), xs)
        gradients = [plain.get(x._step) if x._step else None for x in xs]
    for x, gradient in zip(xs, gradients, strict=True):
        if gradient is not None and x._step:
            limits = min(np.finfo(x.dtype), np.finfo(u.dtype), key=lambda found: found.bits)
            with np.errstate(all="ignore"):
                expected, actual = gradient._value, weighted[x._step]._value / drawn
                slack = 8 * limits.eps * np.abs(expected) + np.sqrt(limits.tiny)
                if np.any((np.abs(actual - expected) > slack) & np.isfinite(actual)):
                    return False
    return True


def _pass(u: Tensor, seed: Tensor, xs: Sequence[Tensor]) -> Pass:
    return Pass([u], [seed], [x._step for x in xs if x._step], retain_graph=True)


def _has_hooks(u: Tensor, xs: Sequence[Tensor]) -> bool:
    return any(step.notes and step.notes.hooks for step in _pass(u, u, xs).walk().order)


def _backward(u: Tensor, seed: Tensor, xs: Sequence[Tensor]) -> dict[Step, Tensor]:
    """Run a pass that no hook sees, and that frees nothing."""
    plan = _pass(u, seed, xs)
    walk = plan.walk()
    return replace(plan, muted=walk.order).run(walk) if walk.targets else {}
