"""A call of Python on NumPy arrays, from inside a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from gradatim import primitives as p
from gradatim.control.loops import LOOP
from gradatim.control.structure import Loop
from gradatim.ir import Array, DType, Node, Shape, Type, array_type, placeholder, tuple_type
from gradatim.ir.graph import result_types

#: Takes the types of the results and then the arguments, and gives an array of each type.
HostFunction = Callable[..., Sequence[Array]]


def call(function: HostFunction, args: Sequence[Node], types: Sequence[Type]) -> list[Node]:
    """Return the results of `function`. There must be an argument."""
    shapes, dtypes = tuple(t.shape for t in types), tuple(t.dtype for t in types)
    return p.results(CALLBACK(*args, function=function, shapes=shapes, dtypes=dtypes))


def _no_derivative(*args: Any) -> NoReturn:
    raise TypeError(
        "A derivative is needed through gd.func.callback, which has none. Call it inside a "
        "gd.func.custom_jvp that gives the rule, or detach its arguments."
    )


class Callback(p.MultipleResults):
    """Its derivative raises only if it is computed, since the tape prepares one for every call."""

    def result_type(
        self, *types: Type, function: Any, shapes: tuple[Shape, ...], dtypes: tuple[DType, ...]
    ) -> Type:
        return tuple_type(map(array_type, shapes, dtypes))

    def evaluator(self, *types: Type, **params: Any) -> Callable[..., Any]:
        results = list(map(array_type, params["shapes"], params["dtypes"]))
        return lambda *arrays: params["function"](results, *arrays)

    def jvps(self, node: Node, tangents: p.Tangents) -> p.Tangents:
        found = call(_no_derivative, [t for t in tangents if t], result_types(node))
        return [tangent if tangent.type.inexact else None for tangent in found]

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, p.Masked]:
        if node.params["function"] is not _no_derivative:
            _no_derivative()
        seeds = [value for value, _ in cotangents.values()]
        found = call(_no_derivative, seeds, [arg.type for arg in node.args])
        return {index: (value, None) for index, value in enumerate(found) if linear[index]}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        inputs = [placeholder(arg.type) for arg in node.args]
        loop = Loop(LOOP, size, ys=p.results(self.with_args(node, inputs)))
        for x, arg in zip(inputs, args, strict=True):
            (loop.consts if arg.type is x.type else loop.xs)[x] = arg
        return p.pack(loop.results())


CALLBACK = Callback("callback")
