"""Derivatives that are carried only so that step control can see their errors.

The derivative that the user asks for is that of the steps taken. The steps can't depend on its
tangents, or it would have no transpose. So they are chosen for derivatives of the same order along
fixed directions, which move just the inputs that those tangents do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import gradatim as gd
from gradatim import func
from gradatim.core.tensor import Tensor
from gradatim.solvers._vectors import finite, generic

#: Up to 8 entries have a direction each, and more share 3, as far as those fit in registers.
_MOST_APART, _FOR_MANY = 8, 3


class Probes:
    """Directions in which the `moving` ones of some `inputs` are varied, up to an `order`.

    There is `room` for so many directions, but one is always taken. `response(inputs)` is about
    how far the solution moves, which shows the inputs that it is most sensitive to.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        moving: Sequence[bool],
        order: int,
        room: int,
        response: Callable[[Sequence[Tensor]], Tensor],
    ) -> None:
        self._inputs = [x.detach() for x in inputs]
        self._positions = [index for index, x in enumerate(inputs) if moving[index] and x.size]
        self.order = order if self._positions else 0
        self._varied = [self._inputs[index] for index in self._positions]
        if not self.order:
            return
        total = sum(int(x.size) for x in self._varied)
        count = max(1, min(total if total <= _MOST_APART else _FOR_MANY, room - (order > 1)))
        gains = [gd.zeros_like(x) for x in self._varied]
        if count < total:
            value, pull_back = func.vjp(lambda varied: response(self._with(varied)), self._varied)
            (gains,) = func.stop_gradient(pull_back(gd.asarray(generic(value))))
        weights, scales = _weights(self._varied, count, order), map(_scale, self._varied, gains)
        self._directions = list(map(gd.multiply, weights, scales))

    def _with(self, varied: Sequence[Tensor]) -> list[Tensor]:
        replaced = dict(zip(self._positions, varied, strict=True))
        return [replaced.get(index, x) for index, x in enumerate(self._inputs)]

    def derivatives(self, function: Callable[..., Any], jets: Sequence[Any] = ()) -> list[Any]:
        """Return the derivatives of `function(inputs, x)` of each order from the first.

        `jets` has `x` and then its derivatives, if it takes one. Each derivative has a first axis
        for the directions.
        """
        if not self.order:
            return []
        base, *given = func.stop_gradient(list(jets)) or [None] * (1 + self.order)

        def lowest(varied: Sequence[Tensor], x: Any) -> list[Any]:
            return [function(self._with(varied), x)]

        def along(direction: Sequence[Tensor], given: Sequence[Any]) -> list[Any]:
            def higher(lower: Callable[..., Any], varied: Any, *xs: Any) -> list[Any]:
                values, slopes = func.jvp(lower, (varied, *xs[:-1]), (direction, *xs[1:]))
                return [*values, slopes[-1]]

            highest = lowest
            for _ in given:
                highest = functools.partial(higher, highest)
            return highest(self._varied, base, *given)[1:]

        found = func.vmap(along)(self._directions, given)
        return list(func.stop_gradient(found))


def _scale(x: Tensor, gain: Tensor) -> Tensor:
    """Return how far to move each entry.

    One at or near zero has no scale of its own, so it moves by 1. But a diffusivity of 1e-9 would
    then swamp others in its direction, so it moves by less if the solution is that sensitive to it.
    """
    return gd.maximum(finite(abs(x)), 1 / gd.maximum(finite(abs(gain)), 1))


def _weights(varied: Sequence[Tensor], count: int, order: int) -> list[Tensor]:
    """Return each input's part of all the directions, which lie along a new first axis.

    The entries are dealt out among `count` directions, so that few can hide behind a larger
    derivative, and neighbours in a table don't cancel.
    """
    sizes = [int(x.size) for x in varied]
    total = sum(sizes)
    moves = np.arange(total) % count == np.arange(count)[:, None]
    if order > 1 and count > 1:
        # Only a direction that moves all the entries sees every mixed derivative.
        moves = np.vstack([moves, np.ones(total, bool)])
    parts = np.split(moves, np.cumsum(sizes)[:-1], axis=1)
    return [
        gd.asarray(own.reshape(len(own), *x.shape) * generic(x, seed))
        for seed, (x, own) in enumerate(zip(varied, parts, strict=True))
    ]
