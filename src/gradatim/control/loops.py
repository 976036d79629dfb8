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
from gradatim.autodiff.batching import batched
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control import lanes
from gradatim.control.base import Analysis, Flow, Structured, joined
from gradatim.control.running import loop_runner
from gradatim.control.slots import Slot, unflatten
from gradatim.control.structure import Carry, Loop
from gradatim.ir import BOOL, Node, Type, array_type, placeholder, tuple_type
from gradatim.ir.bodies import Body
from gradatim.ir.graph import dependents

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


class _Thread(NamedTuple):
    """The carries for one derivative: its value, and its mask if it has one."""

    inputs: list[Node]
    inits: list[Node]
    outputs: list[Node]

    def carries(self, reverse: bool) -> list[Carry]:
        return [Carry(*parts, reverse) for parts in zip(*self, strict=True)]


def _threads(
    inits: Mapping[K, p.Masked],
    step: Callable[[dict[K, p.Masked]], tuple[Mapping[K, p.Masked], R]],
) -> tuple[dict[K, _Thread], R]:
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
                key: _Thread(
                    inputs[key], slot.flatten(inits.get(key)), slot.flatten(found.get(key))
                )
                for key, slot in slots.items()
            }, rest
        slots = grown


def _entering(loop: Loop, value: p.Masked, by_steps: bool) -> p.Masked:
    """Make a derivative an operand of `loop`, and return it as the body sees it."""
    slot = Slot.holding(value)
    if by_steps:
        slot = slot.sliced().stacked(value[0].shape[0])
    inputs = (slot.sliced() if by_steps else slot).placeholders()
    (loop.xs if by_steps else loop.consts).update(zip(inputs, slot.flatten(value), strict=True))
    return unflatten(inputs)


def _flat(value: p.Masked) -> list[Node]:
    return Slot.holding(value).flatten(value)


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
            fits = carried[:1] == [array_type((), BOOL)] and not reverse[0] and not per_step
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
            (i, k): _entering(loop, value, by_steps=i >= first)
            for (i, k), value in given.items()
            if (i - first, k) not in inits
        }

        def step(seeds: p.Jets) -> tuple[p.Jets, p.Jets]:
            found = rule(body, others | {(first + i, k): v for (i, k), v in seeds.items()})
            return {key: value for key, value in found.items() if key[0] < count}, found

        threads, found = _threads(inits, step)
        for (index, _), thread in threads.items():
            loop.carries += thread.carries(loop.carries[index].reverse)
        finals = {key: thread.inputs for key, thread in threads.items()}
        ys = {key: _flat(value) for key, value in found.items() if key[0] >= count}
        # A mask must not read the tangents, or their loop would have no transpose.
        return _built(loop, finals, ys, apart=True)

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, Cotangent]:
        loop, body = Loop.of(node), node.params["body"]
        first, count = len(loop.consts), len(loop.carries)
        sources = {x for x, flag in zip(body.inputs, linear, strict=True) if flag}
        while True:
            path = set(dependents(body.outputs, sources))
            if not (more := {c.input for c in loop.carries if c.output in path} - sources):
                break
            sources |= more
        positions = [i for i, x in enumerate(body.inputs) if x in sources]
        inits = {i: value for i, value in cotangents.items() if i < count}
        per_step = {i: _entering(loop, v, True) for i, v in cotangents.items() if i >= count}

        def step(seeds: dict[int, p.Masked]) -> tuple[dict[int, p.Masked], dict[int, Cotangent]]:
            given = seeds | per_step
            pulled = transpose(
                [body.outputs[i] for i in given],
                [Cotangent(*seed) for seed in given.values()],
                [body.inputs[i] for i in positions],
            )
            found = {i: c for i, c in zip(positions, pulled, strict=True) if c}
            return {i - first: c[:2] for i, c in found.items() if 0 <= i - first < count}, found

        threads, found = _threads(inits, step)
        for index, thread in threads.items():
            loop.carries += thread.carries(not loop.carries[index].reverse)
        finals = {first + i: t.inputs for i, t in threads.items() if linear[first + i]}
        loop.ys = [part.value for part in found.values()]
        # A sum may run either way, so it joins the last sweep and adds none.
        reverse = loop.sweeps()[-1].reverse
        for index, part in found.items():
            if index < first:
                thread = _sum_over_steps(part, may_be_empty=loop.conditional or loop.length == 0)
                loop.carries += thread.carries(reverse)
                finals[index] = thread.inputs
        ys = {i: _flat(part[:2]) for i, part in found.items() if i >= first + count}
        built = _built(loop, finals, ys, apart=False)
        return {i: Cotangent(*value, padded=i < first) for i, value in built.items()}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        old, body = Loop.of(node, args), node.params["body"]
        triples = zip(body.inputs, args, node.args, strict=True)
        mapped = {x for x, new, arg in triples if new.type is not arg.type}
        while True:
            inputs = {x: placeholder(_stack_of(x, size)) if x in mapped else x for x in body.inputs}
            outputs = batched(body.outputs, dict(inputs), size)
            pairs = list(zip(old.carries, outputs, strict=False))
            more = {c.input for c, new in pairs if new.type is not c.output.type}
            ragged = old.conditional and old.carries[0].input in mapped
            if not (more := ({c.input for c in old.carries} if ragged else more) - mapped):
                break
            mapped |= more
        active = inputs[old.carries[0].input] if ragged else None
        if active and lanes.may_fail(body.nodes):
            safe = {x: lanes.harmless(active, inputs[x]) for x in body.inputs if x in mapped}
            outputs = batched(body.outputs, inputs | safe, size)

        loop = Loop(self, old.length, old.conditional, ys=outputs[len(old.carries) :])
        loop.consts = {inputs[x]: arg for x, arg in old.consts.items()}
        loop.xs = {inputs[x]: _swapped(arg) if x in mapped else arg for x, arg in old.xs.items()}
        for carry, output in zip(old.carries, outputs, strict=False):
            x = inputs[carry.input]
            init, output = (p.broadcast(value, shape=x.shape) for value in (carry.init, output))
            kept = lanes.select(active, output, x) if active else output
            loop.carries.append(Carry(x, init, kept, carry.reverse))
        if active:
            flags = [lanes.any_of(value) for value in loop.carries[0][1:3]]
            loop.carries.insert(0, Carry(placeholder(flags[0].type), flags[0], flags[1], False))
        results = loop.results()[ragged:]
        for index in range(len(old.carries), len(results)):
            if outputs[index].type is not body.outputs[index].type:
                results[index] = _swapped(results[index])
        return p.pack(results)


def _sum_over_steps(part: Cotangent, may_be_empty: bool) -> _Thread:
    """Return the carries that add up the cotangent of something that every step reads."""
    value = (part.value, part.mask)
    slot = Slot.holding(value, None) if may_be_empty else Slot.holding(value)
    total, *mask = inputs = slot.placeholders()
    either = [p.logical_or(x, slot.flatten(value)[1]) for x in mask]
    return _Thread(inputs, slot.flatten(None), [p.add(total, part.dense()), *either])


def _stack_of(x: Node, size: int) -> Type:
    return array_type((size, *x.shape), x.dtype)


def _swapped(x: Node) -> Node:
    """Exchange the axis of the examples and that of the steps."""
    return p.permute(x, axes=(1, 0, *range(2, x.ndim)))


LOOP = LoopPrimitive("loop")
