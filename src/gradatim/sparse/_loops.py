"""The pattern of a loop.

The body is analysed with a column for each entry of the carries, so that a step is

    next carries, ys = given ∪ links @ carries

If the steps differ, because they read slices or index by a counter, the body is batched over
many of them and analysed once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from scipy.sparse.csgraph import connected_components

from gradatim import primitives as p
from gradatim.autodiff.batching import batched
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Array, Node, array_type, placeholder, toposort
from gradatim.sparse._known import Known
from gradatim.sparse._sets import Pattern, Sets, incidence, merged, product, widened

Analysis: TypeAlias = Callable[[Sequence[Node], Mapping[Node, Pattern], Sets, Known], list[Pattern]]

#: Steps are batched until an array has this many entries.
_BATCH_ENTRIES = 2**21


def through_loop(
    node: Node, given: Mapping[int, Pattern], sets: Sets, known: Known, analyse: Analysis
) -> list[Pattern]:
    """Return the pattern of each result, from those `given` for some arguments."""
    return _LoopPatterns(node, given, sets, known, analyse).results()


class _LoopPatterns:
    def __init__(
        self, node: Node, given: Mapping[int, Pattern], sets: Sets, known: Known, analyse: Analysis
    ) -> None:
        self._loop, self._body = loop, body = Loop.of(node), node.params["body"]
        self._sets, self._known, self._analyse = sets, known, analyse
        entering = {body.inputs[index]: pattern for index, pattern in given.items()}
        self._linear = loop.reached_from(entering)
        #: The patterns of the body's inputs: the same at each step, or stacked over the steps.
        self._shared = {x: entering[x] for x in loop.consts if x in entering}
        self._stacked = {x: entering[x] for x in loop.xs if x in entering}
        self._carries = {
            x: entering[x] if x in entering else sets.empty(x.type.size) for x, *_ in loop.carries
        }
        self._counters = {} if loop.conditional else self._find_counters()

    def _find_counters(self) -> dict[Node, Node]:
        """Return the stacks of the known indices and masks that steer tangents, by input."""
        loop, nodes = self._loop, self._body.nodes
        read = [x for node in nodes if node in self._linear for x in node.args]
        steering = set(toposort(x for x in read if not x.type.inexact))
        inputs = [x for x in (*loop.xs, *self._carries) if x in steering and not x.type.inexact]
        stacks = {x: loop.xs.get(x) or loop.build([], [x])[1][x] for x in inputs}
        return {x: stack for x, stack in stacks.items() if self._known.is_knowable(stack)}

    def results(self) -> list[Pattern]:
        loop, stacks = self._loop, dict[Node, Pattern]()
        sweeps = loop.sweeps()
        read = {x for sweep in sweeps for x in sweep.reads}
        for sweep in sweeps:
            carries = [carry for carry in sweep.carries if carry.input in self._linear]
            stored = [carry.input for carry in carries if carry.input in read]
            ys = [y for y in sweep.ys if y in self._linear]
            state = self._sets.stacked([self._carries[carry.input] for carry in carries])
            if loop.conditional and carries:
                state = self._closure(state, *self._steps(carries, [], None))
            elif loop.length and (carries or ys):
                state, found = self._scanned(state, carries, [*ys, *stored], sweep.reverse)
                stacks |= zip(ys, found, strict=False)
                self._stacked |= zip(stored, found[len(ys) :], strict=True)
            for carry, rows in zip(carries, _rows([c.input for c in carries], 1), strict=True):
                self._carries[carry.input] = state[rows]
            if loop.conditional:
                self._shared |= {x: self._carries[x] for x in stored}
        steps = loop.length or 0
        ys = [stacks[y] if y in stacks else self._sets.empty(steps * y.type.size) for y in loop.ys]
        return [*self._carries.values(), *ys]

    def _steps(
        self, carries: Sequence[Carry], ys: Sequence[Node], steps: range | None
    ) -> tuple[Pattern, Pattern]:
        """Return `given` and `links` for each of `steps` in turn, or for any one step."""
        outputs, width = [*[carry.output for carry in carries], *ys], self._sets.width
        sizes = [carry.input.type.size for carry in carries]
        inner = Sets(width + sum(sizes))
        inputs = {x: placeholder(x.type) for x in self._body.inputs}
        inputs |= {x: arg for x, arg in self._loop.consts.items() if x not in self._shared}
        sources = {inputs[x]: widened(pattern, inner.width) for x, pattern in self._shared.items()}
        for carry, first in zip(carries, itertools.accumulate([width, *sizes]), strict=False):
            sources[inputs[carry.input]] = inner.identity(carry.input.type.size, first)
        count = len(steps) if steps else 1
        if steps:
            for x, stack in self._counters.items():
                inputs[x] = p.narrow(stack, 0, steps.start, count)
            for x, pattern in self._stacked.items():
                inputs[x] = placeholder(array_type((count, *x.shape), x.dtype))
                rows = pattern[steps.start * x.type.size : steps.stop * x.type.size]
                sources[inputs[x]] = widened(rows, inner.width)
        pairs = zip(batched(outputs, inputs, count), outputs, strict=True)
        results = [p.broadcast(new, shape=(count, *old.shape)) for new, old in pairs]
        found = inner.stacked(self._analyse(results, sources, inner, self._known))
        by_step = inner.expanded(found)[np.argsort(np.concatenate(_rows(outputs, count)))]
        return by_step[:, :width], by_step[:, width:]

    def _scanned(
        self, state: Pattern, carries: Sequence[Carry], ys: Sequence[Node], reverse: bool
    ) -> tuple[Pattern, list[Pattern]]:
        """Return the pattern of the last carries, and that of the stack of each of `ys`."""
        length, order = self._loop.length or 0, -1 if reverse else 1
        nodes = toposort([*[carry.output for carry in carries], *ys])
        held, blocks = state.shape[0], []
        if any(x in self._counters or x in self._stacked for x in nodes):
            count = max(_BATCH_ENTRIES // max(1, *[node.type.size for node in nodes]), 1)
            for start in range(0, length, count)[::order]:
                steps = range(start, min(start + count, length))
                given, links = self._steps(carries, ys, steps)
                each = given.shape[0] // len(steps)
                if not links.nnz:
                    rows = np.arange(given.shape[0]).reshape(len(steps), each)
                    state = given[rows[::order][-1, :held]]
                    blocks.append(given[rows[:, held:].ravel()])
                    continue
                for step in range(len(steps))[::order]:
                    own = slice(step * each, (step + 1) * each)
                    made = given[own] + product(links[own], state)
                    state = made[:held] if ys else made
                    blocks += [made[held:]] if ys else []
        else:
            given, links = self._steps(carries, ys, None)
            for step in range(length):
                made, before = given + product(links, state), state
                state = made[:held] if ys else made
                settled = state.nnz == before.nnz and not (state != before).nnz
                blocks += [made[held:]] * (length - step if settled else 1) if ys else []
                if settled:
                    break
        stack = self._sets.stacked(blocks[::order])
        return state, [stack[rows] for rows in _rows(ys, length)]

    def _closure(self, state: Pattern, given: Pattern, links: Pattern) -> Pattern:
        """Return all that the carries can depend on after any number of steps."""
        # Entries on a cycle end up alike, so a stencil needn't spread one cell at a time.
        count, groups = connected_components(links, connection="strong")
        rows, columns = links.nonzero()
        links = incidence(groups[rows], groups[columns], (count, count))
        state = merged(state + given, groups, count)
        while (grown := state + product(links, state)).nnz > state.nnz:
            state = grown
        return self._sets.taken(state, groups)


def _rows(values: Sequence[Node], steps: int) -> list[Array]:
    """Return the rows of each value, in a pattern that has all the values for each step in turn."""
    ends = np.cumsum([0, *[value.type.size for value in values]])
    rows = np.arange(steps * ends[-1]).reshape(steps, ends[-1])
    return [rows[:, start:stop].ravel() for start, stop in itertools.pairwise(ends)]
