"""Find the part of the tape that a gradient needs, and run it backward."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.cotangents import Cotangent, Masked, Padded, unless_covered
from gradatim.core.operator import operator
from gradatim.core.tape import FREED, Detour, Step
from gradatim.core.tensor import Tensor
from gradatim.core.windows import Scattered, takes_scattered
from gradatim.ir import Shape, Type
from gradatim.ir.sizes import may_equal
from gradatim.ops.arithmetic import add
from gradatim.ops.comparison import logical_or, where
from gradatim.ops.creation import zeros
from gradatim.ops.manipulation import broadcast_to

_CLOSE = object()


class Walk:
    """The steps on the paths from `roots` back to `targets`.

    With no `targets`, they are all the steps whose tensors keep a `.grad`. No path passes a step
    in `cuts`, or one that is frozen now, unless `past` says that the cuts are an earlier walk's.
    """

    def __init__(
        self,
        roots: Iterable[Step],
        targets: Collection[Step] | None,
        cuts: Collection[Step] = (),
        past: bool = False,
    ) -> None:
        self.targets: dict[Step, None] = {}
        self.cuts = set(cuts)
        #: Each step that runs, parents first, with a flag for each parent that needs a cotangent.
        self.order: dict[Step, tuple[bool, ...] | None] = {}
        #: The steps that `run` has used up.
        self.used: list[Step] = []
        self._search(roots, None if targets is None else set(targets), past)

    def _search(self, roots: Iterable[Step], wanted: set[Step] | None, past: bool) -> None:
        # Nothing older than every target can lead to one.
        oldest = min([step.serial for step in wanted or ()], default=0)
        order, cuts, on_path = self.order, self.cuts, self.order.__contains__
        seen: set[Step | None] = {None}
        # A step's parents go on the stack above it, with `_CLOSE` between them.
        stack: list[Any] = list(roots)
        while stack:
            step = stack.pop()
            if step is _CLOSE:
                step = stack.pop()
                flags = (*map(on_path, step.parents),)
                if True in flags:
                    if type(step.rule) is Detour:
                        flags = step.rule.choose(flags, wanted or (), cuts)
                    order[step] = flags
            elif step in seen or step.serial < oldest:
                continue
            else:
                seen.add(step)
                if step.notes and step.notes.frozen and not past:
                    cuts.add(step)
                    continue
                if step.parents and step not in cuts:
                    stack += (step, _CLOSE, *step.parents)
                    continue
            if step in wanted if wanted is not None else step.notes and owner_of(step) is not None:
                order.setdefault(step, None)
                self.targets[step] = None

    def targets_of(self, roots: Iterable[Step | None]) -> list[Sequence[Step]]:
        """Return the targets that each of the walk's roots leads to, in one pass for them all."""
        targets = list(self.targets)
        bits: dict[Step | None, int] = {step: 1 << index for index, step in enumerate(targets)}
        for step in self.order:
            for parent in step.parents:
                bits[step] = bits.get(step, 0) | bits.get(parent, 0)

        @functools.cache
        def members(chosen: int) -> list[Step]:
            found = []
            while chosen:
                found.append(targets[(chosen & -chosen).bit_length() - 1])
                chosen &= chosen - 1
            return found

        return [members(bits.get(root, 0)) for root in roots]

    def run(
        self, seeds: Iterable[tuple[Step, Tensor]], muted: Container[Step] = ()
    ) -> dict[Step, Tensor]:
        """Return the gradient for each target that is reached. Hooks on `muted` steps don't run."""
        cotangents: dict[Any, Any] = {}
        for step, seed in seeds:
            cotangents[step] = _accumulate(cotangents[step], seed) if step in cotangents else seed
        gradients, targets = {}, self.targets
        for step, wanted in reversed(self.order.items()):
            cotangent = cotangents.pop(step, None)
            if type(cotangent) is Scattered and (step in targets or not takes_scattered(step)):
                cotangent = cotangent.gathered()
            if step in targets:
                gradient = dense(cotangent, step.type)
                if step.notes and step.notes.hooks and step not in muted:
                    gradient = run_hooks(step, gradient)
                    cotangent = _remasked(gradient, cotangent)
                gradients[step] = gradient
            elif step.notes and step.notes.hooks and cotangent is not None and step not in muted:
                cotangent = _remasked(run_hooks(step, dense(cotangent, step.type)), cotangent)
            rule = step.rule
            if cotangent is None or wanted is None or rule is None:
                continue
            if rule.consumable:
                if step.saved is FREED:
                    raise freed_error(step)
                self.used.append(step)
            index = 0
            for result in rule.backward(step, cotangent, wanted):
                if wanted[index] and result is not None:
                    parent = step.parents[index]
                    known = cotangents.get(parent)
                    cotangents[parent] = result if known is None else _accumulate(known, result)
                index += 1  # noqa: SIM113 (the hottest loop of a pass, and `enumerate` shows)
        return gradients


def owner_of(step: Step) -> Tensor | None:
    """Return the tensor whose `.grad` a backward pass fills for `step`, if it is alive."""
    owner = step.notes.owner() if step.notes and step.notes.owner else None
    return owner if owner is not None and owner._step is step else None


def freed_error(step: Step) -> RuntimeError:
    assert step.rule is not None
    return RuntimeError(
        f"This pass goes through {step.rule.name}, whose saved values an earlier pass has freed. "
        "Pass retain_graph=True to the earlier grad or backward call."
    )


def release(steps: Sequence[Step]) -> None:
    """Free what `steps` saved."""
    current = recorder.get()
    if current:
        current.spent.update(steps)
        return
    for step in steps:
        step.saved = FREED
        if step.notes:
            step.notes.twin = None


def dense(cotangent: Cotangent, type: Type) -> Tensor:
    """Return a cotangent with real zeros."""
    if isinstance(cotangent, Tensor):
        return cotangent
    if cotangent is None:
        return zeros(type.shape, type.dtype)
    if isinstance(cotangent, Padded):
        return cotangent.value
    return where(cotangent.mask, cotangent.value, 0)


def _remasked(gradient: Tensor, before: Cotangent) -> Cotangent:
    """Keep a hook from turning symbolic zeros into real ones, where it left them zero."""
    if isinstance(before, Masked):
        return Masked(gradient, logical_or(before.mask, gradient != 0))
    return gradient


def _accumulate(a: Any, b: Any) -> Any:
    if type(a) is Tensor and type(b) is Tensor:
        return add(a, b)
    if type(a) is Scattered or type(b) is Scattered:
        return a.plus(b) if type(a) is Scattered else b.plus(a)
    if type(a) is dict:
        # Only the pass has it, and a copy for each of many results would take quadratic time.
        a.update({index: _accumulate(a[index], c) if index in a else c for index, c in b.items()})
        return a
    if not isinstance(a, Masked):
        return add(a, dense(b, a._type))
    if not isinstance(b, Masked):
        return add(dense(a, b._type), b)
    if type(a) is Padded is type(b):
        return unless_covered(Padded(add(a.value, b.value), logical_or(a.mask, b.mask)))
    if a.mask._value is b.mask._value:
        return Masked(add(a.value, b.value), a.mask)
    # A recorded program shows public operators only.
    return Padded(*(_add_masked if a.mask._home else _add_masked_at_once)(*a, *b))


def _add_masked(a: Tensor, a_mask: Tensor, b: Tensor, b_mask: Tensor) -> tuple[Tensor, Tensor]:
    return where(a_mask, a, 0) + where(b_mask, b, 0), logical_or(a_mask, b_mask)


_add_masked_at_once = operator(_add_masked)


def run_hooks(step: Step, gradient: Tensor) -> Tensor:
    for hook in list(step.notes.hooks.values()) if step.notes else ():
        # A tensor of its own, so that a hook which writes to it changes no other cotangent.
        gradient = gradient._alias()
        result = hook(gradient)
        if result is not None:
            name = getattr(hook, "__name__", "hook")
            gradient = as_gradient(result, step.type, f"The result of the hook {name}")
    return gradient


def identified(x: Tensor, shape: Shape) -> Tensor:
    """Return `x` with `shape`, if the two differ only in sizes that a program's feeds will give."""
    if x.shape != shape and x.ndim == len(shape) and all(map(may_equal, x.shape, shape)):
        return broadcast_to(x, shape)
    return x


def as_gradient(value: Any, type: Type, what: str) -> Tensor:
    """Return `value` as a gradient for a tensor of `type`, or raise, saying `what` it is."""
    if not isinstance(value, Tensor | np.ndarray | np.inexact | float | complex):
        raise TypeError(f"{what} must be a tensor, got {value.__class__.__name__}.")
    if isinstance(value, np.ndarray) and value.dtype.kind not in "fc":
        raise TypeError(f"{what} must be floating-point like {type}, got {value.dtype}.")
    tensor = identified(as_tensor(value)._local(), type.shape)
    if tensor.shape != type.shape:
        raise ValueError(f"{what} must have the shape {type.shape}, got {tensor.shape}.")
    if not tensor._type.inexact:
        raise TypeError(f"{what} must be floating-point like {type}, got {tensor._type}.")
    if tensor.dtype.kind == "c" != type.dtype.kind:
        raise TypeError(f"{what} must be real like {type}, got {tensor._type}.")
    return as_tensor(tensor, type.dtype)
