"""Each primitive, written with operators that the Array API has."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.core.context import Setting, recorder
from gradatim.core.dispatch import Specialization
from gradatim.core.recorder import Recorder
from gradatim.core.tensor import Tensor, wrap
from gradatim.ir import DType, Node, Op, Shape
from gradatim.ops import arithmetic, comparison, creation, manipulation, products, reduction


class _Calls(Recorder):
    """Records each operator as one node. It keeps no tape."""

    def local(self, tensor: Tensor) -> Tensor:
        return tensor

    def adopt(self, node: Node) -> Tensor:
        return wrap(node, node.type, None, self)

    def call(self, function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
        nodes = tuple(arg._value for arg in args)
        if len(args) == 1 and function.graph.outputs == function.graph.inputs:
            return [self.adopt(nodes[0])]
        return [self.adopt(node) for node in function.record(nodes)]


def as_operators(node: Node, args: Sequence[Node]) -> Node:
    """Return what the primitive of `node` gives for `args`, as calls of operators."""
    write = _COUNTERPARTS.get(node.op) or functools.partial(
        p.primitive_of(node).spelled, sys.modules["gradatim"]
    )
    calls = _Calls()
    with Setting(recorder, calls):
        result: Node = write(*map(calls.adopt, args), **node.params)._value
    assert result.type is node.type
    return result


def _key(window: p.Window) -> tuple[slice, ...]:
    def span(start: int, count: int, step: int) -> slice:
        stop = start + (count - 1) * step + (1 if step > 0 else -1)
        return slice(start, None if stop == -1 else stop, step)

    return tuple(span(*entries) for entries in window)


def _pad(x: Tensor, window: p.Window, shape: Shape) -> Tensor:
    result = creation.zeros(shape, x.dtype)
    result[_key(window)] = x
    return result


def _sign(x: Tensor) -> Tensor:
    return comparison.where(x > 0, 1, comparison.where(x < 0, -creation.ones_like(x), x)).detach()


def _sech2(x: Tensor) -> Tensor:
    # Unlike 1 - tanh², this keeps its digits in the tails.
    # Either branch is the whole function, so unlike with abs its derivatives hold at zero too.
    decay = arithmetic.exp(comparison.where(x < 0, x, -x))
    return arithmetic.square(2 * decay / (1 + arithmetic.square(decay)))


def _contract(a: Tensor, b: Tensor, left: Sequence[int], right: Sequence[int]) -> Tensor:
    sizes = dict(zip((*left, *right), a.shape + b.shape, strict=True))
    batch = sorted(label for label in left if label >= 0 and label in right)
    rows, columns = sorted(set(left) - set(right)), sorted(set(right) - set(left))
    summed = [label for label in left if label < 0]

    def matrices(x: Tensor, labels: Sequence[int], first: list[int], second: list[int]) -> Tensor:
        ordered = manipulation.permute_dims(x, [labels.index(i) for i in batch + first + second])
        groups = [*[[label] for label in batch], first, second]
        return manipulation.reshape(ordered, [math.prod(sizes[i] for i in g) for g in groups])

    product = products.matmul(matrices(a, left, rows, summed), matrices(b, right, summed, columns))
    labels = batch + rows + columns
    unfolded = manipulation.reshape(product, [sizes[label] for label in labels])
    return manipulation.permute_dims(unfolded, [labels.index(i) for i in range(len(labels))])


def _size(size: Any, dtype: DType) -> Tensor:
    return creation.asarray(size, dtype=dtype)


#: The others spell themselves.
_COUNTERPARTS: dict[Op, Callable[..., Tensor]] = {
    p.sub: arithmetic.subtract,
    p.mul: arithmetic.multiply,
    p.div: arithmetic.divide,
    p.neg: arithmetic.negative,
    p.sign: _sign,
    p.sech2: _sech2,
    p.convert: lambda x, dtype: manipulation.astype(x, dtype),
    p.broadcast: manipulation.broadcast_to,
    p.fit: manipulation.broadcast_to,
    p.permute: manipulation.permute_dims,
    p.slice_: lambda x, window: x[_key(window)],
    p.pad: _pad,
    p.concat: lambda *pieces, axis: manipulation.concat(pieces, axis),
    p.reduce_sum: lambda x, axes: reduction.sum(x, axes, dtype=x.dtype),
    p.contract: _contract,
    p.size: _size,
}
