"""Adam's update for all parameters at once. On small networks PyTorch's loop outlasts the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradatim.torch.runs import current
from gradatim.torch.snapshots import as_array
from gradatim.torch.sources import PLAIN

#: Past this many entries, PyTorch's loop is bound by memory, and has threads.
_LARGEST = 2**19
_UNSUPPORTED = ("amsgrad", "maximize", "capturable", "differentiable", "fused")
_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_address = torch.Tensor.data_ptr


class _Group:
    """Views of the optimiser's own tensors, and one buffer that their entries are gathered in."""

    def __init__(self, params: Any, means: Any, squares: Any, steps: Any) -> None:
        self.tensors = [*params, *means, *squares]
        self._kept = [x.detach() for x in (*self.tensors, *steps)]
        self.views, self.steps = list(map(as_array, self.tensors)), list(map(as_array, steps))
        self.buffer = np.empty((5, sum(x.numel() for x in params)), self.views[0].dtype)
        ends = list(itertools.accumulate(view.size for view in self.views))
        pieces = np.split(self.buffer[:3].reshape(-1), ends[:-1])
        self.pieces = [x.reshape(view.shape) for x, view in zip(pieces, self.views, strict=True)]

    def update(self, grads: Sequence[Any], step: float, options: dict[str, Any]) -> None:
        lr, beta1, beta2, eps, decay = [float(options[name]) for name in _NUMBERS]
        param, mean, square, grad, work = self.buffer
        np.concatenate(self.views, axis=None, out=self.buffer[:3].reshape(-1))
        np.concatenate(list(map(as_array, grads)), axis=None, out=grad)
        if decay and options["decoupled_weight_decay"]:
            param *= 1 - lr * decay
        elif decay:
            grad += decay * param
        np.subtract(grad, mean, out=work)
        work *= 1 - beta1
        mean += work
        np.multiply(grad, 1 - beta2, out=work)
        work *= grad
        square *= beta2
        square += work
        np.sqrt(square, out=work)
        work /= (1 - beta2**step) ** 0.5
        work += eps
        np.divide(mean, work, out=work)
        work *= lr / (1 - beta1**step)
        param -= work
        for view, piece in zip(self.views, self.pieces, strict=True):
            view[...] = piece
        for view in self.steps:
            view[()] = step
        torch.autograd.graph.increment_version(self.tensors)


groups: dict[tuple[Any, ...], _Group | None] = {}


def _group(params: Any, means: Any, squares: Any, steps: Any) -> _Group | None:
    tensors = [*params, *means, *squares]
    if not all(type(x) in PLAIN and x.is_cpu and x.is_contiguous() for x in (*tensors, *steps)):
        return None
    kinds = {x.dtype for x in tensors}
    shapes = [[x.shape for x in part] for part in (params, means, squares)]
    fits = shapes[0] == shapes[1] == shapes[2] and sum(x.numel() for x in params) <= _LARGEST
    distinct = len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors)
    if fits and distinct and kinds in ({torch.float32}, {torch.float64}):
        return _Group(params, means, squares, steps)
    return None


def step(original: Callable[..., None], *tensors: Any, **options: Any) -> None:
    """Stand in for `torch.optim.adam.adam`, as `Adam.step` and `AdamW.step` call it."""
    ledger = current()
    if (
        len(tensors) == 6
        and tensors[0]
        and ledger.run.compiled
        and not ledger.failures
        and not any(map(options.get, _UNSUPPORTED))
        and all(isinstance(options.get(name), float | int) for name in _NUMBERS)
    ):
        params, grads, means, squares, _, steps = tensors
        state = (*params, *means, *squares, *steps)
        key = (*map(id, state), *map(_address, state), *[x.stride() for x in params])
        if key not in groups:
            if len(groups) >= 64:
                groups.clear()
            groups[key] = _group(params, means, squares, steps)
        group = groups[key]
        plain = group and all(type(grad) is torch.Tensor for grad in grads)
        if group and plain and len(counts := {view.item() for view in group.steps}) == 1:
            with np.errstate(all="ignore"):
                return group.update(grads, counts.pop() + 1, options)
    return original(*tensors, **options)
