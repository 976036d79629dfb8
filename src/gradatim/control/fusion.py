"""Fuse loops that repeat one another's work, and merge the carries that are always equal.

y = loop(x ↦ f(x))                                y, dy = loop((x, dx) ↦ (f(x), f′(x) dx))
dy = loop((x, dx) ↦ (f(x), f′(x) dx))     →
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from gradatim import primitives as p
from gradatim.control.loops import LOOPS
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Node, placeholder, rebuild, toposort
from gradatim.ir.origins import on_behalf_of


def fused(outputs: Sequence[Node], among: Callable[[Node], bool] = lambda loop: True) -> list[Node]:
    # Loops with equally many loops before them can't read one another.
    depths: dict[Node, int] = {}
    groups: dict[tuple[int, Hashable], list[Node]] = defaultdict(list)
    for node in toposort(outputs):
        depths[node] = max((depths[arg] for arg in node.args), default=0)
        depths[node] += node.op in LOOPS
        if node.op in LOOPS and among(node):
            extent = tuple(map(node.params.get, ("length", "conditional", "examples")))
            groups[depths[node], extent].append(node)
    known: dict[Node, Node] = {}
    for key in sorted(groups, key=lambda key: key[0]):
        loops = [Loop.of(node, rebuild(node.args, known=known)) for node in groups[key]]
        loops = _on_shared_inputs(loops)
        for members in _sharing(loops):
            nodes = [groups[key][index] for index in members]
            results = on_behalf_of(nodes[0], _together, [loops[index] for index in members])
            known.update(zip(nodes, results, strict=True))
    return rebuild(outputs, known=known)


def _on_shared_inputs(loops: Sequence[Loop]) -> list[Loop]:
    """Give equal operands one input, and likewise the carries that are equal at every step.

    Carries that start equal are taken to be, until their updates differ: partition refinement.
    """
    # One mapped loop may share an array whose rows are the examples of another.
    new_const, new_x = (functools.cache(lambda arg, type: placeholder(type)) for _ in range(2))
    classes: list[list[Hashable]] = [
        [(c.init, c.input.type, c.reverse) for c in loop.carries] for loop in loops
    ]
    while True:
        inputs: dict[Hashable, Node] = {}
        renamed = []
        for loop, own in zip(loops, classes, strict=True):
            known = {x: new_const(arg, x.type) for x, arg in loop.consts.items()}
            known |= {x: new_x(arg, x.type) for x, arg in loop.xs.items()}
            for carry, key in zip(loop.carries, own, strict=True):
                known[carry.input] = inputs.setdefault(key, placeholder(carry.input.type))
            ys = rebuild([*loop.ys, *[c.output for c in loop.carries]], known=known)[: len(loop.ys)]
            renamed.append(
                replace(
                    loop,
                    consts={known[x]: arg for x, arg in loop.consts.items()},
                    carries=[
                        Carry(known[c.input], c.init, known[c.output], c.reverse)
                        for c in loop.carries
                    ],
                    xs={known[x]: arg for x, arg in loop.xs.items()},
                    ys=ys,
                )
            )
        # Where a reverse carry starts depends on when its loop ends.
        classes = [
            [
                (c.input, c.output, loop.conditional and c.reverse and loop.carries[0].input)
                for c in loop.carries
            ]
            for loop in renamed
        ]
        if len({key for own in classes for key in own}) == len(inputs):
            return renamed


def _sharing(loops: Sequence[Loop]) -> list[list[int]]:
    """Group the loops that end together and share work: more than a counter, if of fixed length."""
    groups: list[tuple[set[Node], list[int]]] = []
    for index, loop in enumerate(loops):
        worth = loop.carries[:1] if loop.conditional else loop.carries
        shared = {c.input for c in worth if loop.conditional or c.input.type.inexact}
        met = [group for group in groups if not shared.isdisjoint(group[0])]
        groups = [group for group in groups if shared.isdisjoint(group[0])]
        members = [member for _, others in met for member in others]
        groups.append((shared.union(*[inputs for inputs, _ in met]), [*members, index]))
    return [members for _, members in groups]


def _together(loops: Sequence[Loop]) -> list[Node]:
    """Return a tuple of the results of each loop, all from one."""
    carries = {carry.input: carry for loop in loops for carry in loop.carries}
    whole = replace(
        loops[0],
        consts={x: arg for loop in loops for x, arg in loop.consts.items()},
        carries=list(carries.values()),
        xs={x: arg for loop in loops for x, arg in loop.xs.items()},
    )
    finals, stacks = whole.build(carries, [y for loop in loops for y in loop.ys])
    return [
        p.pack([*[finals[c.input] for c in loop.carries], *[stacks[y] for y in loop.ys]])
        for loop in loops
    ]
