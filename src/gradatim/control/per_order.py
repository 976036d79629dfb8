"""A program that is written anew for each derivative, as an adaptive solver must be.

    per_order(*args; program, body, transforms) -> results

Steps that are short enough for a value may be too long for its derivatives. So the rules here only
note each transform. When the call is inlined, the program learns the order of the derivative and
the arguments that it is for, and the transforms are applied to the graph that it gives for those:

    jvp(jvp(per_order(x; P)))   →   jvp(jvp(P(order=2, moving=x)))

`body` is the user's function, which the program calls.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.batching import batch
from gradatim.autodiff.directional import along_a_line
from gradatim.autodiff.linearize import linearize
from gradatim.autodiff.support import Supports
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control.base import WithBodies
from gradatim.ir import DType, Graph, Node, Shape, Type, array_type, placeholder, tuple_type
from gradatim.ir.bodies import Body
from gradatim.ir.graph import result_types

#: Its name, a flag for each argument (moving, linear or batched), and the size of a batch.
#: A "jvp" in the same direction as the last is a "taylor", and flags only the latest tangents.
Transform: TypeAlias = tuple[str, tuple[bool, ...], int]
#: The transforms whose batches a value has as its first axes, by their positions.
_Batches: TypeAlias = tuple[int, ...]

_TIME = array_type((), np.dtype(np.float64))


class ProgramByOrder(Protocol):
    def graph(
        self, body: Body, types: tuple[Type, ...], moving: tuple[bool, ...], order: int
    ) -> Graph:
        """Return a graph whose derivatives of this order, for the `moving` inputs, are right."""


class PerOrder(WithBodies, p.CustomCall):
    def result_type(
        self, *types: Type, shapes: tuple[Shape, ...], dtypes: tuple[DType, ...], **params: Any
    ) -> Type:
        return tuple_type(map(array_type, shapes, dtypes))

    def call(
        self, program: ProgramByOrder, body: Body, args: Sequence[Node], types: Sequence[Type]
    ) -> list[Node]:
        """Return the results of `program`, which have these `types`."""
        params = {"program": program, "body": body, "transforms": ()}
        params |= {"count": len(args), "results": len(types)}
        return p.results(self(*args, **params, **_typed(types)))

    def graph(self, node: Node) -> Graph:
        transforms, count = node.params["transforms"], node.params["count"]
        pairs = zip(node.args[:count], _batches(node)[0], strict=False)
        types = tuple(array_type(x.shape[len(batches) :], x.dtype) for x, batches in pairs)
        moving, order = (False,) * count, 0
        runs = _runs(transforms)
        for (name, flags, _), *higher in runs:
            if name == "jvp" and any(flags[:count]):
                moving, order = tuple(map(operator.or_, moving, flags)), order + 1 + len(higher)
        graph: Graph = node.params["program"].graph(node.params["body"], types, moving, order)
        for run, following in itertools.zip_longest(runs, runs[1:]):
            name, flags, size = run[0]
            if len(run) > 1:
                graph = _along_a_curve(graph, run)
            elif name == "jvp":
                graph = _tangents(graph, flags, not following or following[0][0] != "transpose")
            else:
                graph = batch(graph, flags, size) if name == "batch" else _transposed(graph, flags)
        return graph

    def result_labels(self, node: Node, index: int) -> Sequence[tuple[Node, p.Labels]]:
        """Only the examples of a batch are known to be apart."""
        given, results = _batches(node)
        axes = {level: axis for axis, level in enumerate(results[index])}
        return [
            (arg, (*map(axes.get, batches), *[None] * (arg.ndim - len(batches))))
            for arg, batches in zip(node.args, given, strict=True)
        ]

    def jvps(self, node: Node, tangents: p.Tangents) -> p.Tangents:
        name, runs = "jvp", _runs(node.params["transforms"])
        if runs and runs[-1][0][0] == "jvp":
            following = _derivatives(runs[-1], node.args)
            known = len(runs[-1][-1][1])
            if all(tangents[index] is following.get(index) for index in range(known)):
                name, tangents = "taylor", [None] * known + list(tangents[known:])
        transform = (name, tuple(t is not None for t in tangents), 0)
        args = [*node.args, *filter(None, tangents)]
        return p.results(self._then(node, transform, args, result_types(node)))

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, p.Masked]:
        seeds = [
            Cotangent(*cotangents[index]).dense() if index in cotangents else p.full(type, 0)
            for index, type in enumerate(result_types(node))
        ]
        others, tangents = _split(node.args, linear)
        transform = ("transpose", tuple(linear), 0)
        found = p.results(self._then(node, transform, others + seeds, [x.type for x in tangents]))
        positions = _split(range(len(linear)), linear)[1]
        return {index: (value, None) for index, value in zip(positions, found, strict=True)}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        flags = tuple(new.type is not old.type for new, old in zip(args, node.args, strict=True))
        types = [array_type((size, *type.shape), type.dtype) for type in result_types(node)]
        return self._then(node, ("batch", flags, size), args, types)

    def _then(
        self, node: Node, transform: Transform, args: Sequence[Node], types: Sequence[Type]
    ) -> Node:
        transforms = (*node.params["transforms"], transform)
        return self(*args, **{**node.params, "transforms": transforms, **_typed(types)})


def _typed(types: Sequence[Type]) -> dict[str, Any]:
    return {"shapes": tuple(t.shape for t in types), "dtypes": tuple(t.dtype for t in types)}


def _split(items: Sequence[Any], flags: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    """Return the items whose flag is false, and the others."""
    unflagged = [item for item, flag in zip(items, flags, strict=True) if not flag]
    return unflagged, list(itertools.compress(items, flags))


def _runs(transforms: Sequence[Transform]) -> list[list[Transform]]:
    """Put each "taylor" with the "jvp" that it continues."""
    runs: list[list[Transform]] = []
    for transform in transforms:
        runs += [] if transform[0] == "taylor" else [[]]
        runs[-1].append(transform)
    return runs


def _derivatives(run: Sequence[Transform], args: Sequence[Any]) -> dict[int, Any]:
    """Return the argument that is the derivative of another along a run, by that one's position."""
    varied = [index for _, flags, _ in run for index, flag in enumerate(flags) if flag]
    return dict(zip(varied, args[len(run[0][1]) :], strict=True))


def _batches(node: Node) -> tuple[list[_Batches], list[_Batches]]:
    """Return the batches of each argument, and of each result."""
    transforms = node.params["transforms"]
    args: list[_Batches] = [()] * node.params["count"]
    results: list[_Batches] = [()] * node.params["results"]
    for level, (name, flags, _) in enumerate(transforms):
        if name == "batch":
            args = [(level, *x) if flag else x for x, flag in zip(args, flags, strict=True)]
            results = [(level, *x) for x in results]
        else:
            others, flagged = _split(args, flags)
            args, results = (
                (args + flagged, results) if name != "transpose" else (others + results, flagged)
            )
    return args, results


def _tangents(graph: Graph, moving: Sequence[bool], guarded: bool) -> Graph:
    """A transposition has masks of its own, so it needs no guards against infinite slopes."""
    seeds = {x: placeholder(x.type) for x in itertools.compress(graph.inputs, moving)}
    rule = functools.partial(linearize, jvp=Supports().jvp) if guarded else linearize
    found = zip(graph.outputs, rule(graph.outputs, seeds), strict=True)
    return Graph((*graph.inputs, *seeds.values()), tuple(t or p.full(y.type, 0) for y, t in found))


def _along_a_curve(graph: Graph, run: Sequence[Transform]) -> Graph:
    """Return the derivative of the order of `run`, from those of the inputs, in Taylor mode."""
    inputs = list(graph.inputs)
    for _, flags, _ in run:
        inputs += [placeholder(x.type) for x in itertools.compress(inputs, flags)]
    following, time = _derivatives(run, range(len(inputs))), placeholder(_TIME)

    def series(index: int, order: int = 1) -> Node:
        x = inputs[index]
        if index not in following:
            return x
        elapsed = p.broadcast(p.convert(p.scale(time, 1 / order), dtype=x.dtype), shape=x.shape)
        return p.add(x, p.mul(elapsed, series(following[index], order + 1)))

    outputs = graph.apply([series(index) for index in range(len(graph.inputs))])
    line = along_a_line(Graph((*inputs, time), tuple(outputs)), [time], len(run))
    highest = Graph(line.inputs, line.outputs[-len(outputs) :])
    return Graph(tuple(inputs), tuple(highest.apply([*inputs, p.full(_TIME, 0), p.full(_TIME, 1)])))


def _transposed(graph: Graph, linear: Sequence[bool]) -> Graph:
    others, tangents = _split(graph.inputs, linear)
    seeds = [placeholder(y.type) for y in graph.outputs]
    found = zip(
        tangents, transpose(graph.outputs, list(map(Cotangent, seeds)), tangents), strict=True
    )
    return Graph((*others, *seeds), tuple(c.dense() if c else p.full(x.type, 0) for x, c in found))


PER_ORDER = PerOrder("per_order")
