"""The history of what a `PyLayer`'s `forward` computed and kept for its `backward`.

`forward` runs without a tape. If a higher derivative reaches such a value, `forward` runs once more
with a tape, so that the value doesn't pass for a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim.core.context import enable_grad, grad_enabled
from gradatim.core.conversion import make_result
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor
from gradatim.eager.engine import Pass
from gradatim.eager.walk import dense
from gradatim.ir import INPUT, toposort
from gradatim.ir.graph import BUNDLE
from gradatim.ops.arithmetic import positive
from gradatim.ops.comparison import where

#: From the arguments of `forward` to what it keeps, by place, and the tensors that it returns.
Forward: TypeAlias = Callable[[list[Any]], tuple[Mapping[Hashable, Tensor], list[Tensor]]]


class Intermediates(Rule):
    """The step from the arguments of `forward` to the values `kept`."""

    opaque = True
    consumable = False

    def __init__(
        self, name: str, forward: Forward, args: Sequence[Any], kept: Mapping[Hashable, Tensor]
    ) -> None:
        self.name, self._forward, self._args, self._kept = name, forward, args, kept

    def with_history(self, parents: Sequence[Step | None]) -> dict[Hashable, Tensor]:
        call = Step(self, parents, None, BUNDLE)
        kept = enumerate(self._kept.items())
        return {place: make_result(t.detach(), call, index) for index, (place, t) in kept}

    def reads(self, step: Step) -> Sequence[Step | None]:
        return step.parents

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        with enable_grad():
            args = [positive(x) if step.parents[i] else x for i, x in enumerate(self._args)]
            steps = [x._step if want else None for x, want in zip(args, wanted, strict=True)]
            try:
                again, returned = self._forward(args)
            except (TypeError, RuntimeError) as error:
                raise self._refusal("it fails on tensors that keep their history") from error
            outputs, seeds = [], []
            for index, (place, old) in enumerate(self._kept.items()):
                new = again.get(place)
                if index not in cotangent or (new is not None and new._value is old._value):
                    continue
                if new is None or (new._step and not _is_same(old._local(), new)):
                    raise self._refusal("it gives another value each time")
                if not new._step and not any(y._step for y in returned):
                    raise self._refusal("it leaves the library")
                seed = cotangent[index]
                outputs.append(new if isinstance(seed, Tensor) else where(seed.mask, new, 0))
                seeds.append(dense(seed, old._type))
        targets = [target for target in steps if target]
        plan = Pass(outputs, seeds, targets, (), True, grad_enabled.get())
        walk = plan.walk()
        found = plan.run(walk) if walk.targets else {}
        return [target and found.get(target) for target in steps]

    def _refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"A higher derivative of {self.name} needs that of a tensor which its forward computed "
            f"and kept. It can't be had from forward, since {reason}. Save the arguments or the "
            "results instead, and compute the tensor from those in backward."
        )


def _is_same(old: Tensor, new: Tensor) -> bool:
    if not new._home:
        return np.array_equal(old._value, new._value, equal_nan=True)
    # A new random draw is a new input.
    before, after = ({n for n in toposort([t._value]) if n.op is INPUT} for t in (old, new))
    return before == after
