"""The one loop primitive, behind `scan`, `fori_loop` and `while_loop`, and all their derivatives.

    loop(*consts, *inits, *xs) -> (*finals, *ys)
    body: (*consts, *carries, *x) -> (*carries, *y)

Each carry has a direction, and at a step the body sees the value with which each enters that step.
So the transpose of a loop is a loop too: the states still move forward, and their cotangents move
back beside them. What to store and what to compute again is left to whatever runs it.

If the loop is `conditional`, it ends when its first carry is false, and `length` is only a limit.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gradatim import primitives as p
from gradatim.autodiff.batching import by_rule
from gradatim.autodiff.custom import without_markers
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control.base import Analysis, Flow, Structured, joined
from gradatim.control.hoisting import Hoisting
from gradatim.control.lockstep import in_lockstep
from gradatim.control.mapped import MappedLoop, is_small
from gradatim.control.running import loop_runner
from gradatim.control.slots import Slot, entering, flatten, unflatten
from gradatim.control.structure import Carry, Loop
from gradatim.ir import BOOL, Node, Type, array_type, placeholder, rebuild, toposort, tuple_type
from gradatim.ir.bodies import Body

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


class _Carried(NamedTuple):
    """The carries for one derivative: its value, and its mask if it has one."""

    inputs: list[Node]
    inits: list[Node]
    outputs: list[Node]

    def carries(self, reverse: bool) -> list[Carry]:
        return [Carry(*parts, reverse) for parts in zip(*self, strict=True)]


def _carried_derivatives(
    inits: Mapping[K, p.Masked],
    step: Callable[[dict[K, p.Masked]], tuple[Mapping[K, p.Masked], R]],
) -> tuple[dict[K, _Carried], R]:
    """Find by fixed-point iteration which derivatives are carried, and with what masks.

    `step` gives their next values, and whatever else the body makes of them.
    """
    slots = {key: Slot.holding(init) for key, init in inits.items()}
    while True:
        inputs = {key: slot.placeholders() for key, slot in slots.items()}
        seeds = {key: unflatten(nodes) for key, nodes in inputs.items()}
        found, rest = step(seeds)
        grown = {
            key: Slot.holding(inits.get(key), found.get(key), seeds.get(key))
            for key in {**seeds, **found}
        }
        if grown == slots:
            return {
                key: _Carried(
                    inputs[key], slot.flatten(inits.get(key)), slot.flatten(found.get(key))
                )
                for key, slot in slots.items()
            }, rest
        slots = grown


def _built(
    loop: Loop, finals: Mapping[K, list[Node]], ys: Mapping[K, list[Node]], apart: bool
) -> dict[K, p.Masked]:
    """Return derivatives from their nodes in the body. Masks may have a loop `apart`."""
    results: dict[K, list[Node]] = {key: [] for key in (*finals, *ys)}
    for part in (slice(1), slice(1, 2)) if apart else (slice(2),):
        carried, stacked = ([x for xs in d.values() for x in xs[part]] for d in (finals, ys))
        for wanted, made in zip((finals, ys), loop.build(carried, stacked), strict=True):
            for key, nodes in wanted.items():
                results[key] += [made[node] for node in nodes[part]]
    return {key: unflatten(nodes) for key, nodes in results.items()}


class LoopPrimitive(Structured):
    def __init__(self, name: str, tapes: bool = False) -> None:
        super().__init__(name)
        self._tapes = tapes
        self.over_examples = MappedLoop(self)

    def result_type(
        self,
        *types: Type,
        body: Body,
        consts: int,
        reverse: tuple[bool, ...],
        length: int | None,
        conditional: bool,
        sizes: tuple[int, ...],
    ) -> Type:
        inputs, outputs = [x.type for x in body.inputs], [y.type for y in body.outputs]
        last = consts + len(reverse)
        carried, per_step = inputs[consts:last], [*inputs[last:], *outputs[len(reverse) :]]
        if conditional:
            fits = carried[:1] == [array_type((), BOOL)] and not reverse[0]
            fits &= self._tapes or not per_step
        else:
            fits = length is not None
        if not fits or not 0 <= consts <= last <= len(inputs) or carried != outputs[: len(reverse)]:
            raise TypeError(f"{self.name}: its body, from {inputs} to {outputs}, is no such step.")
        steps = 0 if length is None else length
        stacks = [array_type((steps, *type.shape), type.dtype) for type in per_step]
        expected = [*inputs[:last], *stacks[: len(inputs) - last]]
        if list(types) != expected:
            raise TypeError(f"{self.name}: expected arguments {expected}, got {list(types)}.")
        return tuple_type([*carried, *stacks[len(inputs) - last :]])

    def _runner(self, compile: p.BodyCompiler, **params: Any) -> Callable[..., Any]:
        return loop_runner(Loop.called(self, params["body"].inputs, params), compile)

    def keeping(self, node: Node, args: Sequence[Node], indices: Sequence[int]) -> Node:
        loop = Loop.of(node, args)
        count, ends = len(loop.carries), [*[c.input for c in loop.carries], *loop.ys]
        made = loop.build(
            [ends[i] for i in indices if i < count], [ends[i] for i in indices if i >= count]
        )
        return p.pack([made[i >= count][x] if i in indices else None for i, x in enumerate(ends)])

    def _flows(
        self, node: Node, given: list[Flow[Any]], analysis: Analysis[Any]
    ) -> list[Flow[Any]]:
        loop, body = Loop.of(node), node.params["body"]
        known = dict(zip(body.inputs, given, strict=True))
        for x in loop.xs:
            known[x] = {i: None if ls is None else (None, *ls) for i, ls in known[x].items()}
        while True:
            found = analysis(body.outputs, dict(known))
            pairs = zip(loop.carries, found, strict=False)
            carried = {c.input: joined(known[c.input], flow) for c, flow in pairs}
            if known == known | carried:
                break
            known |= carried
        stacked = [
            {i: ls and tuple(None if a is None else a + 1 for a in ls) for i, ls in flow.items()}
            for flow in found[len(carried) :]
        ]
        return [*carried.values(), *stacked]

    def push(self, node: Node, given: p.Jets, rule: p.JetRule) -> p.Jets:
        loop, body = Loop.of(node), node.params["body"]
        first, count = len(loop.consts), len(loop.carries)
        inits = {(i - first, k): v for (i, k), v in given.items() if 0 <= i - first < count}
        others = {
            (i, k): entering(loop.xs if i >= first else loop.consts, value, stacked=i >= first)
            for (i, k), value in given.items()
            if (i - first, k) not in inits
        }

        def step(seeds: p.Jets) -> tuple[p.Jets, p.Jets]:
            found = rule(body, others | {(first + i, k): v for (i, k), v in seeds.items()})
            return {key: value for key, value in found.items() if key[0] < count}, found

        derivatives, found = _carried_derivatives(inits, step)
        for (index, _), derivative in derivatives.items():
            loop.carries += derivative.carries(loop.carries[index].reverse)
        finals = {key: derivative.inputs for key, derivative in derivatives.items()}
        ys = {key: flatten(value) for key, value in found.items() if key[0] >= count}
        # A mask must not read the tangents, or their loop would have no transpose.
        return _built(loop, finals, ys, apart=True)

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, Cotangent]:
        loop, body = Loop.of(node), node.params["body"]
        first, count = len(loop.consts), len(loop.carries)
        reached = loop.reached_from(x for x, flag in zip(body.inputs, linear, strict=True) if flag)
        positions = [i for i, x in enumerate(body.inputs) if x in reached]
        # A carried cotangent holds zeros outside its mask, so that each step clears it only once.
        inits = {i: (Cotangent(*c).dense(), c[1]) for i, c in cotangents.items() if i < count}
        per_step = {i: entering(loop.xs, v, True) for i, v in cotangents.items() if i >= count}

        def step(seeds: dict[int, p.Masked]) -> tuple[dict[int, p.Masked], dict[int, Cotangent]]:
            given = seeds | per_step
            pulled = transpose(
                [body.outputs[i] for i in given],
                [Cotangent(*seed, padded=i < count) for i, seed in given.items()],
                [body.inputs[i] for i in positions],
            )
            found = {i: c for i, c in zip(positions, pulled, strict=True) if c}
            carried = {i - first: c for i, c in found.items() if 0 <= i - first < count}
            return {i: (c.dense(), c.mask) for i, c in carried.items()}, found

        derivatives, found = _carried_derivatives(inits, step)
        for index, derivative in derivatives.items():
            loop.carries += derivative.carries(not loop.carries[index].reverse)
        finals = {first + i: t.inputs for i, t in derivatives.items() if linear[first + i]}
        loop.ys = [part.value for part in found.values()]
        # A sum may run either way, so it joins the last sweep and adds none.
        reverse = loop.sweeps()[-1].reverse
        for index, part in found.items():
            if index < first:
                derivative = _sum_over_steps(
                    part, may_be_empty=loop.conditional or loop.length == 0
                )
                loop.carries += derivative.carries(reverse)
                finals[index] = derivative.inputs
        ys = {i: flatten(part[:2]) for i, part in found.items() if i >= first + count}
        built = _built(loop, finals, ys, apart=False)
        return {i: Cotangent(*value, padded=i < first + count) for i, value in built.items()}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        inputs = [placeholder(x.type) for x in node.args]
        lean = Hoisting()(p.results(self(*inputs, **node.params)))
        if not all(is_small(x) for x in toposort(without_markers(lean)) if x.op is self):
            return in_lockstep(node, args, size)

        def mapped(old: Node, new: list[Node]) -> Node | None:
            if old.op is self and [x.type for x in new] != [x.type for x in old.args]:
                return self.over_examples(*new, **old.params, examples=size)
            return by_rule(old, new, size)

        return p.pack(rebuild(lean, mapped, dict(zip(inputs, args, strict=True))))


def _sum_over_steps(part: Cotangent, may_be_empty: bool) -> _Carried:
    """Return the carries that add up the cotangent of something that every step reads."""
    value = (part.value, part.mask)
    slot = Slot.holding(value, None) if may_be_empty else Slot.holding(value)
    total, *mask = inputs = slot.placeholders()
    either = [p.logical_or(x, slot.flatten(value)[1]) for x in mask]
    return _Carried(inputs, slot.flatten(None), [p.add(total, part.dense()), *either])


LOOP = LoopPrimitive("loop")
MAPPED_LOOP = LOOP.over_examples
#: The compiler's conditional loop with stacks. Their entries past its last step are undefined.
TAPING_LOOP = LoopPrimitive("taping_loop", tapes=True)
LOOPS = (LOOP, MAPPED_LOOP, TAPING_LOOP)
