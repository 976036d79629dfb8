"""Run a loop from Python, with its steps compiled, in memory that grows as the root of their count.

A sweep that later ones read keeps every state until they fill a budget. Then it keeps every second
one, every fourth and so on, and computes a segment again from its checkpoint when it is asked for.
That needs no bound on the number of steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.control.structure import Loop, Sweep
from gradatim.ir import Array, Graph, Node

#: What one sweep may keep before it begins to compute states again.
BUDGET_BYTES = 64 * 2**20
_BYTES_PER_ARRAY = 200

_State = Sequence[Array]


def too_many_steps(limit: int) -> RuntimeError:
    return RuntimeError(
        f"while_loop: its condition is still true after max_steps = {limit} steps. Raise "
        "max_steps, or find out why the loop doesn't end."
    )


def loop_runner(loop: Loop, compile: p.BodyCompiler) -> Callable[..., list[Array]]:
    """Return the function from an array for each operand to the results."""
    sweeps = loop.sweeps()
    carried = [carry.input for carry in loop.carries]
    inputs = [*loop.consts, *carried, *loop.xs]
    steps = [
        compile(
            Graph(
                (*[c.input for c in sweep.carries], *sweep.reads),
                (*[c.output for c in sweep.carries], *sweep.ys),
            )
        )
        for sweep in sweeps
    ]
    read_later = {x for sweep in sweeps for x in sweep.reads}

    def run(*arrays: Array) -> list[Array]:
        values = dict(zip(inputs, arrays, strict=True))
        owners: dict[Node, tuple[_Run, int]] = {}
        stacks: dict[Node, Array] = {}
        count = None if loop.conditional else loop.length
        for sweep, step in zip(sweeps, steps, strict=True):
            own = [carry.input for carry in sweep.carries]
            stacks |= {y: np.empty((count or 0, *y.shape), y.dtype) for y in sweep.ys}
            consts = [values[x] for x in sweep.reads if x in loop.consts]
            xs = [values[x] for x in sweep.reads if x in loop.xs]
            earlier = [owners[x] for x in sweep.reads if x in owners]
            this = _Run(sweep, step, consts, xs, earlier, keeps=not read_later.isdisjoint(own))
            last = this.run(
                [values[x] for x in own], [stacks[y] for y in sweep.ys], count, loop.length
            )
            count = this.count
            values.update(zip(own, last, strict=True))
            owners.update({x: (this, index) for index, x in enumerate(own)})
        return [*[values[x] for x in carried], *[stacks[y] for y in loop.ys]]

    return run


class _Run:
    """One sweep in one call."""

    def __init__(
        self,
        sweep: Sweep,
        step: Callable[..., _State],
        consts: list[Array],
        xs: list[Array],
        earlier: list[tuple[_Run, int]],
        keeps: bool,
    ) -> None:
        self._reverse, self._width = sweep.reverse, len(sweep.carries)
        self._step, self._consts, self._xs, self._earlier = step, consts, xs, earlier
        self._keeps = keeps
        size = sum(c.input.type.nbytes for c in sweep.carries)
        self._capacity = BUDGET_BYTES // max(1, size + _BYTES_PER_ARRAY * self._width)
        self._stride = 1
        self._checkpoints: dict[int, _State] = {}
        self._segment: dict[int, _State] = {}
        self.count = 0

    def run(self, state: _State, stacks: list[Array], count: int | None, limit: Any) -> _State:
        """Return the last state. With no `count`, it runs while the first carry is true."""
        width = self._width
        for index in itertools.count() if count is None else self._in_order(0, count):
            if count is None:
                if not state[0]:
                    break
                if index == limit:
                    raise too_many_steps(limit)
            self.count += 1
            if self._keeps:
                self._keep(index, state)
            outputs = self._advance(index, state)
            state = outputs[:width]
            for position, stack in enumerate(stacks, width):
                stack[index] = outputs[position]
        return state

    def entering(self, index: int) -> _State:
        """Return the state with which the sweep entered a step."""
        if index in self._checkpoints:
            return self._checkpoints[index]
        if index not in self._segment:
            start = index - index % self._stride
            steps = self._in_order(start, min(start + self._stride, self.count))
            state, self._segment = self._checkpoints[steps[0]], {}
            for done, following in itertools.pairwise(steps):
                state = self._segment[following] = self._advance(done, state)[: self._width]
        return self._segment[index]

    def _in_order(self, start: int, stop: int) -> range:
        return range(start, stop)[:: -1 if self._reverse else 1]

    def _advance(self, index: int, state: _State) -> _State:
        return self._step(
            *state,
            *self._consts,
            *[x[index, ...] for x in self._xs],
            *[run.entering(index)[position] for run, position in self._earlier],
        )

    def _keep(self, index: int, state: _State) -> None:
        kept = self._checkpoints
        if not kept or self._starts_a_segment(index):
            kept[index] = state
        if len(kept) > max(self._capacity, self._stride):
            self._stride *= 2
            first = next(iter(kept))
            self._checkpoints = {
                i: kept[i] for i in kept if i == first or self._starts_a_segment(i)
            }

    def _starts_a_segment(self, index: int) -> bool:
        return (index + self._reverse) % self._stride == 0
