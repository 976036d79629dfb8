"""The native form of each primitive that has one."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler import vector_math
from gradatim.compiler.builder import Value, element_type
from gradatim.ir import Array, DType, Node, Op, Type

_DTYPES = {np.dtype(name) for name in ("float32", "float64", "int32", "int64", "bool")}


class _Kept(p.Elementwise):
    def simplify(self, type: Type, *args: Node) -> Node | None:
        return None


#: Lays its argument out anew.
COPY = _Kept("copy", np.array, kinds="bif")
#: Adds up sums over the same rows, which then share one accumulator.
GATHER = _Kept("gather", lambda *terms: sum(terms))


class Instruction(NamedTuple):
    emit: Callable[..., Value]
    #: Whether storing the result is cheaper than computing it a second time.
    costly: bool = False
    kinds: str = "bif"


def _comparison(floats: str, integers: str, booleans: str) -> Instruction:
    return Instruction(
        lambda a, b: a.compare(floats if a.is_float else booleans if a.bits == 1 else integers, b)
    )


def _extreme(floats: str, integers: str, booleans: str) -> Instruction:
    wins = _comparison(floats, integers, booleans).emit
    # A NaN on either side comes through.
    return Instruction(
        lambda a, b: (wins(a, b) | a.compare("uno", a) if a.is_float else wins(a, b)).select(a, b)
    )


def _sign(x: Value) -> Value:
    above, below = ("ogt", "olt") if x.is_float else ("sgt", "slt")
    # What is left is NaN, or a zero that loses its sign as in NumPy.
    return x.compare(above, 0).select(x.like(1), x.compare(below, 0).select(x.like(-1), x + 0))


def _convert(x: Value, dtype: DType) -> Value:
    target = element_type(dtype)
    if dtype.kind == "b":
        return x.compare("une" if x.is_float else "ne", 0)
    wider = 8 * dtype.itemsize > x.bits
    if dtype.kind == "f":
        widen = "fpext" if wider else "fptrunc"
        return x.cast(widen if x.is_float else "uitofp" if x.bits == 1 else "sitofp", target)
    return x.cast("zext" if x.bits == 1 else "sext" if wider else "trunc", target)


INSTRUCTIONS: dict[Op, Instruction] = {
    COPY: Instruction(lambda x: x),
    GATHER: Instruction(lambda first, *rest: sum(rest, first)),
    p.add: Instruction(lambda a, b: a | b if a.bits == 1 else a + b),
    p.sub: Instruction(operator.sub),
    p.mul: Instruction(operator.mul),
    p.neg: Instruction(operator.neg),
    p.abs_: Instruction(lambda x: x.intrinsic("fabs") if x.is_float else x * _sign(x)),
    p.sign: Instruction(_sign),
    p.div: Instruction(operator.truediv, costly=True),
    p.where: Instruction(Value.select),
    p.convert: Instruction(_convert),
    p.equal: _comparison("oeq", "eq", "eq"),
    p.not_equal: _comparison("une", "ne", "ne"),
    p.less: _comparison("olt", "slt", "ult"),
    p.less_equal: _comparison("ole", "sle", "ule"),
    p.logical_and: Instruction(operator.and_),
    p.logical_or: Instruction(operator.or_),
    p.logical_not: Instruction(lambda x: x ^ 1),
    p.maximum: _extreme("ogt", "sgt", "ugt"),
    p.minimum: _extreme("olt", "slt", "ult"),
    p.root: Instruction(lambda x: x.intrinsic("sqrt"), costly=True),
    p.sqrt: Instruction(lambda x: x.intrinsic("sqrt"), costly=True),
    p.pow_: Instruction(lambda a, b: a.intrinsic("pow", b), costly=True, kinds="f"),
    p.exp: Instruction(vector_math.exp, costly=True),
    p.log: Instruction(vector_math.log, costly=True),
    p.sin: Instruction(vector_math.sin, costly=True),
    p.cos: Instruction(vector_math.cos, costly=True),
    p.tanh: Instruction(vector_math.tanh, costly=True),
    p.sech2: Instruction(vector_math.sech2, costly=True),
}


class Combiner(NamedTuple):
    """How a reduction takes in one more entry, and what it starts from."""

    op: Op
    neutral: float

    def start(self, dtype: DType) -> Array:
        """Return the neutral value, or the nearest that `dtype` holds."""
        if dtype.kind == "f":
            return np.array(self.neutral, dtype)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array(min(max(self.neutral, low), high), dtype)


COMBINERS: dict[Op, Combiner] = {
    p.reduce_sum: Combiner(p.add, 0),
    p.contract: Combiner(p.add, 0),
    p.reduce_max: Combiner(p.maximum, -np.inf),
    p.reduce_min: Combiner(p.minimum, np.inf),
}

#: Primitives that are only addressing.
VIEWS = (p.broadcast, p.reshape, p.permute, p.slice_)


def obstacle(node: Node) -> str | None:
    """Return why `node` can't run natively, or `None` if it can."""
    for value in (node, *node.args):
        if value.dtype not in _DTYPES:
            return f"there is no native code for {value.dtype}"
    if node.op in INSTRUCTIONS:
        if node.args[0].dtype.kind not in INSTRUCTIONS[node.op].kinds:
            return f"it has no native code for {node.args[0].dtype}"
        if node.op is p.convert and node.args[0].dtype.kind == "f" and node.dtype.kind == "i":
            return "LLVM leaves a float that no integer holds undefined"
        return None
    if not node.args or node.op in COMBINERS or node.op in VIEWS or node.op in (p.concat, p.pad):
        return None
    return "it has no native code"
