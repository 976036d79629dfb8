"""The primitives that are written as ONNX operators. The others are first rewritten to these.

Each rule takes the writer, the node, the names of its arguments and its parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.backends.engine import Lacking, ascending
from gradatim.export import arithmetic
from gradatim.export.writer import INDEX, Writer
from gradatim.ir import BOOL, DType, Node, Shape

Rule = Callable[..., str]


def _wide(dtype: DType, ordered: bool = False) -> DType:
    """Return the dtype to compute in. Of the integers, only int64 has every kernel."""
    if ordered and dtype == np.uint64:
        raise Lacking("unsigned 64-bit integers")
    return dtype if dtype.kind == "f" else INDEX


def _widened(rule: Rule, ordered: bool = False) -> Rule:
    """Return a rule that gives `rule` int64 in place of other integers and booleans."""

    def widened(w: Writer, node: Node, *args: str, **params: Any) -> str:
        dtype = node.args[0].dtype
        wide = _wide(dtype, ordered)
        result = rule(w, node, *[w.cast(arg, dtype, wide) for arg in args], **params)
        return w.cast(result, wide, dtype) if node.dtype == dtype else result

    return widened


def _direct(op: str, **attributes: Any) -> Rule:
    return lambda w, node, *args: w(op, *args, **attributes)


def _comparison(op: str, ordered: bool = True) -> Rule:
    def compare(w: Writer, node: Node, *args: str) -> str:
        dtype = node.args[0].dtype
        return w(op, *[w.cast(arg, dtype, _wide(dtype, ordered)) for arg in args])

    return compare


def _where(w: Writer, node: Node, condition: str, a: str, b: str) -> str:
    if node.dtype.kind != "f":
        chosen = w("Where", condition, *[w.cast(x, node.dtype, INDEX) for x in (a, b)])
        return w.cast(chosen, INDEX, node.dtype)
    # onnxruntime turns -0 into 0 in the first branch. It would also merge a Not, and swap them.
    if _never_minus_zero(node.args[1]):
        return w("Where", condition, a, b)
    opposite, one = w("Xor", condition, w.constant(True, BOOL)), w.constant(1, node.dtype)
    if _never_minus_zero(node.args[2]):
        return w("Where", opposite, b, a)
    return w("Mul", w("Where", opposite, one, a), w("Where", condition, one, b))


def _never_minus_zero(node: Node) -> bool:
    value = p.uniform_value(node)
    return value is not None and (value != 0 or math.copysign(1, value) > 0)


def _convert(w: Writer, node: Node, x: str, *, dtype: DType) -> str:
    source = node.args[0].dtype
    if dtype != BOOL:
        return w.cast(x, source, dtype)
    # onnxruntime 1.20 drops a cast to bool between two others.
    wide = _wide(source)
    return w("Not", w("Equal", w.cast(x, source, wide), w.constant(0, wide)))


def _slice(w: Writer, node: Node, x: str, *, window: p.Window) -> str:
    def along(axis: int, start: Any, stop: Any, step: int) -> str:
        return w("Slice", x, *[w.sizes([n]) for n in (start, stop, axis, step)])

    # Going down, a stop of -1 would count from the end. onnxruntime makes that mistake itself, if
    # it is given a Gather of a Range.
    spans, flipped = ascending(window)
    for axis, (span, size) in enumerate(zip(spans, node.args[0].shape, strict=True)):
        start, count, step = span
        if span != (0, size, 1):
            x = along(axis, start, start + count * step, step)
    for axis in flipped:
        x = along(axis, -1, np.iinfo(INDEX).min, -1)
    return x


def _pad(w: Writer, node: Node, x: str, *, window: p.Window, shape: Shape) -> str:
    sizes = list(node.args[0].shape)
    for axis, (span, size) in enumerate(zip(window, shape, strict=True)):
        start, count, step = span
        if span == (0, size, 1):
            continue
        before, after = sizes[:axis], sizes[axis + 1 :]
        if step == 1:
            margins = [(*before, n, *after) for n in (start, size - start - count)]
            low, high = (w.full(margin, 0, node.dtype) for margin in margins)
            x = w("Concat", *[low] * (start != 0), x, *[high] * (size != start + count), axis=axis)
        else:
            index = w.expand(w.reshape(w.range(*span), (count, *[1] * len(after))), sizes)
            zeros = w.full((*before, size, *after), 0, node.dtype)
            x = w("ScatterElements", zeros, index, x, axis=axis)
        sizes[axis] = size
    return x


def _reduction(op: str) -> Rule:
    return lambda w, node, x, axes: w(op, x, w.constant(axes), keepdims=0)


def _sum(w: Writer, node: Node, x: str, *, axes: tuple[int, ...]) -> str:
    if node.type.inexact:
        return _reduction("ReduceSum")(w, node, x, axes)
    # onnxruntime's ReduceSum rounds integers to float64, and its MatMul doesn't.
    shape = node.args[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    count = math.prod(shape[axis] for axis in axes)
    rows = w.reshape(w("Transpose", x, perm=[*kept, *axes]), (math.prod(node.shape), count))
    return w.reshape(w("MatMul", rows, w.full((count, 1), 1, INDEX)), node.shape)


def _nans(w: Writer, node: Node, x: str) -> str:
    """Return `x` with zeros for its numbers. Their sum restores a NaN that a maximum skipped."""
    return w("Where", w("IsNaN", x), x, w.constant(0, node.dtype))


def _extreme(op: str) -> Rule:
    def reduce(w: Writer, node: Node, x: str, *, axes: Sequence[int]) -> str:
        result = _reduction(op)(w, node, x, axes)
        if not node.type.inexact:
            return result
        return w("Add", result, _reduction("ReduceSum")(w, node, _nans(w, node, x), axes))

    return reduce


class _Shaped(NamedTuple):
    name: str
    shape: Shape
    #: Whether the value of that name has yet to be given this shape.
    pending: bool = False


class _Products:
    """What the spelling of a contraction needs.

    onnxruntime's Einsum crashes on an empty stack. It also folds a constant factor into a MatMul
    next to it, rounded to float32, which the reshapes on both sides prevent. Version 1.20 folds in
    a Transpose too, and then has no float64 kernel, unless each side is flattened first.
    """

    def __init__(self, w: Writer) -> None:
        self._w = w

    def named(self, x: _Shaped) -> str:
        return self._w.reshape(x.name, x.shape) if x.pending else x.name

    def permute_dims(self, x: _Shaped, axes: Shape) -> _Shaped:
        if list(axes) == sorted(axes):
            return x
        shape = tuple(x.shape[i] for i in axes)
        return _Shaped(self._w("Transpose", self.named(x), perm=axes), shape)

    def reshape(self, x: _Shaped, shape: Shape) -> _Shaped:
        return _Shaped(x.name, shape, pending=True)

    def matmul(self, a: _Shaped, b: _Shaped) -> _Shaped:
        sides = [self._w.reshape(self._w.reshape(x.name, (-1,)), x.shape) for x in (a, b)]
        return _Shaped(self._w("MatMul", *sides), (*a.shape[:-1], b.shape[-1]))


def _contract(w: Writer, node: Node, *args: str, **labels: Any) -> str:
    sides = [_Shaped(name, arg.shape) for name, arg in zip(args, node.args, strict=True)]
    products = _Products(w)
    product: _Shaped = p.contract.spelled(products, *sides, **labels)
    return products.named(product)


def _gather(w: Writer, node: Node, x: str, index: str, *, axis: int) -> str:
    return w("GatherElements", x, w.expand(index, node.shape), axis=axis)


def _scatter_add(w: Writer, node: Node, x: str, index: str, *, axis: int, size: int) -> str:
    wide = _wide(node.dtype)
    index, x = w.expand(index, node.args[0].shape), w.cast(x, node.dtype, wide)
    added = w("ScatterElements", w.full(node.shape, 0, wide), index, x, axis=axis, reduction="add")
    return w.cast(added, wide, node.dtype)


def _scatter_max(w: Writer, node: Node, x: str, index: str, *, axis: int, size: int) -> str:
    wide = _wide(node.dtype, ordered=True)
    start = w.full(node.shape, p.lowest(node.dtype), wide)
    entries = w.expand(index, node.args[0].shape), w.cast(x, node.dtype, wide)
    result = w("ScatterElements", start, *entries, axis=axis, reduction="max")
    if not node.type.inexact:
        return w.cast(result, wide, node.dtype)
    return w("Add", result, _scatter_add(w, node, _nans(w, node, x), index, axis=axis, size=size))


def _count_along(w: Writer, shape: Shape) -> str:
    return w.expand(w.range(0, shape[-1]), shape)


def _last_write(w: Writer, node: Node, index: str, *, size: int) -> str:
    never, order = w.full(node.shape, -1, INDEX), _count_along(w, node.args[0].shape)
    return w("ScatterElements", never, index, order, axis=-1, reduction="max")


def _argsort(w: Writer, node: Node, x: str) -> str:
    def order_of(keys: str) -> str:
        return w("TopK", keys, w.sizes(node.shape[-1:]), largest=0, result=1)

    dtype = node.args[0].dtype
    if dtype.kind != "f":
        return order_of(w.cast(x, dtype, _wide(dtype, ordered=True)))
    # TopK is stable but has no place for NaN, so a second sort moves those to the end.
    missing = w("IsNaN", x)
    order = order_of(w("Where", missing, w.constant(math.inf, dtype), x))
    last = w("GatherElements", w.cast(missing, BOOL, INDEX), order, axis=-1)
    return w("GatherElements", order, order_of(last), axis=-1)


_FOR_FLOATS = {"ceil", "floor", "log", "round", "tanh"}

_RULES: dict[str, Rule] = {
    **{name: _direct(name.title()) for name in _FOR_FLOATS},
    **{name: _widened(getattr(arithmetic, name)) for name in ("add", "mul", "pow", "sub")},
    **{name: getattr(arithmetic, name) for name in ("cos", "div", "exp", "sin", "sqrt")},
    "neg": _widened(_direct("Neg")),
    **{f"logical_{name}": _direct(name.title()) for name in ("and", "not", "or")},
    **{f"bitwise_{op.lower()}": _widened(_direct(f"Bitwise{op}")) for op in ("And", "Or", "Xor")},
    "abs": _widened(_direct("Abs"), ordered=True),
    "maximum": _widened(_direct("Max"), ordered=True),
    "minimum": _widened(_direct("Min"), ordered=True),
    "sign": _widened(arithmetic.sign, ordered=True),
    "equal": _comparison("Equal", ordered=False),
    "not_equal": lambda w, node, a, b: w("Not", _RULES["equal"](w, node, a, b)),
    "less": _comparison("Less"),
    "less_equal": _comparison("LessOrEqual"),
    "where": _where,
    "convert": _convert,
    "broadcast": lambda w, node, x, shape: w.expand(x, shape),
    "reshape": lambda w, node, x, shape: w.reshape(x, shape),
    # It fails unless the sizes are equal, as it should.
    "fit": lambda w, node, x, shape: w.reshape(x, shape),
    "size": lambda w, node, size, dtype: w.cast(w.size(size), INDEX, dtype),
    "permute": lambda w, node, x, axes: w("Transpose", x, perm=axes),
    "slice": _slice,
    "pad": _pad,
    "concat": lambda w, node, *pieces, axis: w("Concat", *pieces, axis=axis),
    "sum": _widened(_sum),
    "max": _widened(_extreme("ReduceMax"), ordered=True),
    "min": _widened(_extreme("ReduceMin"), ordered=True),
    "cumulative_sum": _widened(lambda w, node, x, axis: w("CumSum", x, w.constant(axis))),
    "contract": _widened(_contract),
    # It fails for an index out of range, and counts a negative one from the end.
    "position": lambda w, node, index, size: w(
        "Gather", w.range(0, size), w.cast(index, node.args[0].dtype, INDEX)
    ),
    "fail_if": lambda w, node, failed, *numbers, message: w(
        "Gather", w.constant([False], BOOL), w.cast(failed, BOOL, INDEX), note=message
    ),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "scatter_max": _scatter_max,
    "last_write": _last_write,
    "iota": lambda w, node, like: _count_along(w, node.shape),
    "argsort": _argsort,
}
_BY_DTYPE: dict[str, tuple[Callable[[DType], bool], Rule]] = {
    "atan": (lambda dtype: dtype == np.float32, _direct("Atan")),
    "fmod": (lambda dtype: dtype.kind == "f", _direct("Mod", fmod=1)),
    "floor_divide": (
        lambda dtype: dtype.kind != "f",
        _widened(lambda *args: arithmetic.divide_integers(*args)[0], ordered=True),
    ),
    "remainder": (
        lambda dtype: dtype.kind != "f",
        _widened(lambda *args: arithmetic.divide_integers(*args)[1], ordered=True),
    ),
}


def rule_for(node: Node) -> Rule | None:
    """Return the rule that writes `node`, if it has one."""
    name = node.op.name.removesuffix("_p")
    if name in _BY_DTYPE:
        fits, rule = _BY_DTYPE[name]
        return rule if fits(node.dtype) else None
    return _RULES.get(name)
