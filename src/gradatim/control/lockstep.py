"""Batch a loop by batching its body, so that all the examples take each step together.

vmap(while c(x): x = f(x))  →  while any(c(x)): x = where(c(x), f(x), x)
"""

from __future__ import annotations

from collections.abc import Sequence

from gradatim import primitives as p
from gradatim.autodiff.batching import batched
from gradatim.control import lanes
from gradatim.control.structure import Carry, Loop
from gradatim.ir import Node, array_type, placeholder


def in_lockstep(node: Node, args: Sequence[Node], size: int) -> Node:
    """Return the results of the loop `node` for `size` examples, as a batching rule does."""
    old, body = Loop.of(node, args), node.params["body"]
    triples = zip(body.inputs, args, node.args, strict=True)
    mapped = {x for x, new, arg in triples if new.type is not arg.type}
    while True:
        inputs = {x: _examples_of(x, size) if x in mapped else x for x in body.inputs}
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

    loop = Loop(old.primitive, old.length, old.conditional, ys=outputs[len(old.carries) :])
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


def _examples_of(x: Node, size: int) -> Node:
    return placeholder(array_type((size, *x.shape), x.dtype))


def _swapped(x: Node) -> Node:
    """Exchange the axis of the examples and that of the steps."""
    return p.permute(x, axes=(1, 0, *range(2, x.ndim)))
